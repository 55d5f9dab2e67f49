"""Times mmopt on a GPU beside the fastest installed peers, and writes `table.md` and `table.json`.

Each row has a process of its own. They compile side by side, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
from gpu_rows import ROWS

from mmopt.cli.stopwatch import seconds

GRAPHED = ", graphed"
CALLS, ROUNDS = 10, 7
"""A timing is of several calls in a row, so that the host runs ahead as it does in training."""
SHARE_TARGET = 0.9


class OutOfTime(BaseException):
    """Not an Exception, which a compiler would catch."""


def started(contender):
    """Takes two steps. Returns the step in each of its forms, and what the steps have changed."""
    field = contender.field
    if field:
        field.reset_weights()
        field.fresh_gradients(0, moving=False)
        before = field.sample()[0]
    forms = {"": (step := contender.make())}
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if field:
            step()
        else:
            before = step().detach().clone()
    torch.cuda.synchronize()
    if field:
        field.fresh_gradients(1, moving=False)
    if contender.graphs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            loss = step()
        graph.replay()
        forms[GRAPHED] = graph.replay
    else:
        loss = step()
    return forms, (field.sample()[0] if field else loss.detach()) - before


def entrants_of(row, patience):
    """The steps that do the same work as mmopt's, and why each other peer is left out."""

    def give_up(*_):
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    steps, left_out, expected, deadline = {}, {}, None, time.monotonic() + patience
    for name, contender in row.contenders.items():
        try:
            if contender.optional:
                if (left := deadline - time.monotonic()) <= 0:
                    give_up()
                signal.setitimer(signal.ITIMER_REAL, left)
            forms, change = started(contender)
            expected = change if expected is None else expected
            error = ((change - expected).norm() / expected.norm()).item()
            assert error < row.tolerance, f"it differs from mmopt by {error:.2g} of the change"
            steps |= {name + form: (step, contender.field) for form, step in forms.items()}
        except (Exception, OutOfTime) as problem:
            if not contender.optional:
                raise
            left_out[name] = f"{type(problem).__name__} {problem}".splitlines()[0].strip()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return steps, left_out


def timed(row, steps, small):
    source, destination = torch.empty(2, 1 << (10 if small else 27), device="cuda")
    steps = steps | {"copy": (lambda: destination.copy_(source), None)}
    times, calls = {name: [] for name in steps}, 1 if small else CALLS
    for seed in range(1 if small else ROUNDS):
        for name, (step, field) in steps.items():
            if field:
                field.fresh_gradients(seed, moving=False)
            times[name].append(seconds(lambda step=step: [step() for _ in range(calls)]) / calls)
    copy_bandwidth = 2 * source.nbytes / min(times.pop("copy"))
    return {
        "seconds": {name: median(each) for name, each in times.items()},
        "baseline": list(row.contenders)[1],
        "target": row.target,
        "moved_bytes": row.moved_bytes,
        "copy_bandwidth": copy_bandwidth,
    }


def run_row(title, small, patience, all_ready, turn):
    try:
        row = ROWS[title](small)
        steps, left_out = entrants_of(row, patience)
    finally:
        all_ready.wait()
    with turn:
        return timed(row, steps, small) | {"left_out": left_out}


def _against(value, target, pattern):
    verdict = (
        f" ({'met' if value >= target else 'MISSED'}: {pattern.format(target)})" if target else ""
    )
    return pattern.format(value) + verdict


def _line(title, result):
    times, baseline = result["seconds"], result["baseline"]
    eager, graphed = times["mmopt"], times["mmopt" + GRAPHED]
    fastest = min((name for name in times if not name.startswith("mmopt")), key=times.get)
    share = result["moved_bytes"] / min(eager, graphed) / result["copy_bandwidth"]
    cells = [
        title,
        f"{eager * 1e3:.3f}",
        f"{graphed * 1e3:.3f}",
        f"{_against(times[baseline] / eager, result['target'], '{:.2f}x')} {baseline}",
        f"{times[fastest] / min(eager, graphed):.2f}x {fastest}",
        _against(share, SHARE_TARGET, "{:.0%}") if share else "",
    ]
    return f"| {' | '.join(cells)} |"


def markdown(results):
    header = "Step | ms | Graphed | Over torch, neither graphed | Over the fastest peer | Of a copy"
    notes = [
        f"- {title}: {name} is left out ({reason})"
        for title, result in results.items()
        for name, reason in result["left_out"].items()
    ]
    about = f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Targets are for an H100."
    rows = [_line(*item) for item in results.items()]
    return "\n".join([f"| {header} |", "|---" * 6 + "|", *rows, "", about, "", *notes, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--patience", type=float, default=100, help="seconds for peers to compile")
    parser.add_argument("--small", action="store_true", help="tiny tensors, to rehearse")
    args = parser.parse_args()
    context, results, failed = multiprocessing.get_context("spawn"), {}, False
    with context.Manager() as manager, ProcessPoolExecutor(len(ROWS), context) as pool:
        shared = args.small, args.patience, manager.Barrier(len(ROWS)), manager.Lock()
        for title, future in {t: pool.submit(run_row, t, *shared) for t in ROWS}.items():
            if problem := future.exception():
                failed = True
                print(problem.__cause__ or "", f"FAILED {title}: {problem!r}", sep="\n")
            else:
                results[title] = future.result()
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "table.json").write_text(json.dumps(results, indent=1))
    (args.out / "table.md").write_text(text := markdown(results))
    print(text)
    sys.exit(failed)


if __name__ == "__main__":
    main()
