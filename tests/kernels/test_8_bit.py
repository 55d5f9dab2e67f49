"""8-bit state: the formats, their error, their memory, and checkpoints."""

import copy
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    backends_used,
    copies,
    give_grads,
    make_params,
    multi,
    params_of,
    shapes_for,
    through_disk,
)
from reference import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmopt
from mmopt.fallback.bundle import PIECE_SIZES
from mmopt.plan import codes
from mmopt.plan.layout import BLOCK, LEAST_CODED
from mmopt.rules import Slot, exp, log, maximum, mix, rule, sqrt, where

SIZE = LEAST_CODED
SHAPES = [(65, 67), (5,)]
CLASSES = {name: mmopt.get(name) for name in mmopt.available() if name != "lookahead"}
FUSED = [name for name, kind in CLASSES.items() if not kind.rule.whole and name != "adamw8bit"]


def values_of(optimizer, param, key):
    entries = optimizer.state[param]
    if f"{key}_ranges" not in entries:
        return entries[key].float()
    return codes.decoded(entries[key], entries[f"{key}_ranges"], key.endswith("sq")).float()


def moments(optimizer):
    keys = ("exp_avg", "exp_avg_sq")
    return [values_of(optimizer, param, key) for param in params_of(optimizer) for key in keys]


def train(optimizer, steps=2, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        give_grads(params_of(optimizer))
        optimizer.step()
    return optimizer


def assert_go_on_alike(a, b):
    assert_same(params_of(train(a, seed=1)), params_of(train(b, seed=1)))
    assert_same(a.state_dict()["state"], b.state_dict()["state"])


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def varied_blocks():
    """Blocks of every scale and spread, with zeros, outliers, NaN or inf. The last is short."""
    scales = torch.tensor([-140, -70, -60, -20, 0, 50])
    spreads = torch.tensor([0, 0.2, 1, 3, 12])
    scale, spread = torch.cartesian_prod(scales.float(), spreads).T.unsqueeze(2)
    x = torch.randn(len(scale), BLOCK).sign() * 2 ** (
        scale + spread * torch.randn(len(scale), BLOCK)
    )
    x[::2, ::7], x[3] = 0, 0
    x[10:20, 9] *= torch.tensor([2.0**20, 2.0**40, 2.0**70]).repeat(4)[:10]
    x[-4:-1, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return x.flatten()[:-101]


def stepped(values, positive, noise):
    """The codes and ranges of a slot in its first step, if every element had a gradient."""
    ranges = codes.encode(torch.zeros_like(values), positive, None)[1]
    slot = codes.Stepped(values, positive, noise, ranges)
    return codes.encode_step([slot], torch.ones_like(values))[0]


def bits_traded(ranges, positive):
    return (ranges % 32 - 20 * positive).clamp(min=0)


@pytest.mark.parametrize("positive", [False, True])
def test_codes_are_bfloat16_values_that_encode_to_themselves(positive):
    x = varied_blocks().abs() if positive else varied_blocks()
    for noise in (None, *(torch.full(x.shape, n, dtype=torch.int32) for n in (0, 0xFFFF))):
        encoded = codes.encode(x, positive, None) if noise is None else stepped(x, positive, noise)
        stored = codes.decode(*encoded, positive)
        assert_same(stored.bfloat16().float(), stored)
        assert_same(codes.decode(*codes.encode(stored, positive, None), positive), stored)
        assert torch.equal(stored.isfinite(), x.isfinite())
        assert not stored[x == 0].any()
        assert not positive or (stored[x > 0] > 0).all()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("traded", [0, 1, 2])
def test_rounding_has_no_bias(positive, traded):
    x = 2 ** torch.linspace(-20, 0, BLOCK)
    if traded:
        x = 2 ** torch.linspace(-8, 0, BLOCK) * 2.0 ** (-20 * traded * (1 + positive))
        x[0] = 1
    noise = torch.arange(32, 1 << 16, 64, dtype=torch.int32).repeat_interleave(BLOCK)
    stored, ranges = stepped(x.repeat(1024), positive, noise)
    assert bits_traded(ranges, positive).unique().tolist() == [traded]
    mean = codes.decode(stored, ranges, positive).view(-1, BLOCK).double().mean(0).float()
    torch.testing.assert_close(mean, x, rtol=2e-4 * 2**traded, atol=0 if traded else 2**-27)


@pytest.mark.parametrize(
    ("dtype", "amsgrad"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_every_backend_stores_the_same_bits(target, dtype, amsgrad):
    """With betas of a half and no movement, all of them round the same float32 values."""
    grad, states = varied_blocks().to(dtype), []
    # Backends differ on squares that are subnormal, or only just overflow.
    grad[grad.isfinite() & ((grad.abs() < 2.0**-61) | (grad.abs() > 2.0**63))] = 0
    for backend, device in [(target.backend, target.device), ("torch", "cpu")]:
        param = nn.Parameter(torch.ones_like(grad, device=device))
        optimizer = mmopt.AdamW8bit([param], 0, (0.5, 0.5), amsgrad=amsgrad, backend=backend)
        for given in (grad, torch.zeros_like(grad)):
            param.grad = given.to(device)
            optimizer.step()
        assert backends_used(optimizer) == {backend}
        states.append({key: value.cpu() for key, value in optimizer.state[param].items()})
    assert states[0]["exp_avg"].dtype == states[0]["exp_avg_sq"].dtype == torch.uint8
    assert_same(*states)


def gradients(progress):
    """The kinds of gradient that 8-bit formats get wrong."""
    noise, index = torch.randn(SIZE), torch.arange(SIZE)
    return {
        "steady": noise,
        "half fall tenfold": noise * torch.where((index % 2 == 0) & (progress > 0.3), 0.1, 1),
        "1 in 32 is 1000x": noise * torch.where(index % 32 == 0, 1e3, 1),
        "rare rows": noise * (torch.rand(SIZE // 32) < 0.02).repeat_interleave(32),
        "near 1e-8": noise * 1e-8,
        "columns go dead": noise * ((index % 4 > 0) | (progress < 0.1)),
    }


def harsh_gradients(progress):
    """Beyond what a block can resolve."""
    noise, index = torch.randn(SIZE), torch.arange(SIZE)
    return gradients(progress) | {
        "twelve decades": noise * 10.0 ** (index % 13 - 6),
        "a constant giant": torch.where(index % 64 == 0, 1e4, noise * 10.0 ** -(index % 5)),
        "a spike": noise * torch.where((index % 64 == 0) & (progress == 0.5), 1e8, 1),
    }


def updates(name, kinds, steps, target=None, **options):
    """For each step, the updates under float32 and 8-bit state: (2, kinds, SIZE)."""
    options |= {"backend": target.backend} if target else {}
    shape, device = (len(kinds(0)), SIZE), target.device if target else "cpu"
    weights, grads = torch.zeros(2, *shape, device=device), torch.zeros(shape, device=device)
    optimizers = []
    for rows, state_dtype in zip(weights, (None, "int8"), strict=True):
        params = [nn.Parameter(row.view(64, -1)) for row in rows]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.view_as(param)
        optimizers.append(mmopt.create(name, params, state_dtype=state_dtype, **options))
    for step in range(steps):
        grads.copy_(torch.stack(list(kinds(step / steps).values())))
        for optimizer in optimizers:
            optimizer.step()
        yield weights.clone()
        weights.zero_()


def test_adams_update_is_within_15_percent(target):
    steps = 3 if target.emulated else 200 if target.backend == "torch" else 1500
    errors = sizes = 0
    for step, (exact, coded) in enumerate(updates("adamw", gradients, steps, target)):
        assert coded.abs().max() < 1.5 * exact.abs().max()
        if step >= steps * 0.6:
            errors, sizes = errors + (coded - exact).square().sum(1), sizes + exact.square().sum(1)
    found = dict(zip(gradients(0), (errors / sizes).sqrt().tolist(), strict=True))
    assert 0 < max(found.values()) < 0.15, found


def with_outliers(progress):
    """Of each block only the second half is judged."""
    steady, index = 0.3 + torch.randn(SIZE), torch.arange(SIZE) % BLOCK
    once, asleep = progress == 0.05, (progress == 0.05) & (index >= 32)
    return {
        "1e5, always": steady * torch.where(index == 0, 1e5, 1),
        "1e6 in 40 places": steady * torch.where(index < 40, 1e6, 1),
        "1e8, once": steady * torch.where((index == 0) & once, 1e8, 1),
        "1e14, once": steady * torch.where((index == 0) & once, 1e14, 1),
        "a slow rise to 1e8": steady * torch.where(index == 0, 1e8 ** min(1, 2 * progress), 1),
        "a spike in the only row": steady * torch.where((index < 32) & once, 1e8, 1) * ~asleep,
        "1e6, and pauses": steady * torch.where(index == 0, 1e6, 1) * (progress * 400 % 4 < 2),
    }


@pytest.mark.parametrize(
    ("name", "options"), [("adamw", {}), ("adamw", {"amsgrad": True}), ("lion", {})]
)
def test_an_outlier_does_not_stall_its_block(name, options):
    moves = torch.stack(list(updates(name, with_outliers, 400, **options)))
    moves = moves.unflatten(3, (-1, BLOCK))[..., BLOCK // 2 :].flatten(3)
    exact, coded = moves.sum(0).mean(2)
    assert (coded / exact).tolist() == pytest.approx([1] * len(exact), abs=0.15)
    exact, coded = moves.abs().amax((0, 3))
    assert (coded <= 2.5 * exact).all()


def test_a_block_trades_bits_only_while_an_outlier_needs_it(target):
    """In the end most elements are dead, and lie far beyond any reach."""
    param, index = nn.Parameter(torch.zeros(SIZE, device=target.device)), torch.arange(SIZE) % BLOCK
    optimizer = mmopt.AdamW8bit([param], betas=(2**-8, 2**-20), backend=target.backend)
    alive = 1.0 * (index < BLOCK // 4)
    outlier = torch.where(index == 0, 2.0**20, 1)
    for grad, expected in [(index >= 0, 0), (outlier, 1), (outlier**2, 2)]:
        param.grad = grad.float().to(target.device)
        optimizer.step()
        for key, positive in (("exp_avg_ranges", False), ("exp_avg_sq_ranges", True)):
            assert bits_traded(optimizer.state[param][key], positive).eq(expected).all()
    for grad in [index >= 0] * 3 + [alive] * 3:
        param.grad = grad.float().to(target.device)
        optimizer.step()
    assert not bits_traded(optimizer.state[param]["exp_avg_sq_ranges"], True).any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FUSED),
        ("adam", {"amsgrad": True}),
        ("adabelief", {"amsgrad": True}),
        ("rmsprop", {"centered": True}),
        ("rangerva", {"transformer": "none"}),
    ],
)
def test_no_rule_blows_up(name, options):
    options = options | {"momentum": 0.9} if "momentum" in CLASSES[name].rule.options else options
    peaks = torch.stack(
        [both.abs().amax(2) for both in updates(name, harsh_gradients, 60, **options)]
    )
    exact, coded = peaks.amax(0)
    assert (coded <= 2 * exact).all(), dict(zip(harsh_gradients(0), coded / exact, strict=True))


def test_second_moments_go_on_decaying_and_never_reach_zero(target):
    steps = 3 if target.emulated else 300
    params = make_params([(SIZE,)], target.device)
    optimizer = mmopt.AdamW8bit(params, backend=target.backend)
    params[0].grad = torch.where(torch.arange(SIZE) % 2 == 0, 1e-15, 1.0).to(target.device)
    optimizer.step()
    params[0].grad.zero_()
    for _ in range(steps):
        optimizer.step()
    square = moments(optimizer)[1]
    assert (square > 0).all()
    assert square[1::2].mean().item() == pytest.approx(1e-3 * 0.999**steps, rel=0.015)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_element(target, bad):
    params = make_params([(SIZE,)], target.device)
    twins, start = copies(params), params[0].detach().clone()
    pair = mmopt.AdamW8bit(params, backend=target.backend), mmopt.AdamW(twins)
    for step in range(2):
        give_grads(params, twins)
        params[0].grad[300] = twins[0].grad[300] = 1 if step else bad
        for optimizer in pair:
            optimizer.step()
    found, expected = ([params_of(o)[0] - start, *moments(o)] for o in pair)
    for coded, exact in zip(found, expected, strict=True):
        assert (~coded.isfinite()).nonzero().tolist() == [[300]]
        assert relative_error(coded[301:512], exact[301:512]) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_state_takes_little_more_than_two_bytes(dtype):
    large, small = params = make_params([(SIZE,), (SIZE - 1,)], dtype=dtype)
    optimizer = train(mmopt.AdamW8bit(params))
    for entries in (optimizer.state[large], optimizer.state_dict()["state"][0]):
        assert sum(t.untyped_storage().nbytes() for t in tree_leaves(entries)) <= 2.1 * SIZE
    assert optimizer.state[small]["exp_avg"].is_floating_point()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameter_with_gaps_keeps_wide_state_and_moves(dtype):
    param = nn.Parameter(torch.zeros(SIZE, 3, dtype=dtype)[:, :2])
    optimizer = train(mmopt.AdamW8bit([param], 0.5), 1)
    assert optimizer.state[param]["exp_avg"].dtype == dtype
    torch.testing.assert_close(param.detach(), -0.5 * param.grad.sign(), rtol=0.01, atol=0)


def test_slots_that_hold_weights_stay_wide():
    params = make_params([(SIZE,)], dtype=torch.bfloat16)
    for master_weights, dtype in {False: torch.bfloat16, True: torch.float32}.items():
        optimizer = mmopt.AdamWScheduleFree(
            params, state_dtype="int8", master_weights=master_weights
        )
        entries = train(optimizer).state[params[0]]
        assert (entries["z"].dtype, entries["exp_avg_sq"].dtype) == (dtype, torch.uint8)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8"])
def test_state_dtype_may_be_a_string_and_differ_by_group(name):
    params = make_params(SHAPES[:1] * 2)
    by_name, by_type = (
        mmopt.AdamW8bit([{"params": [first], "state_dtype": asked}, {"params": [second]}])
        for asked, (first, second) in [(name, copies(params)), (getattr(torch, name), params)]
    )
    assert_go_on_alike(by_name, by_type)
    stored = [by_type.state[param]["exp_avg"].dtype for param in params]
    assert stored == [torch.uint8 if name == "int8" else getattr(torch, name), torch.uint8]


@pytest.mark.parametrize("name", [name for name, kind in CLASSES.items() if kind.rule.whole])
def test_rules_that_are_not_fused_are_refused_at_once(name):
    params = make_params(SHAPES)
    inner = mmopt.create(name, params[:1])
    for make in (
        lambda: mmopt.create(name, params, state_dtype="int8"),
        lambda: inner.add_param_group({"params": params[1:], "state_dtype": torch.int8}),
        lambda: mmopt.Lookahead(inner, state_dtype="int8"),
        lambda: multi([params], rule=name, state_dtype="int8"),
    ):
        with pytest.raises(ValueError, match="8-bit state needs a fused rule"):
            make()
    assert [group["state_dtype"] for group in inner.param_groups] == [None]


def unwary(x, lr=0.1):
    x.square = 0.9 * x.square + 0.1 * x.grad * x.grad
    x.param -= lr * x.grad / (sqrt(x.square) + 1e-8)


def test_a_rule_of_ones_own_has_to_declare_its_second_moment():
    def made(slot):
        kind = type("Own", (mmopt.RuleOptimizer,), {"rule": rule(slot)(unwary)})
        return kind(params, state_dtype="int8")

    params = make_params(SHAPES)
    with pytest.raises(ValueError, match=r"divides by \['square'\].*positive=True"):
        made("square")
    assert train(made(Slot("square", positive=True))).state[params[0]]["square"].itemsize == 1


def own_class(expression):
    def formula(x, lr=1e-3, momentum=0.9):
        x.m = mix(x.m, x.grad, momentum)
        x.v = mix(x.v, x.grad * x.grad, 0.999)
        x.peak = maximum(0.999 * x.peak, abs(x.grad) + 1e-12)
        weight = x.param
        x.param -= lr * eval(
            expression, {"sqrt": sqrt, "exp": exp, "log": log, "where": where}, locals()
        )
        x.previous = weight

    state = "m", Slot("v", positive=True), Slot("peak", positive=True), "previous"
    return type("Own", (mmopt.RuleOptimizer,), {"rule": rule(*state)(formula)})


def coded_keys(optimizer):
    (entries,) = optimizer.state.values()
    return {key for key, value in entries.items() if value.dtype == torch.uint8}


@pytest.mark.parametrize(
    ("expression", "coded"),
    [
        ("x.m / (sqrt(x.v) + 1e-12)", {"m", "v", "peak"}),
        ("x.m / x.peak", {"v", "peak"}),
        ("2 * (1 / x.peak) * x.m", {"v", "peak"}),
        ("x.m * exp(-log(x.peak))", {"v", "peak"}),
        ("x.m / (sqrt(x.peak) * sqrt(x.peak))", {"v", "peak"}),
        ("x.m / (abs(x.grad) + 1e-3)", {"v", "peak"}),
        ("x.grad / sqrt(abs(x.v - 1e-3 * x.m * x.m) + 1e-24)", {"peak"}),
    ],
)
def test_a_rule_of_ones_own_keeps_wide_what_8_bits_would_ruin(expression, coded):
    scales, longest = torch.where(torch.arange(SIZE) % 64 == 0, 1.0, 1e-8), []
    for state_dtype in ("float32", "int8"):
        torch.manual_seed(0)
        param, steps = nn.Parameter(torch.zeros(SIZE)), []
        optimizer = own_class(expression)([param], state_dtype=state_dtype)
        for _ in range(20):
            param.grad, before = torch.randn(SIZE) * scales, param.detach().clone()
            optimizer.step()
            steps.append((param - before).abs().max().item())
        longest.append(max(steps))
    assert coded_keys(optimizer) == coded
    assert longest[1] < 2 * longest[0]


@pytest.mark.parametrize(
    ("name", "options", "coded"),
    [
        ("adamw", {"betas": (0.99, 0.9999)}, {"exp_avg", "exp_avg_sq"}),
        ("adamw", {"betas": (0.995, 0.999)}, {"exp_avg_sq"}),
        ("adam", {"weight_decay": 0.1}, {"exp_avg", "exp_avg_sq"}),
        ("qhadam", {"betas": (0.995, 0.999)}, {"exp_avg_sq"}),
        ("sgd", {"momentum": 0.999}, set()),
        ("lion", {}, {"exp_avg"}),
    ],
)
def test_a_momentum_above_99_percent_stays_wide(target, name, options, coded):
    start, runs = make_params([(SIZE,)], target.device), []
    for state_dtype in ("int8", None):
        params = copies(start)
        runs.append(
            mmopt.create(name, params, **options, state_dtype=state_dtype, backend=target.backend)
        )
    assert coded_keys(train(runs[0])) == coded
    moved = [params_of(run)[0] - start[0] for run in (runs[0], train(runs[1]))]
    assert relative_error(*moved) < 0.15


def test_a_differentiable_step_keeps_wide_state():
    def slope(kind):
        torch.manual_seed(0)
        param, grads = torch.ones(SIZE), torch.randn(2, SIZE, requires_grad=True)
        optimizer = kind([param], differentiable=True)
        for grad in grads:
            param.grad = grad
            optimizer.step()
        return torch.autograd.grad(param.sum(), grads)

    assert_same(slope(mmopt.AdamW8bit), slope(mmopt.AdamW))


def convolution(layout, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(19, 25, 3, 3).to(device, dtype, memory_format=layout))]


LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_resumes_to_the_same_bits(target, layout):
    dtype = torch.bfloat16 if layout == torch.channels_last else torch.float32
    params = convolution(layout, target.device, dtype)
    source = train(mmopt.AdamW8bit(params, backend=target.backend))
    resumed = mmopt.AdamW8bit(copies(params), backend=target.backend)
    resumed.load_state_dict(through_disk(source.state_dict()))
    assert_go_on_alike(source, resumed)


@pytest.mark.parametrize("name", [*FUSED, "lookahead"])
def test_every_fused_rule_resumes(name):
    options = {"momentum": 0.9} if name in ("sgd", "sgdw", "pid", "qhm", "rmsprop") else {}
    params = make_params(shapes_for(name, SHAPES))
    source = train(mmopt.create(name, params, state_dtype="int8", **options), 7)
    resumed = mmopt.create(name, copies(params), state_dtype="int8", **options)
    resumed.load_state_dict(source.state_dict())
    assert_go_on_alike(source, resumed)


@pytest.mark.parametrize("saved_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (mmopt.AdamW8bit, mmopt.AdamW),
        (mmopt.AdamW8bit, mmopt.AdamW8bit),
        (mmopt.AdamW, mmopt.AdamW8bit),
        (torch.optim.AdamW, mmopt.AdamW8bit),
    ],
)
def test_checkpoints_cross_state_types_and_layouts(saver, loader, saved_layout, layout):
    source, resumed = train(saver(convolution(saved_layout))), loader(convolution(layout))
    resumed.load_state_dict(through_disk(source.state_dict()))
    exact = saver is mmopt.AdamW8bit and (loader is mmopt.AdamW or layout == saved_layout)
    for found, expected in zip(moments(resumed), moments(source), strict=True):
        assert relative_error(found, expected) <= (0 if exact else 0.04)
    (entries,) = train(resumed).state.values()
    assert (entries["exp_avg"].dtype == torch.uint8) == (loader is mmopt.AdamW8bit)


def test_the_layout_and_the_state_type_may_change_in_mid_run(target):
    params, twins = (convolution(torch.contiguous_format, target.device) for _ in range(2))
    optimizer, exact = mmopt.AdamW8bit(params, backend=target.backend), mmopt.AdamW(twins)
    scales = 2 ** torch.randn(params[0].shape, device=target.device).mul(2)
    for layout, state_dtype in zip(LAYOUTS * 2, ["int8", "int8", None, "int8"], strict=True):
        params[0].data = params[0].data.contiguous(memory_format=layout)
        optimizer.param_groups[0]["state_dtype"] = state_dtype
        give_grads(params, twins)
        params[0].grad.mul_(scales), twins[0].grad.mul_(scales)
        optimizer.step(), exact.step()
        assert ("exp_avg_ranges" in optimizer.state[params[0]]) == bool(state_dtype)
        for found, expected, power in zip(moments(optimizer), moments(exact), (1, 2), strict=True):
            assert relative_error(found / scales**power, expected / scales**power) < 0.15


@pytest.mark.parametrize("path", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_torch_fails_on_the_codes(name, options, path):
    params = make_params(SHAPES[:1])
    source = train(getattr(mmopt, name)(params, state_dtype="int8", **options, **path))
    saved = through_disk(source.state_dict())
    theirs = getattr(torch.optim, name)(params, **options, **path)
    with pytest.raises((TypeError, AttributeError, RuntimeError)):
        theirs.load_state_dict(saved)
        theirs.step()
    with pytest.raises(ValueError, match="is not the 8-bit codes"):  # which torch has cast
        getattr(mmopt, name)(params).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    "damage",
    [
        lambda slot: slot.pop("ranges"),
        lambda slot: slot.pop("codes"),
        lambda slot: slot.update(ranges=slot["ranges"][1:]),
        lambda slot: slot.update(codes=slot["codes"].T),
    ],
)
def test_damaged_codes_are_refused(damage):
    twin = copy.deepcopy(optimizer := train(mmopt.AdamW8bit(make_params(SHAPES))))
    saved = through_disk(optimizer.state_dict())
    damage(saved["state"][0]["exp_avg_sq"])
    with pytest.raises(ValueError, match=r"exp_avg_sq.*checkpoint is damaged"):
        optimizer.load_state_dict(saved)
    assert_go_on_alike(optimizer, twin)


def test_saved_state_may_be_assigned_as_zero_redundancy_does():
    source = train(mmopt.AdamW8bit(params := make_params(SHAPES)))
    resumed = mmopt.AdamW8bit(twins := copies(params))
    resumed.state.update(
        zip(twins, through_disk(source.state_dict())["state"].values(), strict=True)
    )
    assert_go_on_alike(source, resumed)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("loader", [mmopt.AdamW8bit, mmopt.AdamW])
def test_distributed_checkpoint_crosses_state_types(tmp_path, loader, flatten):
    def state_of(optimizer):
        weights, state = get_state_dict(model, optimizer, options=options)
        return {"model_state_dict": weights, "optim_state_dict": state}

    model, options = nn.Linear(67, 65), StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(state_of(source := train(mmopt.AdamW8bit(model.parameters()))), checkpoint_id=tmp_path)
    model.zero_grad()
    dcp.load(state := state_of(resumed := loader(model.parameters())), checkpoint_id=tmp_path)
    set_state_dict(model, resumed, **state, options=options)
    assert_same(moments(resumed), moments(source))


class PeakOfWideMemory(TorchDispatchMode):
    """Of the bytes in tensors that are made within it and have four or more for each element."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given, made = (
            {
                t.untyped_storage()
                for t in tree_leaves(part)
                if torch.is_tensor(t) and t.itemsize >= 4
            }
            for part in ((args, kwargs), result)
        )
        self.live |= made - given
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_no_slot_is_ever_whole_in_float32(monkeypatch, backend):
    monkeypatch.setattr(codes, "_PIECE", SIZE)
    monkeypatch.setitem(PIECE_SIZES, "cpu", SIZE)
    params = make_params([(48, SIZE)] * 2)
    params[1].data = params[1].data.T.contiguous().T
    wide = train(torch.optim.AdamW(params), 1).state_dict()
    with PeakOfWideMemory() as memory:
        (optimizer := mmopt.AdamW8bit(params, backend=backend)).step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.load_state_dict(wide)
    assert 0 < memory.peak < params[0].nbytes / 2


def test_aggmo_shows_values_and_not_codes():
    params = make_params(SHAPES[:1])
    pair = [train(mmopt.AggMo(copies(params), state_dtype=dtype)) for dtype in ("int8", None)]
    coded, exact = (next(iter(o.state.values()))["momentum_buffer"] for o in pair)
    assert list(coded) == list(exact)
    assert all(0 < relative_error(coded[beta], exact[beta]) < 0.08 for beta in exact)


def test_adagrads_early_state_stays_wide_and_can_be_shared():
    params = make_params(SHAPES)
    optimizer = mmopt.Adagrad(params, initial_accumulator_value=0.1, state_dtype="int8")
    optimizer.share_memory()
    exact = mmopt.Adagrad(copies(params), initial_accumulator_value=0.1)
    assert_go_on_alike(optimizer, exact)
    assert optimizer.state[params[0]]["sum"].is_shared()


@pytest.mark.parametrize("count", [2, 9])
def test_a_population_shares_and_syncs(target, count):
    if target.emulated and count > 2:
        pytest.skip("too slow on the host")
    models = [make_params(SHAPES[:1], target.device) for _ in range(count)]
    twins, start = list(map(copies, models)), torch.stack([m[0].detach() for m in models])
    options = {"lr": 0.1, "clip_grad_norm": 30.0, "sharing_ratio": 0.5, "sync_frequency": 2}
    options |= {"sync_ratio": 0.1, "overrides": {"b.*": {"state_dtype": None}}}
    coded = train(multi(models, target, state_dtype="int8", **options), 3)
    exact = train(multi(twins, target, **options), 3)
    assert backends_used(coded) == {target.backend}
    assert [coded.state[m[0]]["exp_avg"].itemsize for m in models[:2]] == [1, 4]
    moved = [torch.stack(params_of(optimizer)) - start for optimizer in (coded, exact)]
    assert 0 < relative_error(*moved) < 0.04
    assert all(
        relative_error(*pair) < 0.08 for pair in zip(moments(coded), moments(exact), strict=True)
    )
    resumed = multi(list(map(copies, models)), target, state_dtype="int8", **options)
    resumed.load_state_dict(through_disk(coded.state_dict()))
    if not target.emulated:
        assert_go_on_alike(coded, resumed)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("state_dtype", ["int8", None])
def test_copy_model_converts_the_codes(layout, state_dtype):
    models = [convolution(torch.channels_last), convolution(layout)]
    overrides = {"b.*": {"state_dtype": state_dtype}}
    optimizer = train(multi(models, state_dtype="int8", sharing_ratio=0, overrides=overrides))
    optimizer.copy_model("a", "b")
    optimizer.load_state_dict(copy.deepcopy(optimizer).state_dict())
    optimizer.copy_model("a", "b")
    give_grads(*models)
    optimizer.step()
    found = moments(optimizer)
    assert all(relative_error(a, b) < 0.08 for a, b in zip(found[:2], found[2:], strict=True))


def test_a_stack_trains_as_its_members_would():
    members, x = {name: nn.Linear(67, 65) for name in "abc"}, torch.randn(4, 67)
    apart = copy.deepcopy(members)
    options = {"state_dtype": "int8", "clip_grad_norm": 1.0, "sharing_ratio": 0.2}
    stacked = mmopt.MultiModelOptimizer(stack := mmopt.Stack(members), **options)
    looped = mmopt.MultiModelOptimizer(apart, **options)
    for _ in range(4):
        stacked.zero_grad()
        stack(x).square().sum().backward()
        for param, twin in zip(params_of(stacked), params_of(looped), strict=True):
            twin.grad = param.grad.clone()
        stacked.step(), looped.step()
    assert_same(params_of(stacked), params_of(looped))
    assert_same(stacked.state_dict()["state"], looped.state_dict()["state"])


def test_the_trainer_resumes_to_the_same_bits(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Regressor(nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows, runs = [{"x": torch.randn(67), "labels": torch.randn(65)} for _ in range(8)], []
    for resume in (None, str(tmp_path / "checkpoint-3")):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            max_steps=6,
            save_steps=3,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model := Regressor(67, 65),
            arguments,
            train_dataset=rows,
            optimizer_cls_and_kwargs=(mmopt.AdamW8bit, {"lr": 0.01, "ema_decay": 0.9}),
        )
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.optimizer.state[model.weight]["exp_avg"].dtype == torch.uint8
        runs.append([model.state_dict(), trainer.optimizer.state_dict()["state"]])
    assert_same(*runs)
