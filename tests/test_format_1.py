"""Checkpoints that mmopt 0.1.0 wrote open whole, and train on as they did there."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from data.write_format_1 import RUNS, STEPS, flat_weights, params_of, train
from helpers import ROOT, through_disk
from reference import assert_same
from torch.nn.utils import vector_to_parameters

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def runs():
    return torch.load(ROOT / "tests/data/format_1_runs.pt", weights_only=True)


def before_resuming(name, run):
    optimizer = RUNS[name]()
    vector_to_parameters(run["before"].clone(), params_of(optimizer))
    return optimizer


def assert_holds(new, old, where=""):
    """Every value of `old` is in `new`, which may have more keys and wider dtypes."""
    if isinstance(old, dict):
        for key in old.keys() - {"mmopt_format"}:
            renamed = "lr_factor" if key == "lr_scale" and key not in new else key
            assert_holds(new[renamed], old[key], f"{where}/{key}")
    elif isinstance(old, list | tuple):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{where}/{index}")
    elif isinstance(old, torch.Tensor):
        assert torch.equal(new.double(), old.double()), where
    else:
        assert new == old or f"torch.{new}" == str(old), where  # A dtype is now saved by name.


def assert_trains_on(optimizer, run, rounds_at_random=False):
    train(optimizer, STEPS)
    expected, found = run["after"].double(), flat_weights(optimizer).double()
    distance = (expected - run["before"]).norm()
    # Other rounding noise moves a bfloat16 weight by up to 2^-7 a step, beside a rate of 0.05.
    assert (found - expected).norm() < distance * (0.1 if rounds_at_random else 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_it_opens_whole_and_trains_on(runs, name):
    optimizer, saved = before_resuming(name, runs[name]), runs[name]["checkpoint"]
    untouched = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    assert_same(saved, untouched)
    assert_holds(again := through_disk(optimizer.state_dict()), saved)
    assert all(group.get("mmopt_format", 3) == 3 for group in again["param_groups"])
    optimizer.load_state_dict(again)
    assert_trains_on(optimizer, runs[name], rounds_at_random=name == "bfloat16")


def test_distributed_checkpoint_opens_it_when_told_that_keys_are_missing(runs, tmp_path):
    run = runs["clipped amsgrad"]
    dcp.save(run["checkpoint"], checkpoint_id=tmp_path)
    train(template := RUNS["clipped amsgrad"](), 3)
    saved = template.state_dict()
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    optimizer = before_resuming("clipped amsgrad", run)
    optimizer.load_state_dict(saved)
    assert_trains_on(optimizer, run)
