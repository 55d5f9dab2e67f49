"""Host time, planning time and memory as tensors and models multiply."""

import gc
from statistics import median

import pytest
from tensors import Field
from test_adamw import population
from timing import assert_backend, host_seconds, peak_bytes, plan_of
from workloads import POPULATIONS, mlp, numbered

from mmopt.cli.stopwatch import seconds


def table_bytes(optimizer):
    plan = plan_of(optimizer)
    spaces = [space for program in plan.cache.values() for space in program.workspaces.values()]
    tables = [table for space in spaces for table in space.tables]
    return plan.args.rows.nbytes + sum(table.nbytes for table in tables)


@pytest.mark.parametrize(
    ("models", "tensors"), [(1, 2), (1, 400), (1, 10_000), (1, 100_000), (64, 6), (640, 6)]
)
def test_growth(note, models, tensors):
    shapes = mlp(8, 8, 8, 8) if models > 1 else numbered([(8, 8)] * tensors)
    field = Field(list(shapes.values()) * models)
    field.reset_weights()
    field.fresh_gradients(0)
    optimizer, count = population(field, [shapes] * models)[0], models * tensors
    gc.collect()
    planning = seconds(optimizer.step)
    step = median(seconds(optimizer.step) for _ in range(25))
    host = host_seconds(optimizer) * 1e6
    assert_backend(optimizer)
    assert optimizer.state[field.params[-1]]["step"] > 25
    note(
        f"{models} x {tensors} tensors: host {host:.0f} us (target {40 + count / 2:.0f}); "
        f"for each tensor, step {step / count * 1e6:.2f} us, "
        f"first step {planning / count * 1e6:.0f} us, "
        f"tables {table_bytes(optimizer) / count:.0f} bytes"
    )


def test_memory_beyond_the_moments(note):
    models = POPULATIONS["four_models"]
    field = Field([shape for shapes in models for shape in shapes.values()])
    field.reset_weights()
    field.fresh_gradients(0)
    (optimizer := population(field, models, sync_frequency=1)[0]).step()
    passing = peak_bytes(optimizer.step)
    share = (table_bytes(optimizer) + passing) / (4 * field.elements)
    assert share > 0
    note(f"four_models: tables and temporaries are {share:.3%} of the parameters (target: 1%)")
