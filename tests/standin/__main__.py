"""Builds the stand-in, and runs Python on it. Where it cannot run, says why and succeeds."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path

HERE = Path(__file__).resolve().parent
LIBRARY = HERE.parents[1] / "build/standin/libcuda.so.1"
CUDA_MAJOR = 13  # signatures change between major versions


def find_headers():
    """The folder of CUDA's headers, wherever nvcc would look for them."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    if not (nvcc := shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")):
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True).stderr
    found = re.search(r'INCLUDES="-I([^"]+)"', steps)
    header = found and Path(found[1], "cuda.h")
    return header.parent if header and header.exists() else None


def why_not(headers):
    if sys.platform != "linux" or not shutil.which("g++"):
        return "it needs Linux and g++"
    version = rf"#define CUDA_VERSION {CUDA_MAJOR}\d\d\d\b"
    if not headers or not re.search(version, (headers / "cuda.h").read_text()):
        return f"it needs the headers of nvcc {CUDA_MAJOR}"
    torch = run_path(Path(find_spec("torch").origin).with_name("version.py"))
    if not (torch["cuda"] or "").startswith(f"{CUDA_MAJOR}."):
        return f"it needs a CUDA {CUDA_MAJOR} build of torch, not {torch['__version__']}"
    return None


def build(headers):
    sources = sorted(HERE.glob("*.cpp"))
    newest = max(path.stat().st_mtime for path in [*sources, HERE / "gpu.h"])
    if LIBRARY.exists() and LIBRARY.stat().st_mtime > newest:
        return
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    # Triton links to more of the driver than it calls. Whatever the sources leave out fails.
    names = set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text()))
    refusals = LIBRARY.with_name("refusals.cpp")
    refusals.write_text(
        'extern "C" {\nint refuse() { return 801; }  // CUDA_ERROR_NOT_SUPPORTED\n'
        + "".join(f'[[gnu::weak, gnu::alias("refuse")]] int {name}();\n' for name in sorted(names))
        + "}\n"
    )
    flags = ["-std=c++17", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY.name}"]
    subprocess.run(
        ["g++", *flags, "-isystem", headers, *sources, refusals, "-o", LIBRARY], check=True
    )


def main():
    if reason := why_not(headers := find_headers()):
        print(f"Skipped, as the stand-in GPU cannot run: {reason}.")
        return
    build(headers)
    for variable, paths in {
        "LD_PRELOAD": [LIBRARY],
        "PYTHONPATH": [HERE / "site", HERE.parent],
    }.items():
        earlier = filter(None, [os.environ.get(variable)])
        os.environ[variable] = os.pathsep.join([*map(str, paths), *earlier])
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {"MMOPT_STANDIN": "1", "TRITON_LIBCUDA_PATH": str(LIBRARY.parent)}
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


main()
