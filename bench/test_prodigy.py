"""Prodigy against prodigyopt's."""

import pytest
from tensors import Field
from timing import Entrant
from workloads import SINGLE, mlp, numbered

import mmopt

prodigyopt = pytest.importorskip("prodigyopt")
WORKLOADS = {
    "lora_8b": (SINGLE["lora_8b"], 8),
    "lora_width_768": (numbered([(8, 768), (768, 8)] * 224), 8),
    "large": (mlp(*[4096] * 5), 3),
    "300_small": (SINGLE["300_small"], 8),
}
BYTES = 52
"""The sums read four arrays. The update reads five, and writes four of them."""


@pytest.mark.parametrize("workload", WORKLOADS)
def test_prodigy(race, workload):
    shapes, target = WORKLOADS[workload]
    field = Field(list(shapes.values()))
    ours, theirs = (kind(field.params, d0=1e-4) for kind in (mmopt.Prodigy, prodigyopt.Prodigy))
    entrants = {"mmopt": Entrant(ours.step, field), "prodigyopt": Entrant(theirs.step, field)}
    race(entrants, BYTES, targets=(target, target))
