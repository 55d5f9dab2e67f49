"""The rows of the GPU table: what mmopt does in each, who else can do it, and the targets."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import peers
import test_stack
import torch
from tensors import DEVICE, Field
from test_adamw import population
from test_muon import hidden
from workloads import POPULATIONS, SINGLE, gpt2, mlp

import mmopt
from mmopt.cli.stock import StockStep

CLIP = 1.0
ADAMW = {"lr": peers.LR, "betas": peers.BETAS, "eps": peers.EPS, "weight_decay": 0.0}
TORCH = "torch fused, float32"


class Contender(NamedTuple):
    make: Callable[[], Callable]
    """Builds its step."""
    field: Field | None
    """None for a whole training step, which returns its loss."""
    graphs: bool = True
    """False for one that counts steps on the host, so that a graph would not repeat its work."""
    optional: bool = False
    """It may be absent, fail, or take too long to compile."""


class Row(NamedTuple):
    contenders: dict[str, Contender]
    """mmopt, the baseline of the target, and the other peers."""
    target: float | None = None
    moved_bytes: int = 0
    """Given for a step that is bound by memory."""
    tolerance: float = 1e-2


def ours(kind, field, **options):
    return Contender(lambda: kind(field.params, **options, backend=DEVICE).step, field)


def stock(field, *arguments):
    """`arguments` are StockStep's, and default to those of one clipped model."""
    arguments = arguments or ([field.params], [], CLIP, 0, 0)
    return Contender(lambda: StockStep(*arguments, lr=peers.LR, capturable=True).step, field)


def compiled(field, *arguments):
    arguments = arguments or ([field.params], [], CLIP)
    return Contender(lambda: peers.compiled(field, *arguments).step, field, optional=True)


def library(module, name, field, **options):
    def make():
        optimizer = getattr(import_module(module), name)(field.params, **ADAMW, **options)
        return peers.clipped(optimizer, field.params, CLIP)

    return Contender(make, field, graphs=False, optional=True)


def large_shapes(small):
    return list((mlp(64, 64, 64) if small else SINGLE["gpt2_small"]).values())


def in_float32(shapes, target, bytes_each):
    field = Field(shapes)
    contenders = {
        "mmopt": ours(mmopt.AdamW, field, **ADAMW, clip_grad_norm=CLIP),
        TORCH: stock(field),
        "apex": library("apex.optimizers", "FusedAdam", field),
        "torch.compile": compiled(field),
    }
    return Row(contenders, target, bytes_each * field.elements)


def float32(small):
    return in_float32(large_shapes(small), 1.25, 32)


def small_tensors(small):
    return in_float32(list(SINGLE["300_small"].values())[: 4 if small else None], 5, 0)


def bfloat16(small):
    field, flash = Field(large_shapes(small), torch.bfloat16), {"master_weight_bits": None}
    contenders = {
        "mmopt": ours(mmopt.AdamW, field, **ADAMW, clip_grad_norm=CLIP),
        TORCH: stock(Field(large_shapes(small))),
        "torch fused, bfloat16": stock(field),
        "FlashOptim": library("flashoptim", "FlashAdamW", field, **flash, quantize=False),
        "optimi": library("optimi", "AdamW", field, kahan_sum=True),
        "torch.compile": compiled(field),
    }
    return Row(contenders, 2.3, 16 * field.elements, tolerance=0.15)


def eight_bit(small):
    field = Field(large_shapes(small), torch.bfloat16)
    contenders = {
        "mmopt": ours(mmopt.AdamW8bit, field, **ADAMW, clip_grad_norm=CLIP),
        TORCH: stock(Field(large_shapes(small))),
        "FlashOptim": library("flashoptim", "FlashAdamW", field, master_weight_bits=None),
        "bitsandbytes": library("bitsandbytes.optim", "AdamW8bit", field),
        "torchao": library("torchao.optim", "AdamW8bit", field, bf16_stochastic_round=True),
    }
    return Row(contenders, 3, 12 * field.elements, tolerance=0.15)


def coupled(small):
    shapes = [mlp(8, 8)] * 4 if small else POPULATIONS["four_models"]
    field = Field([shape for model in shapes for shape in model.values()])
    options = {"sharing_ratio": 0.2, "sync_ratio": 0.1, "sync_frequency": 1, "backend": DEVICE}
    optimizer, models, buckets = population(field, shapes, **options)
    work = models, buckets, CLIP, 0.2, 0.1
    contenders = {
        "mmopt": Contender(lambda: optimizer.step, field),
        "stock torch": stock(field, *work),
        "torch.compile": compiled(field, *work),
    }
    return Row(contenders, 2.5, 32 * field.elements)


def muon(small):
    field = Field(hidden(gpt2(16, 1) if small else gpt2()))
    contenders = {
        "mmopt": ours(mmopt.Muon, field, weight_decay=0),
        "torch": Contender(lambda: torch.optim.Muon(field.params, weight_decay=0).step, field),
    }
    return Row(contenders, tolerance=0.05)


def stack(small):
    torch.manual_seed(0)
    made = [test_stack.mlp((17, 96, 96, 6), 64) for _ in range(2 if small else 24)]
    models = [model.to(DEVICE) for model, _, _ in made]
    batch = [tensor.to(DEVICE) for tensor in made[0][1:]]

    def contender(build, **options):
        return Contender(partial(build, copy.deepcopy(models), *batch, **options), None)

    contenders = {
        "mmopt": contender(test_stack.stacked),
        "a loop": contender(test_stack.looped, stock=True),
        "vmap": contender(test_stack.vmapped),
        "compiled vmap": contender(test_stack.vmapped, compiled=True)._replace(optional=True),
    }
    return Row(contenders)


ROWS = {
    "GPT-2 small: clip + AdamW, float32": float32,
    "GPT-2 small: clip + AdamW, bfloat16": bfloat16,
    "GPT-2 small: clip + AdamW, bfloat16, 8-bit state": eight_bit,
    "300 small tensors: clip + AdamW": small_tensors,
    "4 x 40M parameters: clip, share, AdamW, sync": coupled,
    "GPT-2 small: Muon": muon,
    "24 small MLPs as a Stack: a whole training step": stack,
}
