"""`make test-install`: each way to install the last commit ends with `torch-rknn generate` working.

Everything happens outside the checkout, in an environment that starts with only torch. Unless
TORCH_INDEX names an index of CPU builds, torch 2.10 comes with CUDA, and takes 7 GB for a while.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from arm import machine
from chat_model import continuation, load_packed, save_chat_model

ROOT = Path(__file__).parents[1]
TORCH_INDEX = ["--index-url", url] if (url := os.environ.get("TORCH_INDEX")) else []
COMPILE_WITH_NO_IMPORT = """
import torch
torch.set_grad_enabled(False)
layer, x = torch.nn.Linear(64, 32), torch.randn(3, 64)
torch.testing.assert_close(torch.compile(layer, backend="rknn")(x), layer(x), atol=0.01, rtol=0)
"""


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"cwd": cwd, "env": inherited | variables, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.check_output(command, **options)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("home"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def generates(home):
    folder = save_chat_model(home / "model")
    expected = continuation(load_packed(folder), folder, "u:Hi<end>a:", 6)

    def check(*command, **variables):
        output = run(*command, "generate", folder, "Hi", "-n", "6", "--json", cwd=home, **variables)
        assert json.loads(output)["text"] == expected
        return json.loads(output)

    return check


@pytest.fixture(scope="module")
def pip(home):
    """Its own cache, so that the sdist is compiled once for all tests, and never by an earlier run."""
    run(sys.executable, "-m", "venv", "venv", cwd=home)

    def call(*arguments):
        return run(home / "venv/bin/pip", "-q", *arguments, cwd=home, PIP_CACHE_DIR=str(home / "cache"))

    call("install", "torch==2.13.0", *TORCH_INDEX)
    return call


@pytest.fixture(scope="module")
def sdist(home):
    run("git", "clone", "-q", ROOT, "clone", cwd=home)
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", "dist", "clone", cwd=home)
    (archive,) = home.glob("dist/*.tar.gz")
    return archive


@pytest.fixture(scope="module")
def wheel(home, pip, sdist):
    pip("wheel", "--no-deps", "-w", "dist", sdist)
    (archive,) = home.glob("dist/*.whl")
    return archive


@pytest.fixture
def command(home, pip):
    """Where an install will put it."""
    path = home / "venv/bin/torch-rknn"
    assert not path.exists()
    yield path
    pip("uninstall", "-y", "torch_rknn")


def test_a_git_url_installs_with_no_transformers(home, pip, command, generates):
    pip("install", f"git+{ROOT.as_uri()}")
    assert list(json.loads(run(command, "doctor", "--json", cwd=home))["versions"]) == ["torch_rknn", "torch"]
    pip("install", "torch_rknn[transformers]")  # the extra of what is installed
    generates(command)


@pytest.mark.parametrize("archive", ["sdist", "wheel"])
def test_an_archive_installs(archive, request, home, pip, command, generates):
    pip("install", f"{request.getfixturevalue(archive)}[transformers]")
    generates(command)
    run(command.with_name("python"), "-c", COMPILE_WITH_NO_IMPORT, cwd=home)


def test_the_wheel_built_with_torch_2_13_runs_under_2_10(wheel, home, pip, command, generates):
    pip("install", "--no-compile", "--no-cache-dir", "torch==2.10.0", *TORCH_INDEX)
    pip("install", f"{wheel}[transformers]")
    assert json.loads(run(command, "doctor", "--json", cwd=home))["versions"]["torch"].startswith("2.10.")
    generates(command)
    run(command.with_name("python"), "-c", COMPILE_WITH_NO_IMPORT, cwd=home)


def test_the_wheel_is_typed_and_uses_only_stable_interfaces(wheel, tmp_path):
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert "torch_rknn/py.typed" in archive.namelist()
        symbols = run("nm", "-DuC", archive.extract("torch_rknn/_C.abi3.so", tmp_path), cwd=tmp_path)
    assert "aoti_torch_" in symbols
    assert not [line for line in symbols.splitlines() if any(n in line for n in (" at::", "c10::", " Py"))]


@pytest.mark.skipif(machine.IS_NATIVE, reason="the other tests have built this wheel")
def test_an_armv8_0_board_builds_a_wheel_that_runs_under_torch_2_10(sdist, generates, tmp_path):
    """Importing that torch kills a Cortex-A53, so the build passes only if it never does."""
    machine.prepare()
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    # QEMU starts this machine's ninja and cross-compiler as they are.
    run(sys.executable, "-m", "pip", "install", "-q", "-t", "tools", "setuptools>=77", "ninja", cwd=tmp_path)
    python, home = machine.SYSROOT / "usr/bin/python3", str(machine.SYSROOT / "usr")
    run(
        *machine.emulator("cortex-a53"),
        *(python, "-c", "from setuptools.build_meta import build_wheel; build_wheel('..')"),
        cwd=source,
        PYTHONHOME=home,
        PYTHONPATH=f"{tmp_path / 'tools'}:{machine.SITE}",
        PATH=f"{tmp_path / 'tools/bin'}:{os.environ['PATH']}",
        CXX="aarch64-linux-gnu-g++",
    )
    (wheel,) = tmp_path.glob("*-cp310-abi3-linux_aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    result = generates(
        *machine.emulator("cortex-a76"),
        *(python, "-m", "torch_rknn"),
        PYTHONHOME=home,
        PYTHONPATH=f"{tmp_path / 'site'}:{machine.SITE}",
    )
    assert "neon-dot" in result["engines"]
