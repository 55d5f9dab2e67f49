"""The `race` and `record` fixtures, and the report that ends a run."""

import gc
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles

import pytest
import report
import timing
import torch
from tensors import DEVICE

from mmopt.cli.stopwatch import seconds

ROWS, NOTES = [], []
BEYOND_CACHES = 400e6
"""Bytes. A step that moves fewer is not bound by memory, and gets no share of the ceiling."""
POSSIBLE_SHARE, ATTEMPTS = 1.05, 3


def pytest_addoption(parser):
    parser.addoption(
        "--compile",
        choices=["all", "some", "none"],
        default="some",
        help="which workloads get a torch.compile peer, which takes minutes each on a CPU; "
        '"some" are the headline rows',
    )
    parser.addoption("--out", type=Path, default=Path("build/bench"), help="for results and chart")


@pytest.fixture
def note():
    """Adds a line below the table."""
    return NOTES.append


@pytest.fixture
def record(request):
    """Makes a row of the table from times that were taken in turn. mmopt's come first.

    `targets` are the ratios wanted on a CPU and on an H100, over `against`: a peer or, by default,
    the fastest. A miss is reported, and fails nothing.
    """

    def add(times, targets=(None, None), against=None, suffix="", **more):
        (_, ours), *peers = times.items()
        pairs = {name: [b / a for a, b in zip(ours, own, strict=True)] for name, own in peers}
        ratios = {name: median(each) for name, each in pairs.items()}
        against = against or min(ratios, key=ratios.get)
        row = {
            "name": request.node.name.removeprefix("test_") + suffix,
            "seconds": median(ours),
            "peers": {name: median(own) for name, own in peers},
            "ratios": ratios,
            "against": against,
            "ratio": ratios[against],
            "spread": quantiles(pairs[against])[::2],
            "target": targets[DEVICE == "cuda"],
            **more,
        }
        ROWS.append(row)
        return row

    yield add
    gc.collect()


def _rounds(entrants, with_ceiling):
    field = next(iter(entrants.values())).field
    rounds = 7 if field.elements > 5e6 or len(field.params) > 2000 else 31
    times, ceilings = defaultdict(list), []
    for seed in range(2, 2 + rounds):
        for name, entrant in entrants.items():
            entrant.field.fresh_gradients(seed, not entrant.static)
            times[name].append(seconds(entrant.step))
        if with_ceiling:
            ceilings.append(timing.ceiling())
    return times, ceilings


@pytest.fixture
def race(record):
    """Checks that the entrants do the same work, mmopt's on `backend`, then times them in turn.

    `against` is "fastest", "eager" for the fastest that is not compiled, a peer's name, or a pair
    of those for a CPU and a GPU. With `optimizer`, the host's part of its step is timed too.
    """

    def run(
        entrants,
        bytes_each=None,
        targets=(None, None),
        against="fastest",
        optimizer=None,
        backend=DEVICE,
        **checks,
    ):
        timing.check(entrants, **{"tolerance": 1e-2, **checks})
        (name, ours), *peers = entrants.items()
        if isinstance(owner := getattr(ours.step, "__self__", None), torch.optim.Optimizer):
            timing.assert_backend(owner, backend)
        moved = (bytes_each or 0) * ours.field.elements
        more = {"tensors": len(ours.field.params), "elements": ours.field.elements}
        for _ in range(ATTEMPTS):
            times, ceilings = _rounds(entrants, moved > BEYOND_CACHES)
            if ceilings:
                more |= {"gb_per_s": moved / median(times[name]) / 1e9, "ceiling": max(ceilings)}
            if not ceilings or more["gb_per_s"] <= POSSIBLE_SHARE * more["ceiling"]:
                break
        else:
            pytest.fail(f"{more} is beyond what memory can do, so the bytes are miscounted")
        against = against[DEVICE == "cuda"] if isinstance(against, tuple) else against
        if against not in entrants:
            rivals = [n for n, peer in peers if peer.checked and (peer.eager or against != "eager")]
            against = min(rivals, key=lambda rival: median(times[rival]))
        if optimizer:
            more["host"] = timing.host_seconds(optimizer)
        return record(times, targets, against, **more)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ROWS or NOTES:
        terminalreporter.section("mmopt")
        terminalreporter.write_line(report.write(ROWS, NOTES, config.getoption("--out")))
