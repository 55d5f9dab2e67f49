"""AdamW, for one model and for several."""

import re
import warnings
from functools import partial

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import Entrant
from workloads import BUCKETS, POPULATIONS, SINGLE

import mmopt
from mmopt.cli.stock import StockStep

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


@pytest.mark.parametrize("name", ["gpt2_small", "resnet50", "300_small"])
def test_torch_backend(race, name):
    field = Field(list(SINGLE[name].values()))
    ours, theirs = mmopt.AdamW(field.params, backend="torch"), torch.optim.AdamW(field.params)
    race(
        {"mmopt": Entrant(ours.step, field), "torch default": Entrant(theirs.step, field)},
        28,
        (None if name == "300_small" else 2, None),
        backend="torch",
    )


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
