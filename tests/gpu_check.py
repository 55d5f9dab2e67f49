"""Tests and times the GPU code on a machine with a GPU, with no network, and prints a digest.

Unless parts are named it runs all but the last two, and ends within ten minutes.
"""

import argparse
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILDS = ROOT / "build/gpu-check"
SITE = BUILDS / "site"
NATIVE_SOURCES = (
    *("csrc/**/*.*", "mmopt/rules/**/*.py", "mmopt/codegen/*.py", "mmopt/plan/layout.py"),
    *("CMakeLists.txt", "setup.py"),
)
DIGEST_LINES = 59
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


class Part(NamedTuple):
    seconds: int
    command: list
    is_timed: bool = False
    """It has the machine to itself. The others all run together."""


class Outcome(NamedTuple):
    name: str
    problem: str | None
    seconds: float
    log: str


def rows(target, share_of_cores):
    files = sorted(set(ROOT.glob("tests/test_gpu*.py")) - {ROOT / "tests/test_gpu_distributed.py"})
    workers = int(os.cpu_count() * share_of_cores)
    chosen = [f"--targets={target}", "-k", f"{target} or test_gpu"]
    return Part(200, [*PYTEST, *files, "tests/kernels", *chosen, f"-n={workers}"])


def sanitized(tool, targets):
    """Tile edges, unaligned views, 16-bit storage, and the `measure` pass of the LAMBs."""
    chosen = "edges or flat_buffers or special_values or master_is_exact or (every and lamb)"
    tests = ["tests/kernels", "tests/test_gpu_rules.py", f"--targets={targets}", "-k", chosen]
    exact_allocations = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    return Part(200, [*exact_allocations, *sanitizer, *PYTEST, *tests])


def timed(seconds, path, chosen):
    return Part(seconds, [*PYTEST, path, "-k", chosen, "--compile=none"], is_timed=True)


PARTS = {
    "doctor": Part(90, [sys.executable, "-m", "mmopt", "doctor"]),
    "cuda": rows("cuda", 1 / 8),
    "triton": rows("triton", 1 / 2),
    "torch": rows("torch-gpu", 1 / 8),
    "nccl": Part(
        200, [*PYTEST, "tests/test_gpu_distributed.py", "--targets=cuda,triton,torch-gpu"]
    ),
    "memcheck": sanitized("memcheck", "cuda,triton"),
    "racecheck": sanitized("racecheck", "cuda"),
    "table": Part(150, [sys.executable, "bench/gpu_table.py"], is_timed=True),
    "graphed": timed(60, "bench", "test_graphed.py"),
    "memory": timed(150, "bench/test_memory.py", "not quality"),
    "more-adamw": timed(400, "bench", "test_adamw.py"),
    "other-benchmarks": timed(400, "bench", "not (test_adamw or test_graphed or test_memory)"),
}
BY_DEFAULT = ["build", *list(PARTS)[:-3]]


def wait_for(process, seconds):
    """Returns what went wrong, if anything. Interrupted, pytest still reports what it has."""
    try:
        return f"exit {code}" if (code := process.wait(seconds)) else None
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        return "out of time"


def together(function, names):
    with ThreadPoolExecutor(len(PARTS)) as pool:
        yield from pool.map(function, names)


class Check:
    def __init__(self, out, patience):
        self.out, self.patience = out, patience

    def run(self, name, seconds, command, **environment):
        path, start = self.out / f"{name}.log", time.monotonic()
        with path.open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            problem = wait_for(process, seconds * self.patience)
        return Outcome(name, problem, time.monotonic() - start, path.read_text(errors="replace"))

    def compile(self, name, folder):
        places = [f"--build-lib={folder / name}", f"--build-temp={folder / name}/temp"]
        compilers = {"CUDACXX": "absent"} if name == "build-cpu" else {}
        return self.run(name, 140, [sys.executable, "setup.py", "build_ext", *places], **compilers)

    def install(self, wants_cuda):
        """Native modules are kept by the hash of their sources. The Python is installed afresh.

        The CPU's module is also built apart, so that Triton is tested whatever becomes of CUDA.
        """
        sources = sorted(path for pattern in NATIVE_SOURCES for path in ROOT.glob(pattern))
        texts = b"".join(path.read_bytes() for path in sources if path.suffix != ".pyc")
        folder = BUILDS / f"{sys.implementation.cache_tag}-{hashlib.sha256(texts).hexdigest()[:12]}"
        kinds = ["cpu", "cuda"] if wants_cuda else ["cpu"]
        missing = [f"build-{kind}" for kind in kinds if not any(folder.glob(f"*/mmopt/_{kind}.*"))]
        yield from together(lambda name: self.compile(name, folder), missing)
        for stale in (SITE, ROOT / "build/lib"):
            shutil.rmtree(stale, ignore_errors=True)
        offline = ["--no-index", "--no-deps", "--no-build-isolation", f"--target={SITE}"]
        command = [sys.executable, "-m", "pip", "install", *offline, "."]
        yield self.run("install", 20, command, CXX="absent")
        for module in folder.glob("*/mmopt/*.so"):
            shutil.copy(module, SITE / "mmopt")

    def part(self, name):
        seconds, command, is_timed = PARTS[name]
        results = [f"--out={self.out / name}"] * is_timed
        folders = [SITE, ROOT / "bench"] if is_timed else [SITE]
        path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
        threads = {} if is_timed else {"OMP_NUM_THREADS": "1"}
        outcome = self.run(
            name, seconds, command + results, PYTHONPATH=path, PYTHONSAFEPATH="1", **threads
        )
        return outcome._replace(problem=outcome.problem or left_undone(outcome))

    def outcomes(self, names):
        yield from self.install(wants_cuda=bool(set(names) - {"triton", "torch"}))
        parts = [name for name in PARTS if name in names]
        yield from together(self.part, [name for name in parts if not PARTS[name].is_timed])
        yield from map(self.part, [name for name in parts if PARTS[name].is_timed])


def left_undone(outcome):
    """What a part that exited with 0 failed to do."""
    if outcome.name == "doctor":
        return "a backend cannot run" if "cannot run" in outcome.log else None
    return None if re.search(r"\d+ passed|\n\|---", outcome.log) else "nothing ran"


def headline(outcome):
    tallies = re.findall(r"\d+ (?:passed|failed|skipped|error).*(?= in \d)", outcome.log)
    verdict = f"FAILED ({outcome.problem})" if outcome.problem else "ok"
    return f"{outcome.name:19}{outcome.seconds:4.0f} s  {verdict}  {''.join(tallies[-1:])}"


def details(outcome):
    """The benchmarks' table, and the first few lines that tell of a failure."""
    table = re.search(r"^benchmark +ms .*?(?=^Results and chart)", outcome.log, re.M | re.S)
    if outcome.name == "doctor":
        return re.findall(r"^(?:torch \d|GPUs|.*cannot run|.*WRONG).*", outcome.log, re.M)
    errors = re.findall(r"^(?:FAILED|ERROR|=+ (?:Invalid|Error)|.*\berror:).*", outcome.log, re.M)
    told = (errors or outcome.log.splitlines()[-1:])[:3] if outcome.problem else []
    rows = table[0].splitlines() if table else re.findall(r"^\| .*", outcome.log, re.M)
    return told + rows


def digest(outcomes, out):
    """Each part's headline, with as many of the details as there is room for."""
    lines, room = [], DIGEST_LINES - len(outcomes) - 1
    for outcome in outcomes:
        shown = details(outcome)[:room]
        room -= len(shown)
        lines += [headline(outcome), *(f"    {line}"[:200] for line in shown)]
    return "\n".join([*lines, f"Logs and results are in {out}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: build, {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=BUILDS / "out", help="for logs and results")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    args = parser.parse_args()
    if unknown := set(args.parts) - {"build", *PARTS}:
        parser.error(f"no part is named {', '.join(unknown)}; there are build, {', '.join(PARTS)}")
    # A background job ignores SIGINT, and its parts would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["PYTHONUNBUFFERED"] = "1"
    sees_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if subprocess.run(sees_gpu).returncode:
        sys.exit("torch sees no GPU")

    (out := args.out.resolve()).mkdir(parents=True, exist_ok=True)
    outcomes = []
    for outcome in Check(out, args.patience).outcomes(args.parts or BY_DEFAULT):
        print(headline(outcome), flush=True)
        outcomes.append(outcome)
        (out / "digest.txt").write_text(digest(outcomes, out) + "\n")  # in case this is killed
    print(f"\n{digest(outcomes, out)}")
    sys.exit(any(outcome.problem for outcome in outcomes))


if __name__ == "__main__":
    main()
