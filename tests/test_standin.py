"""The stand-in shows the faults that the GPU tests rely on it to show."""

import pytest
import torch
from helpers import ROOT, run_python

pytestmark = pytest.mark.standin


def test_a_stalled_stream_reads_pinned_memory_late_and_pageable_memory_at_once():
    pinned, pageable = torch.ones(3).pin_memory(), torch.ones(3)
    torch.cuda._sleep(1)
    copied = [source.to("cuda", non_blocking=True) * 2 for source in (pinned, pageable)]
    pinned.zero_(), pageable.zero_()
    assert [tensor.sum().item() for tensor in copied] == [0, 6]


@pytest.mark.parametrize("waits", [False, True])
def test_streams_are_ordered_only_by_waits(waits):
    value, side = torch.zeros((), device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)
        value += 1
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert not side.record_event().query()
    assert value.item() == waits
    torch.cuda.synchronize()
    assert value.item() == 1


def test_captured_work_runs_at_each_replay_and_not_before():
    value = torch.ones(2, 2, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value.copy_(value @ value + 1)
    for expected in (1, 3, 19):
        assert value[0, 0].item() == expected
        graph.replay()


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_calls_are_counted():
    from standin.library import counting

    value = torch.ones(3, device="cuda")
    with counting() as calls:
        assert (value + 1).sum().item() == 6
    assert (calls.kernels, calls.copies, calls.waits) == (2, 1, 1)


def test_every_row_of_the_gpu_table_is_checked_graphed_and_timed():
    """With no patience, only torch's own steps are peers."""
    program = """
from gpu_table import ROWS, entrants_of, markdown, timed
results = {}
for title, make in ROWS.items():
    steps, left_out = entrants_of(row := make(small=True), patience=0)
    results[title] = timed(row, steps, small=True) | {"left_out": left_out}
    assert {"mmopt, graphed", results[title]["baseline"] + ", graphed"} <= steps.keys()
print(markdown(results))
"""
    table = run_python("-c", program, cwd=ROOT / "bench").stdout
    assert table.count("\n| ") == 7
    assert "torch.compile is left out (OutOfTime)" in table
