"""The policy of a step: clip, skip, rate, the bound on sharing, and what is due.

It is traced like a rule, and runs on the device, once for each model, in float64. `x` has the
columns of `Header`, `ModelArgs`, `Scaling` and `ModelRow` in plan/layout.py, and `squares`, the sum
of the model's unscaled squared gradients. `total` adds over all models, on all ranks.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from .language import Node, Value, as_node, divides, maximum, minimum, rewriter, sqrt, total, where

CLIP_EPS = 1e-6
MOST_POOL = 4
"""The pool never counts as more than this many times a model's own gradient."""
MOST_NORM = 2.0**64
"""A gradient this large would overflow its peers' second moments, whatever their ratios."""
MOST_SKIPS = 100
"""After this many updates in a row in which no model trained, the host raises."""
MOST_OVERFLOWS = 20
LEAST_SCALE = 2.0**-4
"""A GradScaler halves its scale at each overflow, and skips all models. If some overflow while
others do not, the host raises after `MOST_OVERFLOWS` in a row, or at this scale."""


def schedule(update: Value, warmup: Value, cosine_length: Value) -> Node:
    """A linear warm-up; then 1, or a cosine that falls to 0.1 and stays there."""
    done = minimum(1, maximum(1, update - warmup) / cosine_length)
    cosine = maximum(0.1, (1 + Node("cos", math.pi * done)) / 2)
    return where(
        as_node(update) < warmup, update / as_node(warmup), where(cosine_length, cosine, 1)
    )


def _flag(condition: Node) -> Node:
    return where(condition, 1, 0)


def _due(every: Node, update: Node) -> Node:
    return where(every, where(every == 1, 1, _flag(divides(every, update))), 0)


def _bounded_share(x: Any, norm: Node, gives: Node) -> Node:
    weight = where(gives, x.weight * x.coupled, 0)
    typical = total(where(gives, weight * norm, 0)) / total(weight)
    ratio, own = x.sharing_ratio, MOST_POOL * norm / typical
    binds = (x.share_sum == 0) & (ratio < 1) & (own < 1)
    return where(binds, ratio * own / (1 - ratio + ratio * own), ratio)


def _consecutive_skips(x: Any, finite: Node, faulty: Node, trains: Node) -> Node:
    live = (1 - x.paused) * x.has_grad
    only_some = (total(live * finite) > 0) & (total(live * (1 - finite)) > 0)
    weight = where(x.grad_scale <= LEAST_SCALE, MOST_SKIPS, MOST_SKIPS / MOST_OVERFLOWS)
    added = where(x.found_inf, where(only_some, weight, 0), _flag(total(faulty) > 0))
    return where(total(trains), 0, x.consecutive_skips + added)


def policy(x: Any) -> dict[str, Node]:
    update = where(x.given_update < 0, x.update + 1, x.given_update)
    norm, limited = sqrt(x.squares), x.max_norm >= 0
    clip = where(limited, minimum(x.max_norm / (norm + CLIP_EPS), 1), 1)
    scale = clip / x.grad_scale

    overflowed = x.found_inf != 0
    finite = _flag(norm - norm == 0)
    faulty = where(x.paused, 0, where(limited & x.skips, where(overflowed, 0, 1 - finite), 0))
    skipped = where(x.paused, 0, where(overflowed, 1, faulty))
    # Checksums are all equal just when the square of their mean is the mean of their squares.
    differ = total(x.checksum) ** 2 != total(1) * total(x.checksum**2)
    apart = where(x.checksum, _flag(differ), 0)
    takes_part = where(x.paused, 0, 1 - skipped)
    active, trains = where(apart, 0, takes_part), takes_part * x.has_grad

    shares = where(x.sharing_ratio, _due(x.share_every, update), 0)
    gives = where(shares, trains * _flag(norm * clip < MOST_NORM), 0)
    watched = x.records & x.clips & x.skips
    return {
        "update": where(x.records, update, x.update),
        "norm": where(x.records & x.clips, norm, x.norm),
        "skipped": where(x.records & skipped, x.skipped + 1, x.skipped),
        "faults": where(watched & faulty, x.faults + 1, x.faults),
        "consecutive_skips": where(
            watched, _consecutive_skips(x, finite, faulty, trains), x.consecutive_skips
        ),
        "active": active,
        "rescaled": where((scale != 1) | shares, active, 0),
        "slow_due": where(_due(x.slow_every, update - 1), active, 0),
        "scale": scale,
        "clipped_norm": norm * clip,
        "rate": schedule(update, x.warmup, x.cosine_length),
        "gives": gives,
        "share": where(gives, _bounded_share(x, norm * clip, gives), 0),
        "share_due": shares,
        "sync": where(x.sync_ratio, where(_due(x.sync_every, update), x.sync_ratio, 0), 0),
        "out_of_step": apart,
    }


class _Inputs:
    def __init__(self) -> None:
        self.names: list[str] = []

    def __getattr__(self, name: str) -> Node:
        self.names.append(name)
        setattr(self, name, Node(name))
        return getattr(self, name)


class Policy(NamedTuple):
    inputs: list[str]
    """The operations of its leaves."""
    terms: list[Node]
    """What each `sum` leaf adds up over the models."""
    outputs: dict[str, Node]


@cache
def traced_policy() -> Policy:
    x, terms = _Inputs(), []

    @rewriter
    def lowered(node: Node) -> Node:
        if node.op == "total":
            terms.append(node.args[0])
            return Node("sum", value=len(terms) - 1)
        return node

    outputs = {name: lowered(node) for name, node in policy(x).items()}
    return Policy(x.names, terms, outputs)
