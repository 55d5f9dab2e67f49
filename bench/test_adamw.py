"""AdamW, for one model and for several."""

import copy
import re
import warnings
from functools import partial

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import Entrant
from torch.nn.utils import parameters_to_vector
from workloads import BUCKETS, POPULATIONS, SINGLE

import mmopt
from mmopt.cli import demo
from mmopt.cli.stock import StockStep
from mmopt.cli.stopwatch import seconds
from mmopt.cli.tiny_gpt import TinyGPT, load_text, sample
from mmopt.engine import native
from mmopt.plan.guard import Guard

LARGE, SMALL = (1.35, 1.25), (10, 5)
BASE_MODEL = re.compile(r"^(bert|roberta|transformer)\.")
ON_GPU = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def population(field, models, by_role=False, **options):
    """The optimizer, each model's parameters, and the buckets' parameters."""
    params = iter(field.params)
    named = {str(i): [(name, next(params)) for name in shapes] for i, shapes in enumerate(models)}
    match = "role" if by_role else lambda model, name, param: BASE_MODEL.sub("", name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = mmopt.MultiModelOptimizer(
            named, peers.LR, clip_grad_norm=1.0, match=match, **options
        )
    lookup = {(model, name): param for model, pairs in named.items() for name, param in pairs}
    lists = [[param for _, param in pairs] for pairs in named.values()]
    return (
        optimizer,
        lists,
        [[lookup[member] for member in bucket] for bucket in optimizer.buckets()],
    )


@pytest.mark.parametrize(
    ("name", "sync"),
    [
        *((name, "sync") for name in POPULATIONS),
        ("four_models", "no_sync"),
        ("trio_by_name", "no_sync"),
    ],
)
def test_population(race, pytestconfig, name, sync):
    field = Field([shape for shapes in POPULATIONS[name] for shape in shapes.values()])
    ratio = 0.1 if sync == "sync" else 0
    optimizer, models, buckets = population(
        field, POPULATIONS[name], "role" in name, sync_ratio=ratio, sync_frequency=1
    )
    assert len(buckets) == BUCKETS[name]
    work = models, buckets, 1.0, 0.2, ratio
    entrants = {
        "mmopt": Entrant(optimizer.step, field),
        "stock": Entrant(StockStep(*work, lr=peers.LR).step, field),
    }
    entrants |= peers.accelerated(pytestconfig, name in ("four_models", "small_mlps"), field, *work)
    if name == "small_mlps":
        race(entrants, 32, (7, 10), ("fastest", "eager"), optimizer)
    else:
        race(entrants, 32, (2.5, 2.5) if ratio else (2, 1.6), optimizer=optimizer)


def adamw_race(config, name, clip):
    field = Field(list(SINGLE[name].values()), misaligned=name == "misaligned")

    def groups():
        size = 2 if name == "500_groups" else len(field.params)
        return [
            {"params": field.params[at : at + size]} for at in range(0, len(field.params), size)
        ]

    optimizer = mmopt.AdamW(groups(), peers.LR, weight_decay=0, clip_grad_norm=clip)
    entrants = {"mmopt": Entrant(optimizer.step, field)}
    for path, options in peers.PATHS.items():
        theirs = torch.optim.AdamW(groups(), peers.LR, weight_decay=0, **options)
        entrants[path] = Entrant(peers.clipped(theirs, field.params, clip), field)
    often = name in ("gpt2_small", "300_small")
    return entrants | peers.accelerated(
        config, often, field, [field.params], [], clip, 0, 0
    ), optimizer


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[ON_GPU] * (n == "gpt2_1b")) for n in SINGLE]
)
def test_clip_and_adamw(race, pytestconfig, name):
    entrants, optimizer = adamw_race(pytestconfig, name, 1.0)
    is_small = name in ("300_small", "10000_tiny", "500_groups")
    race(
        entrants,
        32,
        SMALL if is_small else LARGE,
        ("fastest", "eager" if is_small else "fastest"),
        optimizer,
    )


@pytest.mark.parametrize("name", ["gpt2_small", "one_huge"])
def test_adamw_alone(race, pytestconfig, name):
    entrants, optimizer = adamw_race(pytestconfig, name, None)
    race(entrants, 28, (0.97, 1.0), optimizer=optimizer)


@pytest.mark.parametrize("max_norm", [1.0, 1e9], ids=["clips", "within"])
@pytest.mark.parametrize("name", ["gpt2_small", "300_small"])
def test_clip_grad_norm(race, name, max_norm):
    field = Field(list(SINGLE[name].values()))
    ours = partial(mmopt.clip_grad_norm_, field.params, max_norm, backend=DEVICE)
    entrants = {"mmopt": Entrant(ours, field)}
    for path, foreach in (("torch default", None), ("torch foreach", True)):
        entrants[path] = Entrant(
            lambda f=foreach: torch.nn.utils.clip_grad_norm_(field.params, max_norm, foreach=f),
            field,
        )
    race(entrants, 12 if max_norm == 1 else 4, (1.3, 1.3), watched=1)


@pytest.fixture
def no_compiler(monkeypatch):
    """Such an install has neither the C++ kernels nor the native guard."""
    monkeypatch.setattr(native, "load", lambda name: (None, "it was not built"))


@pytest.mark.parametrize("name", ["gpt2_small", "resnet50", "300_small"])
def test_torch_backend(race, no_compiler, name):
    """The small tensors are clipped too."""
    field, clip = Field(list(SINGLE[name].values())), 1.0 if name == "300_small" else None
    ours = mmopt.AdamW(field.params, clip_grad_norm=clip, backend="torch")
    theirs = peers.clipped(torch.optim.AdamW(field.params), field.params, clip)
    entrants = {"mmopt": Entrant(ours.step, field), "torch default": Entrant(theirs, field)}
    race(entrants, 32 if clip else 28, (1.5 if clip else 2, None), backend="torch")
    assert type(ours._engine.plan.guard) is Guard


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has Triton")
def test_torch_backend_in_the_demo(record, no_compiler):
    """Whole steps of 16 small transformers: forward, backward, clip, share, AdamW and sync."""
    start, shards = TinyGPT(demo.WIDTH), load_text()["train"].tensor_split(16)
    ours, theirs = ([copy.deepcopy(start) for _ in shards] for _ in range(2))
    stacked, looped = demo._stacked_update(mmopt.Stack(ours)), demo._looped_update(theirs)
    times = {"mmopt": [], "stock": []}
    for _ in range(24):
        batches = torch.stack([sample(shard, demo.BATCH) for shard in shards])
        for each, update in zip(times.values(), (stacked, looped), strict=True):
            each.append(seconds(partial(update, batches, 1e-3)))
    first, mine, other = (parameters_to_vector(m.parameters()) for m in (start, ours[0], theirs[0]))
    assert (mine - other).norm() < 0.1 * (other - first).norm()
    record({name: each[3:] for name, each in times.items()}, (1, None))


@ON_GPU
@pytest.mark.parametrize("name", ["gpt2_small", "one_huge"])
def test_triton_against_cuda(race, name):
    field = Field(list(SINGLE[name].values()))
    optimizers = {
        b: mmopt.AdamW(field.params, clip_grad_norm=1.0, backend=b) for b in ("triton", "cuda")
    }
    entrants = {
        backend: Entrant(optimizer.step, field) for backend, optimizer in optimizers.items()
    }
    race(entrants, 32, (None, 0.9), optimizer=optimizers["triton"], backend="triton")
