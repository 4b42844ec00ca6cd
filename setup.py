"""Builds the native extension with CMake. All metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build = Path(self.build_temp).resolve()
        destination = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        subprocess.run(["cmake", "-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *options], check=True)
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build / destination.name, destination)
        shutil.copy(build / "_core.pyi", destination.parent)

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        shutil.copy(Path(self.build_lib, "meshfuser", "_core.pyi"), ROOT / "python" / "meshfuser")


setup(ext_modules=[Extension("meshfuser._core", sources=[])], cmdclass={"build_ext": CMakeBuild})
