"""Hands the extension to csrc/build.py; the metadata is in pyproject.toml."""

import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The build reads torch's headers and never imports it. It takes them from the environment that it installs
# into, which pip's isolation only hides from sys.path, so that no second torch is downloaded.
TARGET_TORCH = Path(sysconfig.get_path("platlib"), "torch")
HAS_HEADERS = (TARGET_TORCH / "include/torch/csrc/stable/device.h").exists()  # new in 2.10
# On aarch64, 2.10.0 is PyPI's last CPU-only wheel.
BUILD_TORCH = ["torch==2.10.0; platform_machine == 'aarch64'", "torch>=2.10; platform_machine != 'aarch64'"]


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build = runpy.run_path("csrc/build.py")["Build"]
        # An editable install has the flags of `make build`, which then compiles nothing again.
        torch_dir = TARGET_TORCH if HAS_HEADERS else None
        library = build(torch_dir=torch_dir, werror=self.editable_mode).make("_C.so")
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(library), str(destination))


setup(
    setup_requires=[] if HAS_HEADERS else BUILD_TORCH,
    ext_modules=[Extension("torch_rknn._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
