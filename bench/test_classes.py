"""Each class against the one that it replaces."""

import inspect

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import Entrant
from workloads import SINGLE, mlp

import mmopt
from mmopt.rules import classic, recent
from mmopt.rules.trace import in_order, trace

torch_optimizer = pytest.importorskip("torch_optimizer")
pytestmark = pytest.mark.filterwarnings("ignore:This overload")

NAMES = [
    mmopt.get(name).__name__
    for name in mmopt.available()
    if name not in ("adam", "adamw", "adamw8bit", "fusedlamb", "muon", "prodigy")
]
SIZES = {"large": mlp(*[2048] * 8), "small": SINGLE["300_small"]}
MOMENTUM = {"momentum": 0.9}
OPTIONS = {
    **dict.fromkeys(("SGD", "SGDW", "SGDP", "PID", "QHM"), MOMENTUM),
    "Shampoo": {"epsilon": 1.0},
}


def bytes_moved(optimizer):
    """Per parameter: a read of the gradient, a read and write of the rest, and reads for sums."""
    rule, group = optimizer.rule, optimizer.param_groups[0]
    summed = sum(node.op in ("param", "grad", "slot") for node in in_order(trace(rule).sums))
    return 4 * (3 + 2 * sum(slot.exists(group) for slot in rule.slots) + summed)


class ForeachAdEMAMix:
    """The paper's update at its defaults, in torch's list operators, as torch has no such class."""

    def __init__(self, params):
        self.params, self.count = [param.detach() for param in params], 0
        self.owners, self.averages = params, [list(map(torch.zeros_like, params)) for _ in range(3)]

    def step(self):
        self.count += 1
        grads, (fast, slow, square) = [param.grad for param in self.owners], self.averages
        torch._foreach_lerp_(fast, grads, 0.1)
        torch._foreach_lerp_(slow, grads, 1e-4)
        torch._foreach_mul_(square, 0.999)
        torch._foreach_addcmul_(square, grads, grads, 1e-3)
        first, root = 1 - 0.9**self.count, (1 - 0.999**self.count) ** 0.5
        torch._foreach_add_(divisors := torch._foreach_sqrt(square), 1e-8 * root)
        mixture = torch._foreach_add(fast, slow, alpha=5 * first)
        torch._foreach_addcdiv_(self.params, mixture, divisors, -1e-3 * root / first)


def originals(name, params, options):
    if name != "Adafactor" and (kind := getattr(torch.optim, name.removeprefix("Torch"), None)):
        takes = inspect.signature(kind).parameters.keys()
        paths = {path: how for path, how in peers.PATHS.items() if how.keys() <= takes}
        return {path: kind(params, **options, **how) for path, how in paths.items()}
    if name == "Lion":
        return {"lion-pytorch": pytest.importorskip("lion_pytorch").Lion(params)}
    if name == "AdEMAMix":
        return {"torch foreach": ForeachAdEMAMix(params)}
    if name == "AdamWScheduleFree":
        (optimizer := pytest.importorskip("schedulefree").AdamWScheduleFree(params)).train()
        return {"schedulefree": optimizer}
    if name == "Lookahead":
        return {"torch_optimizer": torch_optimizer.Lookahead(torch.optim.AdamW(params, fused=True))}
    return {"torch_optimizer": getattr(torch_optimizer, name)(params, **options)}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", SIZES)
def test_rule(race, note, size, name):
    shapes = mlp(*[384] * 5) if (name, size) == ("Shampoo", "large") else SIZES[size]
    field, options = Field(list(shapes.values())), OPTIONS.get(name, {})
    ours = mmopt.create(name, field.params, **options)
    theirs = originals(name, field.params, options)
    entrants = {label: Entrant(o.step, field) for label, o in {"mmopt": ours, **theirs}.items()}
    if name == "Lookahead" or ours.rule.whole:
        backend = DEVICE if name == "Lookahead" else "torch"
        race(entrants, targets=(1, 1), backend=backend, tolerance=0.05)
        return
    entrants["mmopt AdamW"] = Entrant(mmopt.AdamW(field.params).step, field, checked=False)
    targets = (1, 1) if name == "SGD" else (4, 2.5 if name in ("RAdam", "Lamb") else 4)
    share = 0.8
    if ours.rule.formula.__module__ in (classic.__name__, recent.__name__):
        share, targets = 0.9, (8, 8) if size == "small" else (1, 1)
    row = race(entrants, bytes_moved(ours), targets, tolerance=0.05)
    row["of_adamw"] = bytes_moved(ours) / 28 * row["ratios"]["mmopt AdamW"]
    if size == "large" and row["of_adamw"] < share:
        note(f"{name} on {DEVICE} reaches {row['of_adamw']:.0%} of AdamW's GB/s, not {share:.0%}")
