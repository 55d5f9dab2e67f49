"""Each class against the one that it replaces."""

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import Entrant
from workloads import SINGLE, mlp

import mmopt
from mmopt.rules.trace import in_order, trace

torch_optimizer = pytest.importorskip("torch_optimizer")
pytestmark = pytest.mark.filterwarnings("ignore:This overload")

NAMES = [
    mmopt.get(name).__name__
    for name in mmopt.available()
    if name not in ("adam", "adamw", "fusedlamb")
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


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", SIZES)
def test_rule(race, note, size, name):
    shapes = mlp(*[384] * 5) if (name, size) == ("Shampoo", "large") else SIZES[size]
    field, options = Field(list(shapes.values())), OPTIONS.get(name, {})
    ours = mmopt.create(name, field.params, **options)
    if name in ("SGD", "RAdam"):
        paths = {
            path: how for path, how in peers.PATHS.items() if name == "SGD" or "fused" not in how
        }
        theirs = {
            path: getattr(torch.optim, name)(field.params, **options, **how)
            for path, how in paths.items()
        }
    elif name == "Lookahead":
        theirs = {
            "torch_optimizer": torch_optimizer.Lookahead(
                torch.optim.AdamW(field.params, fused=True)
            )
        }
    else:
        theirs = {"torch_optimizer": getattr(torch_optimizer, name)(field.params, **options)}
    entrants = {label: Entrant(o.step, field) for label, o in {"mmopt": ours, **theirs}.items()}
    if name == "Lookahead" or ours.rule.whole:
        race(entrants, targets=(1, 1), tolerance=0.05)
        return
    entrants["mmopt AdamW"] = Entrant(mmopt.AdamW(field.params).step, field, checked=False)
    targets = (1, 1) if name == "SGD" else (4, 2.5 if name in ("RAdam", "Lamb") else 4)
    row = race(entrants, bytes_moved(ours), targets, tolerance=0.05)
    row["of_adamw"] = bytes_moved(ours) / row["seconds"] / (28 / row["peers"]["mmopt AdamW"])
    if size == "large" and row["of_adamw"] < 0.8:
        note(f"{name} on {DEVICE} reaches {row['of_adamw']:.0%} of AdamW's GB/s; the target is 80%")
