"""Runs the tests marked `sanitized` again, on an extension built with ASan and UBSan."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    package = shutil.copytree(ROOT / "torch_rknn", tmp_path / "torch_rknn")
    library = output_of(sys.executable, ROOT / "csrc" / "build.py", "--sanitizer", "address")
    shutil.copy(library, package / "_C.abi3.so")
    # Python is not linked to libstdc++, whose __cxa_throw ASan must find as it starts.
    runtimes = [output_of("c++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch free little at exit
    }
    files = [path for path in ROOT.glob("tests/test_*.py") if "mark." + "sanitized" in path.read_text()]
    options = ["-q", "-x", "-m", "sanitized", "--capture=sys", "-p", "no:cacheprovider", *sorted(files)]
    code = (
        "import sys, pytest, torch_rknn;"
        f"assert torch_rknn.__path__ == [{str(package)!r}];"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", code, *options], cwd=tmp_path, env=environment, check=True)
