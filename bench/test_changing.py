"""Steps whose tensors change every time: offloading, experts, per-sample codes, inner loops."""

import random
from functools import partial

import pytest
import torch
from tensors import DEVICE, Field
from timing import assert_backend, in_turn
from workloads import SINGLE, mlp

import mmopt

KINDS = {
    "mmopt": mmopt.AdamW,
    "torch default": torch.optim.AdamW,
    "torch fused": partial(torch.optim.AdamW, fused=True),
}


def ready(shapes):
    (field := Field(list(shapes))).reset_weights()
    field.fresh_gradients(0)
    return field


def moving_data(kind, fields):
    fields.append(field := ready(SINGLE["300_small"].values()))
    optimizer, moved = kind(field.params), field.params[7]

    def step():
        moved.data = moved.data.clone()
        optimizer.step()
        return optimizer

    return step


def first_gradients(kind, fields):
    fields.append(field := ready([(16,)] * 1000))
    waiting = iter([(param, param.grad) for param in field.params])
    (optimizer := kind(field.params)).zero_grad()

    def step():
        param, param.grad = next(waiting)
        optimizer.step()
        param.grad = None
        return optimizer

    return step


def new_optimizer(kind, fields):
    fields.append(field := ready(mlp(*[32] * 61).values()))

    def step():
        (optimizer := kind(field.params)).step()
        return optimizer

    return step


@pytest.mark.parametrize(
    ("work", "rounds", "target"),
    [
        pytest.param(*case, id=case[0].__name__)
        for case in [(moving_data, 101, 1), (first_gradients, 999, 1), (new_optimizer, 101, 1)]
    ],
)
def test_changing(record, work, rounds, target):
    fields = []
    steps = {name: work(kind, fields) for name, kind in KINDS.items()}
    optimizer, *_ = [step() for step in steps.values()]
    assert_backend(optimizer)
    times = in_turn(steps, rounds)
    for field in fields[1:]:
        torch.testing.assert_close(fields[0].params, field.params, rtol=0, atol=1e-4)
    record(times, (target, target))


def test_clipping_a_changing_list(record):
    def clipper(clip):
        field, chance = ready(SINGLE["300_small"].values()), random.Random(0)
        lists = iter([chance.sample(field.params, chance.randrange(150, 250)) for _ in range(202)])
        limits = (50 * 0.98**count for count in range(202))  # so that every call clips
        return lambda: clip(next(lists), next(limits))

    steps = {
        "mmopt": clipper(partial(mmopt.clip_grad_norm_, backend=DEVICE)),
        "torch default": clipper(torch.nn.utils.clip_grad_norm_),
        "torch foreach": clipper(partial(torch.nn.utils.clip_grad_norm_, foreach=True)),
    }
    times = in_turn(steps, 201)
    norms = [step().item() for step in steps.values()]
    assert norms == pytest.approx(norms[:1] * len(norms), rel=1e-3)
    record(times, (1, 1))
