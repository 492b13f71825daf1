import subprocess
import sys
from pathlib import Path

import pytest

import torch_rknn

BUILD = Path(__file__).parents[1] / "csrc" / "build.py"


@pytest.mark.parametrize("sanitizer", ["", "address", "thread"])
def test_every_kernel_set_matches_plain_loops(sanitizer):
    build = [sys.executable, BUILD, "kernels", "--sanitizer", sanitizer]
    program = subprocess.check_output(build, text=True).strip()
    sets, _digest = subprocess.check_output([program], text=True).splitlines()
    assert sets.split() == torch_rknn.kernel_sets()
