"""Every class beside the one that it replaces."""

import copy
import inspect
import math

import pytest
import torch
from helpers import (
    backends_used,
    copies,
    give_grads,
    make_params,
    params_of,
    population,
    run_beside_reference,
    shapes_for,
    through_disk,
)
from reference import assert_near, assert_same, snapshot, through, wide

import mmopt

torch_optimizer = pytest.importorskip("torch_optimizer")
pytestmark = pytest.mark.filterwarnings("ignore:This overload of add")

BETAS = {"betas": (0.8, 0.9)}
DECAY = {"weight_decay": 0.1}
USUAL = {"lr": 0.02, "eps": 1e-4, **BETAS, **DECAY}
OPTIONS = {
    "AdamW": [{**USUAL, "amsgrad": True, "maximize": True}],
    "Adam": [{**USUAL, "amsgrad": True}, {**USUAL, "decoupled_weight_decay": True}],
    "RAdam": [USUAL, {**USUAL, "decoupled_weight_decay": True, "maximize": True}],
    "SGD": [
        {"momentum": 0.9, "dampening": 0.3, **DECAY},
        {"momentum": 0.5, "nesterov": True},
        {"dampening": 0.5},
    ],
    "Adadelta": [{"lr": 0.5, "rho": 0.7, "eps": 1e-3, "maximize": True, **DECAY}],
    "Adagrad": [{"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, **DECAY}],
    "Adamax": [{**USUAL, "maximize": True}],
    "ASGD": [{"lr": 0.1, "lambd": 0.5, "alpha": 0.6, "t0": 2, "maximize": True, **DECAY}],
    "NAdam": [{**USUAL, "momentum_decay": 0.5}, {**USUAL, "decoupled_weight_decay": True}],
    "RMSprop": [{"alpha": 0.8, "eps": 1e-3, "momentum": 0.7, "centered": True, **DECAY}],
    "Rprop": [{"lr": 0.1, "etas": (0.3, 1.5), "step_sizes": (0.02, 0.2), "maximize": True}],
    "TorchAdafactor": [
        {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.8, 2.0), "d": 1.2, "maximize": True, **DECAY}
    ],
    "Lion": [{"lr": 0.02, **BETAS, **DECAY}, {"decoupled_weight_decay": True, **DECAY}],
    "A2GradExp": [{"beta": 2, "lips": 3, "rho": 0.9}],
    "A2GradInc": [{"beta": 2, "lips": 3}],
    "A2GradUni": [{"beta": 2, "lips": 3}],
    "AccSGD": [{"lr": 0.01, "kappa": 50, "xi": 4, "small_const": 0.5, **DECAY}],
    "AdaBelief": [
        {**USUAL, "amsgrad": True, "rectify": True},
        {**USUAL, "weight_decouple": True},
        {**USUAL, "weight_decouple": True, "fixed_decay": True},
    ],
    "AdaBound": [{**USUAL, "final_lr": 0.03, "gamma": 0.5, "amsbound": True}],
    "AdaMod": [{**USUAL, "beta3": 0.5}],
    "Adafactor": [
        {"lr": 0.1, "relative_step": False, "scale_parameter": False, "beta1": 0.7, **DECAY},
        {"warmup_init": True, "clip_threshold": 0.5, "decay_rate": -0.5, "eps2": (1e-3, 2.0)},
    ],
    "AdamP": [{**USUAL, "nesterov": True, "delta": 1.2, "wd_ratio": 0.3}, {"delta": 5}],
    "AggMo": [{"lr": 0.01, "betas": (0.5, 0.7), **DECAY}],
    "Apollo": [{"lr": 0.1, "beta": 0.7, "eps": 1e-2, "warmup": 4, "init_lr": 0.02, **DECAY}],
    "DiffGrad": [USUAL],
    "Lamb": [{**USUAL, "clamp_value": 2, "debias": True}, {"adam": True}],
    "NovoGrad": [{**USUAL, "grad_averaging": True, "amsgrad": True}],
    "PID": [{"momentum": 0.8, "dampening": 0.2, "integral": 2, "derivative": 3, **DECAY}],
    "QHAdam": [{**USUAL, "nus": (0.7, 0.8)}, {**USUAL, "decouple_weight_decay": True}],
    "QHM": [
        {"lr": 0.1, "momentum": 0.8, "nu": 0.4, **DECAY},
        {"lr": 0.1, "weight_decay_type": "direct", **DECAY},
    ],
    "Ranger": [{**USUAL, "alpha": 0.3, "k": 3, "N_sma_threshhold": 4}],
    "RangerQH": [{**USUAL, "nus": (0.5, 0.8), "alpha": 0.3, "k": 4, "decouple_weight_decay": True}],
    "RangerVA": [
        {**USUAL, "k": 4, "smooth": 2, "grad_transformer": "abs"},
        {**USUAL, "amsgrad": False, "transformer": "none"},
    ],
    "SGDP": [
        {"lr": 0.1, "momentum": 0.8, "dampening": 0.1, "delta": 1.2, **DECAY},
        {"lr": 0.1, "momentum": 0.8, "nesterov": True, "delta": 1.2},
    ],
    "SGDW": [{"lr": 0.1, "momentum": 0.8, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}],
    "SWATS": [{**USUAL, "amsgrad": True}],
    "Shampoo": [{"lr": 0.01, "momentum": 0.5, "epsilon": 0.5, "update_freq": 3, **DECAY}],
    "Yogi": [{**USUAL, "initial_accumulator": 0.1}],
}
ROWS = [
    pytest.param(n, o, id=f"{n}-{i}")
    for n, sets in OPTIONS.items()
    for i, o in enumerate([{}, *sets])
]
SHAPES = [(4, 5), (7,)]


def original(name):
    if name == "Lion":
        return pytest.importorskip("lion_pytorch").Lion
    from_torch = name != "Adafactor" and getattr(torch.optim, name.removeprefix("Torch"), None)
    return from_torch or getattr(torch_optimizer, name)


def dtype_for(name):
    """Shampoo inverts matrices whose condition is 1e5, which float32 cannot do to 1e-5."""
    return torch.float64 if name == "Shampoo" else torch.float32


def assert_same_state(ours, theirs):
    ours = {key: value for key, value in ours.items() if "momentum_buffer_" not in str(key)}
    assert theirs.keys() <= ours.keys() <= {*theirs, "step"}
    for key, expected in theirs.items():
        if isinstance(expected, dict):
            assert_same_state(ours[key], expected)
        else:
            assert_near(
                torch.as_tensor(ours[key]).float(),
                wide(torch.as_tensor(expected, dtype=torch.float64)),
                key,
            )


def test_the_table_is_complete():
    tested_apart = {"adamw8bit", "fusedlamb", "lookahead", "ademamix", "adamwschedulefree", "muon"}
    tested_apart |= {"prodigy"}
    assert {name.lower() for name in OPTIONS} | tested_apart == set(mmopt.available())


@pytest.mark.parametrize("name", OPTIONS)
def test_signature_and_defaults(name):
    ours, theirs = (
        list(inspect.signature(c).parameters.values()) for c in (mmopt.get(name), original(name))
    )
    by_name = {p.name: p for p in ours}
    for position, parameter in enumerate(theirs):
        assert (by_name[parameter.name].default, by_name[parameter.name].kind) == (
            parameter.default,
            parameter.kind,
        )
        assert parameter.kind == parameter.KEYWORD_ONLY or ours[position].name == parameter.name
    groups = [c(make_params([(2,)])).param_groups[0] for c in (mmopt.get(name), original(name))]
    assert all(groups[0][key] == value for key, value in groups[1].items() if key != "params")


@pytest.mark.parametrize(("name", "options"), ROWS)
def test_agrees_with_the_original_and_resumes_to_the_same_bits(target, name, options):
    ours = make_params(SHAPES, target.device, dtype_for(name))
    theirs = copies(ours, torch.float64, "cpu")
    optimizer = mmopt.create(name, ours, **options, backend=target.backend)
    oracle = original(name)(theirs, **options)
    for _ in range(7):  # past RAdam's rectification and the Rangers' first slow step
        give_grads(ours, theirs)
        optimizer.step()
        oracle.step()
    resumed = mmopt.create(name, copies(ours), **options, backend=target.backend)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    give_grads(ours, theirs, params_of(resumed))
    for each in (optimizer, oracle, resumed):
        each.step()

    assert backends_used(optimizer) == {"torch" if optimizer.rule.whole else target.backend}
    assert_same(snapshot(resumed), snapshot(optimizer))
    for param, expected in zip(ours, theirs, strict=True):
        assert_near(param, wide(expected))
        assert_same_state(optimizer.state.get(param, {}), oracle.state[expected])


@pytest.mark.parametrize("name", OPTIONS)
def test_a_run_moves_to_the_original_and_back(name):
    options = OPTIONS[name][0]
    moving = make_params(SHAPES, dtype=dtype_for(name))
    staying = copies(moving, torch.float64)
    oracle, saved = original(name)(staying, **options), None
    for kind in (original(name), mmopt.get(name), original(name), mmopt.get(name)):
        optimizer = kind(moving, **options)
        if saved:
            optimizer.load_state_dict(saved)
        for _ in range(3):
            give_grads(moving, staying)
            optimizer.step()
            oracle.step()
        saved = through_disk(optimizer.state_dict())
    for param, expected in zip(moving, staying, strict=True):
        assert_near(param, wide(expected))


@pytest.mark.parametrize("name", OPTIONS)
def test_as_the_rule_of_a_population(target, name):
    options = OPTIONS[name][0]
    _, optimizer = population(
        target,
        [(4, 5)],
        2,
        dtype_for(name),
        rule=name,
        **options,
        clip_grad_norm=3.0,
        sync_frequency=2,
    )
    run_beside_reference(optimizer, steps=2, rule=through(original(name), **options))


@pytest.mark.parametrize(
    "name", [n for n in mmopt.available() if not n.startswith(("a2", "rprop"))]
)
def test_nothing_moves_at_a_rate_of_zero(name):
    params = make_params(shapes_for(name, SHAPES))
    optimizer = mmopt.create(name, params)
    for _ in range(3):
        give_grads(params)
        optimizer.step()
    optimizer.param_groups[0]["lr"], before = 0.0, copies(params)
    for _ in range(6):
        optimizer.step()
    assert_same(params, before)


@pytest.mark.parametrize("name", mmopt.available())
def test_closure_clipping_and_16_bits_everywhere(name):
    """Clipping in the step equals clipping before it, and masters follow the float32 run."""
    narrow = make_params(shapes_for(name, SHAPES), dtype=torch.bfloat16)
    full = copies(narrow, torch.float32)
    extra = {"master_weights": True, "state_dtype": torch.float32, "clip_grad_norm": 2.0}
    optimizers = mmopt.create(name, narrow, **extra), mmopt.create(name, full, clip_grad_norm=2.0)
    for _ in range(7):
        give_grads(narrow, full)
        grads = [param.grad.clone() for param in full]
        assert [optimizer.step(torch.is_grad_enabled) for optimizer in optimizers] == [True, True]
        assert_same([param.grad for param in full], grads)
    assert float(optimizers[0].grad_norm) == pytest.approx(
        torch.nn.utils.get_total_norm(grads).item()
    )
    assert_same([param.detach() for param in narrow], [param.detach().bfloat16() for param in full])


def apex_lamb(params, grads, state, t, options):
    o = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "weight_decay": 0.01,
        "max_grad_norm": 1.0,
    } | options
    (beta1, beta2), decay = o["betas"], o["weight_decay"]
    shrink = max(1, math.sqrt(sum(g.square().sum() for g in grads)) / o["max_grad_norm"])
    decoupled = o.get("adam_w_mode", True)
    for index, (p, g) in enumerate(zip(params, grads, strict=True)):
        g = g / shrink + (0 if decoupled else decay * p)
        m, v = state.get(index, (0, 0))
        m = beta1 * m + (1 - beta1 if o.get("grad_averaging", True) else 1) * g
        v = beta2 * v + (1 - beta2) * g * g
        state[index] = m, v
        if o.get("bias_correction", True):
            m, v = m / (1 - beta1**t), v / (1 - beta2**t)
        update = m / (v.sqrt() + o["eps"]) + (decay * p if decoupled else 0)
        p -= o["lr"] * (p.norm() / update.norm() if decay or o.get("use_nvlamb") else 1) * update


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0, "max_grad_norm": 100.0},
        {"weight_decay": 0, "use_nvlamb": True, "bias_correction": False},
        {**USUAL, "adam_w_mode": False, "grad_averaging": False},
    ],
)
def test_fused_lamb(target, options):
    params = make_params(SHAPES, target.device)
    expected, state = [wide(param) for param in params], {}
    optimizer = mmopt.FusedLAMB(params, **options, backend=target.backend)
    for t in range(1, 4):
        give_grads(params)
        apex_lamb(expected, [wide(param.grad) for param in params], state, t, options)
        optimizer.step()
    for index, param in enumerate(params):
        assert_near(param, expected[index])
        assert_near(optimizer.state[param]["exp_avg"], state[index][0])


def test_fused_lamb_clips_by_a_factor_that_float32_cannot_hold(target):
    params = make_params([(64,)], target.device)
    params[0].grad, expected = torch.full_like(params[0], 2.0**125), [wide(params[0])]
    apex_lamb(expected, [wide(params[0].grad)], {}, 1, USUAL)
    mmopt.FusedLAMB(params, **USUAL, backend=target.backend).step()
    assert_near(params[0], expected[0])


def test_fused_lamb_clips_each_models_shared_gradients(target):
    models, optimizer = population(target, SHAPES, 2, rule="fusedlamb", **USUAL, clip_grad_norm=4.0)
    expected = [[wide(param) for param in model] for model in models]
    give_grads(params_of(optimizer))
    grads = [[wide(param.grad) for param in model] for model in models]
    grads = [
        [g * min(1, 4 / (torch.nn.utils.get_total_norm(own) + 1e-6)) for g in own] for own in grads
    ]
    optimizer.step()
    for model, weights, own, other in zip(models, expected, grads, grads[::-1], strict=True):
        apex_lamb(
            weights,
            [0.9 * a + 0.1 * b for a, b in zip(own, other, strict=True)],
            state := {},
            1,
            USUAL,
        )
        assert_near(model[0], weights[0])
        assert_near(optimizer.state[model[0]]["exp_avg"], state[0][0])


def test_fused_lamb_exchanges_its_count_with_apex():
    give_grads(params := make_params(SHAPES))
    (optimizer := mmopt.FusedLAMB(params)).step()
    saved = copy.deepcopy(optimizer.state_dict())
    assert saved["param_groups"][0]["step"] == 1
    saved["param_groups"][0]["step"] = 5  # four more steps in apex
    del saved["state"][0]["step"]  # a tensor that apex started
    optimizer.load_state_dict(saved)
    assert [float(optimizer.state[param]["step"]) for param in params] == [5, 5]


def test_sgdw_decays_the_weight(target):
    param = torch.tensor([2.0, -4.0], device=target.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    mmopt.SGDW([param], lr=0.5, weight_decay=0.5, backend=target.backend).step()
    assert param.tolist() == [1.0, -3.5]


def test_adafactor_takes_more_axes_as_a_batch():
    ours = make_params([(2, 3, 4, 5)])
    theirs = copies(ours[0].flatten(0, 1), torch.float64)
    options = {"scale_parameter": False, "clip_threshold": 1e9}
    optimizers = mmopt.Adafactor(ours, **options), torch_optimizer.Adafactor(theirs, **options)
    for _ in range(3):
        give_grads(ours)
        for matrix, grad in zip(theirs, ours[0].grad.flatten(0, 1), strict=True):
            matrix.grad = grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(ours[0].flatten(0, 1), wide(torch.stack(theirs)))


def test_shampoo_on_more_axes():
    ours = make_params([(2, 3, 4, 2), ()], dtype=torch.float64)
    theirs = copies(ours)
    optimizers = mmopt.Shampoo(ours), torch_optimizer.Shampoo(theirs)
    for _ in range(3):
        give_grads(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("nesterov", [False, True])
def test_swats_switches_to_sgd(nesterov):
    options = {"eps": 1e-12, "nesterov": nesterov}
    ours = make_params(SHAPES, dtype=torch.float64)
    theirs = copies(ours)
    optimizers = mmopt.SWATS(ours, **options), torch_optimizer.SWATS(theirs, **options)
    for step in range(6):
        torch.manual_seed(max(1, step))  # a repeated gradient makes the rate settle
        give_grads(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    assert optimizers[0].param_groups[0]["phase"] == optimizers[1].param_groups[0]["phase"] == "SGD"
    torch.testing.assert_close(ours, theirs)


def test_aggmo_with_more_betas_than_the_kernel_holds():
    ours = make_params(SHAPES)
    theirs = copies(ours, torch.float64)
    optimizers = (
        mmopt.AggMo.from_exp_form(ours, k=6),
        torch_optimizer.AggMo.from_exp_form(theirs, k=6),
    )
    for _ in range(3):
        give_grads(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(ours[0], wide(theirs[0]))


@pytest.mark.parametrize("inner", [mmopt.AdamW, torch.optim.AdamW])
def test_lookahead(target, inner):
    def wrap(params):
        optimizer = mmopt.Lookahead(inner(params, lr=0.1), k=3, alpha=0.3, backend=target.backend)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    ours = make_params(SHAPES, target.device)
    theirs = copies(ours, torch.float64)
    oracle = torch_optimizer.Lookahead(torch.optim.AdamW(theirs, lr=0.1), k=3, alpha=0.3)
    optimizer, scheduler = wrap(ours)
    for step in range(8):
        if step == 2:
            saved = through_disk([optimizer.state_dict(), scheduler.state_dict()])
            optimizer, scheduler = wrap(ours)
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
        give_grads(ours, theirs)
        oracle.param_groups[0]["lr"] = 0.1 * 0.5 ** (step // 2)
        for each in (optimizer, scheduler, oracle):
            each.step()
    assert_near(ours[0], wide(theirs[0]))


def test_lookahead_as_the_rule_of_a_population(target):
    options = {"lr": 0.1, "momentum": 0.5}
    _, optimizer = population(
        target, [(9,)], 2, rule="lookahead", base="sgd", k=2, **options, sync_frequency=1
    )
    oracle = through(lambda p: torch_optimizer.Lookahead(torch.optim.SGD(p, **options), k=2))
    run_beside_reference(optimizer, steps=4, rule=oracle)
    resumed = copy.deepcopy(optimizer)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("name", ["Ranger", "RangerQH", "RangerVA", "A2GradUni"])
def test_counts_go_on_where_float32_would_stop(target, name):
    params = make_params(SHAPES, target.device)
    twins = copies(params, torch.float32, "cpu")
    ours, theirs = getattr(mmopt, name)(params, backend=target.backend), original(name)(twins)
    for step in range(14):
        give_grads(params, twins)
        ours.step()
        theirs.step()
        if step == 0:
            for entries in (*ours.state.values(), *theirs.state.values()):
                entries["step"] = 2**24 + 1
    assert [entries["step"] for entries in ours.state_dict()["state"].values()] == [2**24 + 14] * 2
    for param, twin in zip(params, twins, strict=True):
        assert_near(param, wide(twin), name)
