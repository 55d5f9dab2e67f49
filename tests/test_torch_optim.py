"""`mmopt.optim` in the place of `torch.optim`: its names, its options and its types."""

import collections
import copy
import importlib
import re

import numpy as np
import pytest
import torch
from helpers import ROOT, copies, give_grads, make_params, run_python, through_disk
from programs import write_stub
from reference import assert_near, assert_same, wide
from torch import nn

import mmopt
from mmopt import optim


@pytest.mark.parametrize("name", torch.optim.__all__)
def test_every_name_of_torch_is_there(name):
    ours = getattr(optim, name)
    assert name in optim.__all__
    assert ours is getattr(torch.optim, name) or issubclass(ours, mmopt.RuleOptimizer)
    assert (getattr(mmopt, name) is ours) == (name != "Adafactor")


def test_torchs_modules_can_be_imported_from():
    assert importlib.import_module("mmopt.optim.lr_scheduler") is torch.optim.lr_scheduler
    assert importlib.import_module("mmopt.optim.swa_utils") is torch.optim.swa_utils


@pytest.mark.parametrize(
    "form", [np.array, collections.UserList, torch.tensor, lambda pair: [*np.float32(pair)]]
)
@pytest.mark.parametrize("place", ["constructor", "group", "overrides"])
def test_options_in_other_forms(form, place):
    usual = {"lr": 0.125, "betas": (0.5, 0.75), "eps": 0.25, "amsgrad": True}
    odd = {"lr": np.array(0.125), "betas": form([0.5, 0.75]), "eps": np.float32(0.25)}
    odd["amsgrad"] = np.True_
    ours = make_params([(5,)])
    theirs = copies(ours, torch.float64)
    if place == "overrides":
        optimizer = mmopt.MultiModelOptimizer({"a": [("w", ours[0])]}, overrides={"*": odd})
    else:
        optimizer = optim.Adam([{"params": ours, **odd}]) if place == "group" else None
        optimizer = optimizer or optim.Adam(ours, **odd)
    oracle = torch.optim.Adam(theirs, **usual)
    for _ in range(2):
        give_grads(ours, theirs)
        optimizer.step()
        oracle.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert_near(ours[0], wide(theirs[0]))


def test_options_given_other_forms_between_steps(target):
    ours = make_params([(5,)], target.device)
    theirs = copies(ours, torch.float64)
    optimizers = optim.Adam(ours, backend=target.backend), torch.optim.Adam(theirs)
    for form in (np.array, collections.UserList):
        give_grads(ours, theirs)
        for optimizer in optimizers:
            optimizer.param_groups[0] |= {"lr": np.array(0.5), "betas": form([0.5, 0.75])}
            optimizer.step()
    assert_near(ours[0], wide(theirs[0]))


@pytest.mark.parametrize("setting", [{"clip_grad_norm": 1.0}, {"backend": "torch"}])
def test_a_group_cannot_set_what_holds_for_the_optimizer(setting):
    with pytest.raises(ValueError, match="a parameter group cannot set it"):
        mmopt.SGD([{"params": make_params([(1,)]), **setting}])
    population = mmopt.MultiModelOptimizer({"a": nn.Linear(1, 1)})
    with pytest.raises(ValueError, match="a parameter group cannot set it"):
        population.add_param_group({"params": make_params([(1,)]), **setting})
    with pytest.raises(ValueError, match="warmup_steps holds for a whole optimizer"):
        population.add_param_group({"params": make_params([(1,)]), "warmup_steps": 9})
    assert len(population.param_groups) == 1
    mmopt.SGD([{"params": make_params([(1,)]), **setting}], **setting)


def test_adamw_with_a_group_whose_decay_is_coupled():
    ours = make_params([(3,), (3,)])
    theirs = copies(ours, torch.float64)
    give_grads(ours, theirs)
    for module, (first, second) in ((optim, ours), (torch.optim, theirs)):
        groups = [{"params": [first], "decoupled_weight_decay": False}, {"params": [second]}]
        module.AdamW(groups, lr=0.1, weight_decay=0.5).step()
    for param, expected in zip(ours, theirs, strict=True):
        assert_near(param, wide(expected))


def test_adafactor_refuses_a_rate_that_it_would_ignore_but_loads_one():
    give_grads(params := make_params([(2, 2)]))
    with pytest.raises(ValueError, match=r"relative_step=False.*mmopt\.optim\.Adafactor"):
        mmopt.Adafactor(params, lr=0.1)
    (optimizer := mmopt.Adafactor(params)).step()
    for relative in (True, False):
        saved = copy.deepcopy(optimizer.state_dict())
        saved["param_groups"][0] |= {"lr": 0.1, "relative_step": relative}
        (resumed := mmopt.Adafactor(params)).load_state_dict(saved)
        assert resumed.param_groups[0]["lr"] == 0.1


def test_torchs_adafactor_on_more_axes_and_dead_rows():
    ours = make_params([(2, 3, 4), (3, 3), ()])
    theirs = copies(ours)
    optimizers = optim.Adafactor(ours), torch.optim.Adafactor(theirs)
    for _ in range(3):
        give_grads(ours, theirs)
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            params[0].grad[0] = params[1].grad[1] = params[1].grad[:, 0] = 0
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(TypeError, match="complex"):
        optim.Adafactor(make_params([(2, 2)], dtype=torch.complex64))


@pytest.mark.parametrize(
    ("name", "options"), [("Rprop", {}), ("Adagrad", {"initial_accumulator_value": 0.5})]
)
def test_both_halves_of_a_complex_slot_get_its_start(name, options):
    ours = make_params([(3,)], dtype=torch.complex64)
    theirs = copies(ours)
    give_grads(ours, theirs)
    getattr(optim, name)(ours, **options).step()
    getattr(torch.optim, name)(theirs, **options).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_adagrad_touches_only_the_rows_of_a_sparse_gradient(target):
    ours = make_params([(9, 4)], target.device)
    theirs = copies(ours, torch.float64)
    options = {"lr": 0.1, "eps": 0, "lr_decay": 0.1}  # a dense step would give the others 0 / 0
    optimizers = (
        optim.Adagrad(ours, **options, backend=target.backend),
        torch.optim.Adagrad(theirs, **options),
    )
    for rows in ([1, 4, 1], [4, 7], [0]):
        for (table,), optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            picked = nn.functional.embedding(
                torch.tensor(rows).to(table.device), table, sparse=True
            )
            picked.square().sum().backward()
            optimizer.step()
    assert_near(ours[0], wide(theirs[0]))
    assert_near(optimizers[0].state[ours[0]]["sum"], wide(optimizers[1].state[theirs[0]]["sum"]))


def test_adagrad_can_share_its_state_before_the_first_step():
    give_grads(params := make_params([(3,)]))
    optimizer = optim.Adagrad(params)
    optimizer.share_memory()
    shared = optimizer.state[params[0]]["sum"]
    optimizer.step()
    assert shared.is_shared()
    assert_same(shared, params[0].grad.square())


def test_the_stub_is_current():
    assert write_stub.PATH.read_text() == write_stub.stub(), "run tests/programs/write_stub.py"


@pytest.mark.slow
def test_mypy_sees_the_arguments(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "user.py").write_text(
        "import mmopt, torch\n"
        "params = torch.nn.Linear(1, 1).parameters()\n"
        "mmopt.AdamW(params, 1e-3, betas=(0.9, 0.95), clip_grad_norm=1.0).step()\n"
        "mmopt.AdamW(params, weight_decy=0.1)\n"
        "mmopt.optim.RMSprop(params, centered='yes')\n"
        "mmopt.AdamWScheduleFree(params).eval()\n"
        "mmopt.optim.Adafactor(params, beta2_decay=-0.5), mmopt.Adafactor(params, beta1=0.5)\n"
    )
    report = run_python("-m", "mypy", script, check=False, cwd=ROOT).stdout
    assert re.findall(r"user\.py:(\d+): error", report) == ["4", "5"], report


def test_torchs_adafactor_keeps_tensors_of_one_shape_apart():
    """They are stepped as one batch, though their sizes and counts differ."""
    ours = make_params([(4, 5), (3,), (2, 4, 5), (), (130, 130)] * 3)
    theirs = copies(ours, torch.float64)
    options = {"lr": 0.6, "weight_decay": 0.1, "eps": (1e-7, 1e-3)}
    pair = (
        optim.Adafactor(ours, **options, clip_grad_norm=1),
        torch.optim.Adafactor(theirs, **options),
    )
    for step in range(4):
        for scale, (param, twin) in enumerate(zip(ours, theirs, strict=True), 1):
            give_grads([param], [twin], scale=scale**step)
        ours[step].grad = theirs[step].grad = None
        torch.nn.utils.clip_grad_norm_(theirs, 1)
        for optimizer in pair:
            optimizer.step()
    for param, twin in zip(ours, theirs, strict=True):
        assert_near(param, wide(twin))
        assert pair[0].state[param]["step"] == pair[1].state[twin]["step"]
