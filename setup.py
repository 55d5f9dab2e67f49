"""Builds the native modules with CMake. A missing compiler leaves them out; a failing one fails."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = [75, 80, 90, 100, 120]
NAMED_ARCHITECTURES = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def find_compiler() -> str | None:
    names = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    return None if sys.platform == "win32" else next(filter(None, map(shutil.which, names)), None)


def find_nvcc() -> str | None:
    if "CUDACXX" in os.environ:
        return shutil.which(os.environ["CUDACXX"])
    if "CUDA_HOME" in os.environ:
        return shutil.which("nvcc", path=Path(os.environ["CUDA_HOME"], "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def capabilities(text: str) -> list[int]:
    return sorted({int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", text)})


def architectures(nvcc: str) -> list[int]:
    if requested := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        spelled = re.sub("[A-Z][a-z]+", lambda m: NAMED_ARCHITECTURES.get(m[0], ""), requested)
        if found := capabilities(spelled):
            return found
        raise ValueError(f"TORCH_CUDA_ARCH_LIST={requested!r}: give capabilities, as in '8.0;9.0'")
    known = {int(code) for code in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))}
    if not known:
        raise RuntimeError(f"{nvcc} lists no GPUs: mend it, or set CUDACXX=none to leave CUDA out")
    visible = []
    if shutil.which("nvidia-smi"):
        visible = capabilities(output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv"))
    chosen = [arch for arch in visible if arch in known]
    return chosen or [arch for arch in DEFAULT_ARCHITECTURES if arch in known]


def gencode(targets: list[int]) -> str:
    """One PTX serves every target: no kernel needs a newer one, and each takes a minute to make."""
    virtual = f"compute_{targets[0]}"
    return f"arch={virtual},code=[{','.join(f'sm_{arch}' for arch in targets)},{virtual}]"


COMPILER = find_compiler()
NVCC = find_nvcc() if COMPILER else None
MODULES = ["mmopt._cpu"] * bool(COMPILER) + ["mmopt._cuda"] * bool(NVCC)


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "out",
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "MMOPT_CUDA_GENCODE": gencode(architectures(NVCC)) if NVCC else "",
        } | ({"CMAKE_CUDA_COMPILER": NVCC} if NVCC else {})
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(
            ["cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", folder, *defines], check=True
        )
        subprocess.run(["cmake", "--build", folder], check=True)
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / "out" / destination.name, destination)


setup(ext_modules=[Extension(name, []) for name in MODULES], cmdclass={"build_ext": CMakeBuild})
