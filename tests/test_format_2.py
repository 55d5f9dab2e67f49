"""Checkpoints that mmopt 0.2.0 wrote open whole, and train on as they did there."""

import tarfile
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from data.write_format_2 import RUNS, STEPS, outcome, train
from helpers import ROOT, through_disk
from reference import assert_same, wide
from torch.distributed.checkpoint import state_dict as dcp_tools
from torch.nn.utils import parameters_to_vector

from mmopt.plan import codes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# The share of the distance travelled by which a run may differ. Random rounding need not draw the
# same bits, and a CPU may or may not multiply Muon's matrices in bfloat16. The last run was mostly
# rounding noise, which the masters that it now gets do not repeat.
ROUGH = {"8-bit": 0.1, "muon": 0.1, "schedule-free bfloat16": 0.2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(ROOT / "tests/data/format_2.tar.xz") as archive:
        archive.extractall(path := tmp_path_factory.mktemp("runs"))
    return path


def before_resuming(name, folder):
    run, (model, optimizer) = torch.load(folder / name / "run.pt"), RUNS[name]()
    model.load_state_dict(run["model"])
    if name == "muon 8-bit":
        run |= muon_from_decoded_momentum(run)
    return run, model, optimizer


def muon_from_decoded_momentum(run):
    """8-bit momentum is widened as it loads, so the run goes on as a float32 one does."""
    model, optimizer = RUNS["muon"](width=run["model"]["weight"].shape[1])
    model.load_state_dict(run["model"])
    matrix, bias = deepcopy(run["optimizer"]["state"]).values()
    momentum = codes.decoded(**matrix["momentum_buffer"], positive=False)
    optimizer.state.update({model.weight: {"momentum_buffer": momentum}, model.bias: bias})
    train(model, optimizer, STEPS)
    return outcome(model, optimizer)


def assert_holds(new, old):
    def values(key, entry):
        is_coded = isinstance(entry, dict)
        entry = codes.decoded(**entry, positive=key == "exp_avg_sq") if is_coded else entry
        return torch.as_tensor(entry).double()

    for number, entries in old.items():
        # Muon counted its steps only to draw the noise of 8-bit state, which it no longer has.
        for key in entries.keys() - ({"step"} if "momentum_buffer" in entries else set()):
            assert_same(values(key, new[number][key]), values(key, entries[key]), key)


def assert_trains_on(name, run, model, optimizer):
    distance = (wide(run["weights"]) - wide(parameters_to_vector(model.parameters()))).norm()
    train(model, optimizer, STEPS)
    for key, found in outcome(model, optimizer).items():
        assert (wide(found) - wide(run[key])).norm() < distance * ROUGH.get(name, 1e-4), key


@pytest.mark.parametrize("name", RUNS)
def test_what_torch_saved_opens_whole_and_trains_on(folder, name):
    run, model, optimizer = before_resuming(name, folder)
    optimizer.load_state_dict(run["optimizer"])
    assert_holds(through_disk(optimizer.state_dict())["state"], run["optimizer"]["state"])
    assert_trains_on(name, run, model, optimizer)


@pytest.mark.parametrize("name", RUNS)
def test_what_distributed_checkpoint_saved_trains_on(folder, name):
    run, model, optimizer = before_resuming(name, folder)
    saved = dcp_tools.get_optimizer_state_dict(model, optimizer)
    gains_masters = name == "schedule-free bfloat16"  # They are its default now.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=gains_masters)
    dcp.load(saved, checkpoint_id=folder / name, planner=planner)
    dcp_tools.set_optimizer_state_dict(model, optimizer, saved)
    assert_holds(through_disk(optimizer.state_dict())["state"], run["optimizer"]["state"])
    assert_trains_on(name, run, model, optimizer)
