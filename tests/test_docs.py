"""Runs the `python` blocks of each page as one script. A fragment is fenced as `py`, and does not run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def script_of(page):
    """The blocks, at the lines that they have in the page, so that a traceback names those."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(page)]


def test_the_reference_pages_have_examples():
    assert {"operators.md", "layouts.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page), encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
