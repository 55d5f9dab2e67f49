"""Stochastic rounding, master weights and narrow state."""

import itertools

import pytest
import torch
from helpers import copies, give_grads, make_params, multi, params_of, through_disk
from reference import assert_same, snapshot

import mmopt
from mmopt.plan.layout import TILE
from mmopt.plan.state import join_master
from mmopt.plan.storage import MASTERS

NARROW = [torch.bfloat16, torch.float16]


@pytest.fixture
def steps(request, target):
    """Emulated GPUs take 60 ms a step. They match the CPU's bits, which test_numbers.py shows."""
    return 40 if target.emulated or request.config.getoption("--checked") else 500


def ones(target, dtype, size=TILE):
    param = torch.ones(size, dtype=dtype, device=target.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


def rounded(values, dtype, target, **options):
    """`values` as the optimizer stores them in a parameter of `dtype`."""
    param = torch.zeros(values.shape, dtype=dtype, device=target.device)
    param.grad_dtype = None
    param.grad = -values.to(target.device)
    (optimizer := mmopt.SGD([param], lr=1, backend=target.backend, **options)).step()
    return param.cpu(), {key: value.cpu() for key, value in optimizer.state[param].items()}


def assert_mean(values, expected, spread):
    """Within four standard errors, for elements whose standard deviation is at most `spread`."""
    assert values.double().mean().item() == pytest.approx(
        expected, abs=4 * spread / values.numel() ** 0.5
    )


@pytest.mark.parametrize("dtype", NARROW)
def test_small_updates_move_the_mean(target, dtype, steps):
    optimizer = mmopt.AdamW(
        [param := ones(target, dtype)], 1e-4, weight_decay=0, backend=target.backend
    )
    for _ in range(steps):
        optimizer.step()
    assert_mean(param, 1 - 1e-4 * steps, spread=(1e-4 * steps / 256) ** 0.5)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_noise_stays_fresh_where_a_float32_count_would_stop(target, name):
    """The same noise at every step would move a few elements each time, and the rest never."""
    param, wide = ones(target, torch.bfloat16), ones(target, torch.float32)
    optimizer = mmopt.create(name, [param, wide], lr=1e-3, weight_decay=0, backend=target.backend)
    optimizer.step()
    for entries in optimizer.state.values():
        entries["step"] = torch.tensor(2.0**24)
        entries.get("exp_avg_sq", torch.empty(0)).fill_(1)
    for _ in range(40):
        optimizer.step()
    assert (param == 1).float().mean() < 0.01
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    optimizer.step()
    assert optimizer.state[param]["step"] == 2**24 + 41
    assert name == "SGD" or optimizer.state[wide]["step"].dtype == torch.float32  # as torch's


def test_the_second_moment_and_the_weight_decay(target, steps):
    param = ones(target, torch.bfloat16)
    optimizer = mmopt.AdamW([param], 1e-4, (0.0, 0.999), weight_decay=1, backend=target.backend)
    param.grad.zero_()
    optimizer.step()
    moment = optimizer.state[param]["exp_avg_sq"].fill_(1)
    for _ in range(steps):
        optimizer.step()
    assert moment.dtype == torch.bfloat16
    assert_mean(moment, 0.999**steps, spread=(1e-3 * steps / 256) ** 0.5)
    assert_mean(param, 0.9999 ** (steps + 1), spread=(1e-4 * steps / 256) ** 0.5)


@pytest.mark.parametrize("manual", [False, True])
def test_a_gentle_sync_closes_the_gap(target, steps, manual):
    a, b = ones(target, torch.bfloat16), ones(target, torch.bfloat16)
    a.data.fill_(1.5)
    a.grad = b.grad = None
    optimizer = multi([[a], [b]], target, sync_ratio=1e-3, sync_frequency=1)
    for _ in range(steps):
        (optimizer.synchronize_similar_parameters if manual else optimizer.step)()
    assert_mean(a.float() - b.float(), 0.5 * 0.999**steps, spread=(0.5e-3 * steps / 128) ** 0.5)


@pytest.mark.parametrize(
    ("dtype", "low", "spacing"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, 2**-6),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, 0.0, 2**-24),
        (torch.float16, -(2**-20), 2**-24),
    ],
)
def test_rounding_is_unbiased(target, dtype, low, spacing):
    result, _ = rounded(torch.full((4 * TILE,), low + 0.3 * spacing), dtype, target)
    ups = (result.double() - low) / spacing
    assert set(ups.tolist()) == {0, 1}
    assert_mean(ups, 0.3, spread=0.46)


def test_noise_is_independent_across_elements_tensors_steps_and_slots(target):
    params = [ones(target, torch.bfloat16, 2 * TILE) for _ in range(2)]
    optimizer = mmopt.QHM(params, lr=2**-9, momentum=2**-9, nu=0, backend=target.backend)
    generator_state, coins = torch.get_rng_state(), []
    for _ in range(2):  # both 1 - lr and 1 - momentum lie halfway between two values
        optimizer.step()
        for param in params:
            buffer = optimizer.state[param]["momentum_buffer"]
            coins += [(param == 1).float(), (buffer == 1).float()]
            param.data.fill_(1)
            buffer.zero_()
    coins += [coins[0].roll(shift) for shift in (1, 2, 16, TILE - 1)]
    for a, b in itertools.combinations([*coins, torch.ones_like(coins[0])], 2):
        assert_mean(a == b, 0.5, spread=0.5)
    assert_mean(coins[0][:TILE] == coins[0][TILE:], 0.5, spread=0.5)
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("options", [{}, {"master_weights": True}, {"stochastic_rounding": False}])
def test_special_values_survive(target, dtype, options):
    largest = torch.finfo(dtype).max
    nearly = largest * (1 + torch.finfo(dtype).eps / 8)
    special = [torch.inf, -torch.inf, torch.nan, 0.0, largest, nearly, -nearly]
    values = torch.tensor(special).repeat(64)
    values[2:3].view(torch.int32).fill_(0x7FFFFFFF)  # a GPU's NaN, one step from the sign bit
    assert_same(rounded(values, dtype, target, **options)[0], values.to(dtype))


@pytest.mark.parametrize("dtype", NARROW)
def test_without_stochastic_rounding_the_nearest_value_is_taken(target, dtype):
    spread = torch.randn(TILE) * 2.0 ** torch.randint(-28, 17, (TILE,))
    ties = (torch.arange(512) + 0.5) * torch.finfo(dtype).eps + 1
    values = torch.cat([spread, ties, (torch.arange(9) + 0.5) * 2**-24])
    assert_same(rounded(values, dtype, target, stochastic_rounding=False)[0], values.to(dtype))


def test_every_float16_is_read_exactly(target):
    if target.name not in ("cpu", "torch"):
        pytest.skip("a GPU converts in hardware")
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    param = torch.zeros(len(values))
    param.grad_dtype = None
    param.grad = values
    mmopt.SGD([param], lr=1, backend=target.backend).step()
    assert_same(param, 0 - values.float())


@pytest.mark.parametrize("dtype", NARROW)
def test_a_master_is_exact_and_its_parameter_is_nearest(target, dtype):
    values = torch.cat([torch.randn(TILE), 1 + torch.arange(8) * 2**-8])
    visible, state = rounded(values, dtype, target, master_weights=True)
    master = state[MASTERS[dtype][0]]
    assert master.element_size() == (2 if dtype == torch.bfloat16 else 4)
    assert_same(join_master(visible, master), values)
    assert_same((visible.float() - values).abs(), (values.to(dtype).float() - values).abs())


@pytest.mark.parametrize("dtype", NARROW)
def test_with_masters_a_run_equals_float32s(target, dtype):
    narrow = [make_params([(TILE + 9,)], target.device, dtype) for _ in "ab"]
    full = [copies(model, torch.float32) for model in narrow]
    optimizers = (
        multi(narrow, target, sync_frequency=2, master_weights=True, state_dtype=torch.float32),
        multi(full, target, sync_frequency=2),
    )
    for _ in range(4):
        give_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()
    for (param,), (expected,) in zip(narrow, full, strict=True):
        state = optimizers[0].state[param]
        assert_same(join_master(param.detach(), state[MASTERS[dtype][0]]), expected.detach())
        assert_same(state["exp_avg_sq"], optimizers[1].state[expected]["exp_avg_sq"])


@pytest.mark.parametrize("dtype", NARROW)
def test_an_outside_edit_wins_over_the_master(target, dtype):
    (param,) = make_params([(300,)], target.device, dtype)
    optimizer = mmopt.SGD([param], lr=0.01, master_weights=True, backend=target.backend)
    give_grads([param])
    optimizer.step()
    edited = torch.tensor([0.0, -0.0, 7.0, -1e-3, torch.inf]).repeat(60).to(param)
    param.data.copy_(edited)
    param.grad.zero_()
    optimizer.step()
    assert_same(param.detach(), edited)


def test_bfloat16_state_for_float32_parameters(target):
    narrow = make_params([(TILE,)], target.device)
    full = copies(narrow)
    optimizers = (
        mmopt.AdamW(narrow, state_dtype=torch.bfloat16, backend=target.backend),
        mmopt.AdamW(full),
    )
    for _ in range(3):
        give_grads(narrow, full)
        for optimizer in optimizers:
            optimizer.step()
    assert optimizers[0].state[narrow[0]]["exp_avg"].dtype == torch.bfloat16
    # Three steps of 1e-3, each from moments that are good to 2^-7.
    torch.testing.assert_close(narrow, full, rtol=0, atol=3e-3 * 2**-7)


CHOICES = [
    {},
    {"master_weights": True, "state_dtype": torch.float32},
    {"state_dtype": torch.bfloat16},
]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("options", CHOICES)
def test_resuming_gives_the_same_bits(target, dtype, options):
    models = [make_params([(99,)], target.device, dtype) for _ in "ab"]
    optimizer = multi(models, target, sync_frequency=1, **options)
    give_grads(params_of(optimizer))
    optimizer.step()
    optimizer.synchronize_similar_parameters()
    resumed = multi([copies(model) for model in models], target, sync_frequency=1, **options)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    give_grads(params_of(optimizer), params_of(resumed))
    for each in (optimizer, resumed):
        params_of(each)[0].grad = None
        each.step()
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(("saved_with", "loaded_with"), list(itertools.permutations(CHOICES, 2)))
def test_checkpoints_load_across_options(dtype, saved_with, loaded_with):
    give_grads(params := make_params([(99,)], dtype=dtype))
    (source := mmopt.AdamW(params, **saved_with)).step()
    (fresh := mmopt.AdamW(params, **loaded_with)).step()
    dtypes = {key: value.dtype for key, value in fresh.state[params[0]].items()}
    fresh.load_state_dict(through_disk(source.state_dict()))
    state = fresh.state[params[0]]
    assert {key: value.dtype for key, value in state.items()} == dtypes
    assert_same(state["exp_avg"], source.state[params[0]]["exp_avg"].to(dtypes["exp_avg"]))
    fresh.step()
    assert state["step"] == 2


@pytest.mark.parametrize("renewal", ["new", "cleared", "new population"])
def test_noise_is_fresh_in_each_round(target, renewal):
    """Each round moves a weight with the chance 1/8. The same noise would move the same eighth."""
    param, rounds = ones(target, torch.bfloat16), 4 if target.emulated else 16
    param.data.uniform_(0.7, 0.95)
    start, optimizer = param.detach().clone(), None
    for _ in range(rounds):
        if renewal == "new population":
            optimizer = multi([[param]], target, rule="sgd", lr=2**-11)
        elif renewal == "new" or optimizer is None:
            optimizer = mmopt.SGD([param], lr=2**-11, backend=target.backend)
        optimizer.state.clear()
        param.grad.uniform_(0.9, 1.1)
        optimizer.step()
    moves = (start - param.detach()).double() * 2**8
    assert_mean(moves, rounds / 8, spread=1.33)
    assert_mean(moves == 0, (7 / 8) ** rounds, spread=0.5)


def test_replicas_draw_the_same_noise(target):
    ours = make_params([(TILE + 9,), (5,)], target.device, torch.bfloat16)
    theirs = copies(ours)
    for _ in range(2):
        give_grads(ours, theirs)
        for params in (ours, theirs):
            mmopt.AdamW(params, backend=target.backend).step()
    assert_same(ours, theirs)


@pytest.mark.parametrize("chance", [1 / 2, 1 / 16])
def test_elements_that_share_a_hash_round_independently(target, chance):
    """Each of 8 places, in the weight and both moments, over two steps: 48 coins for each hash."""
    eights = 2**8 if target.emulated else 2**15
    param = ones(target, torch.bfloat16, 8 * eights)
    # With a gradient of 0 the weight and both moments decay from 1 by `chance` of a spacing.
    decay, coins = chance * 2**-8, []
    optimizer = mmopt.AdamW(
        [param], 2**-30, (1 - decay,) * 2, weight_decay=decay * 2**30, backend=target.backend
    )
    param.grad.zero_()
    optimizer.step()
    stored = [param.data, *(optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq"))]
    for _ in range(2):
        for tensor in stored:
            tensor.fill_(1)
        optimizer.step()
        coins += [(tensor < 1).view(eights, 8).cpu() for tensor in stored]
    coins = torch.cat(coins, 1).double()
    coins = torch.cat([coins, coins[:, :8].roll(1, 0)], 1)  # and those of the next hash
    standard = (coins - chance) / (chance * (1 - chance)) ** 0.5
    correlations = (standard.T @ standard / eights).fill_diagonal_(0)
    assert standard.mean(0).abs().max() < 4.5 / eights**0.5
    assert correlations.abs().max() < (5 if eights > 2**8 else 8) / eights**0.5
