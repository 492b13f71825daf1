"""An aarch64 machine to test on: this one if it is, or else QEMU with a Debian root under build/."""

import functools
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IS_NATIVE = platform.machine() == "aarch64"
SYSROOT = ROOT / "build" / "sysroot"
SITE = SYSROOT / "site"

DEBIAN_PACKAGES = ["python3", "libstdc++6", "libgomp1"]
# PyPI's last CPU-only torch for aarch64, and the oldest that the extension supports.
TORCH_WHEELS = ["torch==2.10.0", "accelerate"]
# pip would pick those two's dependencies for x86, CUDA among them, so they are named here.
WHEELS = ["filelock", "fsspec", "jinja2", "networkx", "psutil", "sympy", "typing-extensions"]
WHEELS += ["numpy", "tqdm", "greenlet", "transformers>=5.27,<6", "pytest", "expecttest", "hypothesis"]


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def unpack_debian_packages():
    """apt keeps all its state in the sysroot, so this needs no privilege and changes nothing else."""
    state = SYSROOT / "apt"
    for folder in ("lists", "archives"):
        (state / folder / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", "Debug::NoLocking=1"]
    settings += [f"Dir::State={state}", f"Dir::State::status={state}/status", f"Dir::Cache={state}"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES)
    for package in state.glob("archives/*.deb"):
        run("dpkg", "-x", package, SYSROOT)
    shutil.rmtree(state)


def install_wheels():
    version = (SYSROOT / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "2014")]
    options = ["--target", SITE, "--only-binary=:all:", f"--python-version={version}", *platforms]
    for wheels in (WHEELS, ["--no-deps", *TORCH_WHEELS]):
        run(sys.executable, "-m", "pip", "install", "-qq", "--no-warn-conflicts", *options, *wheels)


@functools.cache
def prepare():
    if IS_NATIVE:
        return
    stamp, contents = SYSROOT / "contents", "\n".join(DEBIAN_PACKAGES + TORCH_WHEELS + WHEELS)
    if not stamp.exists() or stamp.read_text() != contents:
        shutil.rmtree(SYSROOT, ignore_errors=True)
        unpack_debian_packages()
        install_wheels()
        stamp.write_text(contents)


def build(target):
    """Builds a target of csrc/build.py for aarch64."""
    command = [sys.executable, ROOT / "csrc/build.py", target]
    if not IS_NATIVE:
        prepare()
        command += ["--arch=aarch64", f"--torch-dir={SITE / 'torch'}"]
    return Path(subprocess.check_output(command, text=True).strip())


def emulator(cpu):
    """What goes before an aarch64 command."""
    return [] if IS_NATIVE else ["qemu-aarch64", "-cpu", cpu, "-L", str(SYSROOT)]


@functools.cache
def python():
    """A command that starts aarch64 Python, on a Cortex-A76, with torch and the extension."""
    if IS_NATIVE:
        return Path(sys.executable)
    library = build("_C.so")
    packages = library.parent / "packages"
    shutil.rmtree(packages, ignore_errors=True)
    shutil.copytree(ROOT / "torch_rknn", packages / "torch_rknn")
    shutil.copy(library, packages / "torch_rknn/_C.abi3.so")

    # A script, and its own argv[0], so that Python can start itself again as sys.executable.
    script = library.with_name("python")
    variables = [f"PYTHONHOME={SYSROOT}/usr", f"PYTHONPATH={packages}:{SITE}", "PYTHONSAFEPATH=1"]
    command = ["env", *variables, *emulator("cortex-a76"), "-0", str(script), f"{SYSROOT}/usr/bin/python3"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    return script
