"""Hands the extension to csrc/build.py; the metadata is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        library = runpy.run_path("csrc/build.py")["Build"]().make("_C.so")
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(library), str(destination))


setup(
    ext_modules=[Extension("torch_rknn._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
