"""The moving average of the weights, and the block that puts it in the model."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import copies, give_grads, make_params, params_of, population, shapes_for, through_disk
from reference import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import mmopt
from mmopt.plan.state import exact_weight

SHAPES = [(7, 5), (3,)]
DECAY = 0.8


def weights(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


def train(optimizer, steps, seed=0):
    """Returns the weights after each step, from the master where there is one."""
    state, history = getattr(optimizer, "fast_state", optimizer.state), []
    for step in range(seed, seed + steps):
        torch.manual_seed(step)
        give_grads(params := params_of(optimizer))
        optimizer.step()
        history.append([exact_weight(p, state.get(p, {}), torch.float64) for p in params])
    return history


def mean_of(history, decays=None):
    """A step's weights count for the product of the decays of all later steps."""
    decays = torch.tensor(decays or [DECAY] * len(history), dtype=torch.float64)
    shares = torch.stack([decays[step + 1 :].prod() for step in range(len(history))])
    return [
        sum(share * value for share, value in zip(shares / shares.sum(), values, strict=True))
        for values in zip(*history, strict=True)
    ]


def shown(optimizer):
    with optimizer.ema_weights():
        return weights(optimizer)


def assert_shows(optimizer, expected):
    before = weights(optimizer)
    for found, wanted in zip(shown(optimizer), expected, strict=True):
        torch.testing.assert_close(found, wanted.to(found.dtype))
    assert_same(weights(optimizer), before)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
    ],
)
def test_it_is_the_weighted_mean_of_the_weights_so_far(target, dtype, options):
    params = make_params(SHAPES, target.device, dtype)
    optimizer = mmopt.AdamW(params, 0.1, ema_decay=DECAY, backend=target.backend, **options)
    history = train(optimizer, 1)
    assert_same([optimizer.state[p]["ema"].double() for p in params], history[0])
    history += train(optimizer, 2, seed=1)
    for param, mean in zip(params, mean_of(history), strict=True):
        torch.testing.assert_close(optimizer.state[param]["ema"], mean.float())
    assert_shows(optimizer, mean_of(history))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", mmopt.available())
def test_every_class_keeps_it_and_trains_as_without(name, backend):
    params = make_params(shapes_for(name, SHAPES))
    plain = mmopt.create(name, copies(params), backend=backend)
    optimizer = mmopt.create(name, params, ema_decay=DECAY, backend=backend)
    history = train(optimizer, 4)
    assert_shows(optimizer, mean_of(history))
    history += train(optimizer, 3, seed=4)
    torch.testing.assert_close(history, train(plain, 7), rtol=1e-5, atol=1e-6)
    assert_shows(optimizer, mean_of(history))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wider_parameters_keep_their_type(dtype):
    params = [nn.Parameter(torch.randn(5, dtype=dtype))]
    optimizer, history = mmopt.Adam(params, 0.1, ema_decay=DECAY), []
    for _ in range(3):
        give_grads(params)
        optimizer.step()
        history.append(weights(optimizer))
    assert_shows(optimizer, mean_of(history))


@pytest.mark.parametrize("rule", ["adamw", "lookahead"])
def test_a_population_averages_after_sync(target, rule):
    options = {"rule": rule, "lr": 0.1, "sync_frequency": 2, "sync_ratio": 0.5}
    options |= {"k": 2} if rule == "lookahead" else {}
    _, optimizer = population(target, SHAPES[:1], 2, ema_decay=DECAY, **options)
    assert_shows(optimizer, mean_of(train(optimizer, 4)))


@pytest.mark.filterwarnings("ignore:the gradient norm is not finite")
def after_a_small_move(backend, device, steps):
    """The average of weights that moved by 4,096 of their last bits, late in a long run. In each
    step it should move by 0.4 of one."""
    param = nn.Parameter(torch.tensor([1.0, -3.0, 0.5], device=device))
    optimizer = mmopt.SGD([param], lr=1.0, ema_decay=0.9999, backend=backend)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.state[param]["ema_weight"].fill_(1 / (1 - 0.9999))
    param.data += torch.tensor([2.0**-11, 2.0**-10, 0], device=device)
    for _ in range(steps):
        optimizer.step()
    return optimizer.state[param]["ema"].cpu()


def test_it_follows_a_change_that_moves_it_by_less_than_half_a_bit_in_each_step(target):
    found = after_a_small_move(target.backend, target.device, 6 if target.emulated else 1000)
    if target.emulated:
        assert found[0] > 1
        assert_same(found, after_a_small_move("torch", "cpu", 6))
        return
    moved = (found - torch.tensor([1.0, -3.0, 0.5])) / torch.tensor([2.0**-11, 2.0**-10, 1])
    assert moved.tolist() == pytest.approx([1 - 0.9999**1000, 1 - 0.9999**1000, 0], rel=0.15)


def test_skipped_steps_do_not_count(target):
    params = make_params(SHAPES, target.device)
    options = {"ema_decay": DECAY, "clip_grad_norm": 1.0, "backend": target.backend}
    optimizer, history = mmopt.AdamW(params, 0.1, **options), []
    for step in range(2):
        give_grads(params, scale=torch.nan)
        optimizer.step()
        assert_shows(optimizer, mean_of(history) if history else weights(optimizer))
        history += train(optimizer, 1, seed=step)
    assert_shows(optimizer, mean_of(history))


def test_frozen_idle_and_unaveraged_tensors(target):
    *params, apart = make_params([(4,)] * 5, target.device)
    groups = [{"params": params}, {"params": [apart], "ema_decay": None}]
    optimizer = mmopt.SGD(groups, 0.1, ema_decay=DECAY, backend=target.backend)
    assert_same(shown(optimizer), start := weights(optimizer))
    frozen, unused, frozen_later, _ = params
    frozen.requires_grad_(False)
    history = []
    for step in range(3):
        frozen_later.requires_grad_(step < 2)
        give_grads(params_of(optimizer))
        unused.grad = None
        optimizer.step()
        history.append(weights(optimizer))
    assert_shows(optimizer, [*mean_of(history)[:-1], apart.detach()])
    assert_same(shown(optimizer)[:2], start[:2])
    assert not optimizer.state.get(frozen) and not optimizer.state.get(apart)


@pytest.mark.parametrize("stepped", [False, True])
def test_the_average_of_a_frozen_tensor_goes_on_after_a_resume(stepped):
    source = mmopt.AdamW(params := make_params(SHAPES), 0.1, ema_decay=DECAY)
    train(source, 3)
    resumed = mmopt.AdamW(twins := copies(params), 0.1, ema_decay=DECAY)
    params[0].requires_grad_(False), twins[0].requires_grad_(False)
    train(resumed, stepped)
    torch._foreach_copy_([twin.detach() for twin in twins], weights(source))
    resumed.load_state_dict(through_disk(source.state_dict()))
    train(source, 2), train(resumed, 2)
    assert_same(shown(resumed), shown(source))


@pytest.mark.parametrize("kind", [mmopt.AdamW, mmopt.Adagrad])
@pytest.mark.parametrize("copied", [False, True])
def test_a_late_average_takes_in_just_the_frozen_tensors_that_have_trained(target, kind, copied):
    optimizer = kind(params := make_params([(4,)] * 3, target.device), backend=target.backend)
    params[2].requires_grad_(kind is mmopt.AdamW)  # It never gets a gradient.
    for param in params[:2]:
        param.grad = torch.ones_like(param)
    optimizer.step(), optimizer.zero_grad()
    params[1].requires_grad_(False), params[2].requires_grad_(False)
    optimizer = copy.deepcopy(optimizer) if copied else optimizer
    optimizer.param_groups[0]["ema_decay"] = DECAY
    train(optimizer, 1)
    assert ["ema" in optimizer.state[p] for p in params_of(optimizer)] == [True, True, False]


def test_weights_that_are_loaded_after_adagrad_was_made_do_not_linger():
    optimizer = mmopt.Adagrad([param := nn.Parameter(torch.full((4,), torch.nan))], ema_decay=DECAY)
    nn.init.ones_(param)
    assert_shows(optimizer, [torch.ones(4)])
    assert_shows(optimizer, mean_of(train(optimizer, 2)))


MAKERS = {
    "one model": lambda params, **options: mmopt.AdamW(params, 0.1, **options),
    "wrapper": lambda params, **options: mmopt.Lookahead(mmopt.AdamW(params, 0.1), 2, **options),
    "population": lambda params, **options: mmopt.MultiModelOptimizer(
        {"a": [("w", params[0])], "b": [("w", params[1])]}, 0.1, **options
    ),
}
each_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
PEERS = [(7, 5)] * 2


def set_decay(optimizer, decay):
    for group in optimizer.param_groups:
        group["ema_decay"] = decay


@each_kind
def test_the_block_leaves_no_trace(make):
    params = make_params(PEERS, dtype=torch.bfloat16)
    optimizer, twin = (
        make(p, ema_decay=DECAY, master_weights=True) for p in (params, copies(params))
    )
    train(optimizer, 2), train(twin, 2)
    addresses, saved = [p.data_ptr() for p in params], through_disk(optimizer.state_dict())
    calls = [optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)]
    if isinstance(optimizer, mmopt.MultiModelOptimizer):
        calls += [optimizer.synchronize_similar_parameters, lambda: optimizer.copy_model("a", "b")]
    with pytest.raises(ZeroDivisionError), torch.inference_mode(), optimizer.ema_weights():
        assert_same(shown(optimizer), weights(optimizer))
        for call in calls:
            with pytest.raises(RuntimeError, match=r"inside ema_weights.* after the block"):
                call()
        assert not torch.equal(params[0], params_of(twin)[0])
        raise ZeroDivisionError
    assert [p.data_ptr() for p in params] == addresses
    assert_same(train(optimizer, 3), train(twin, 3))
    assert_same(shown(optimizer), shown(twin))


def test_a_scalers_step_that_the_block_refuses_leaves_no_scale_behind():
    param = nn.Parameter(torch.zeros(1))
    optimizer = mmopt.SGD([param], 1.0, ema_decay=DECAY, clip_grad_norm=9.0)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(param.sum()).backward()
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        scaler.step(optimizer)
    scaler.step(optimizer)
    assert param.item() == -1


def test_no_checkpoint_hook_sees_the_average():
    train(optimizer := mmopt.AdamW(make_params(SHAPES), ema_decay=DECAY), 2)
    saved, calls = optimizer.state_dict(), []
    optimizer.register_state_dict_pre_hook(calls.append)
    optimizer.register_load_state_dict_pre_hook(lambda *arguments: calls.append(arguments))
    for call in (optimizer.state_dict, lambda: optimizer.load_state_dict(saved)):
        with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
            call()
    assert not calls


def test_a_copy_made_inside_the_block_can_step():
    train(optimizer := mmopt.AdamW(make_params(SHAPES), ema_decay=DECAY), 2)
    with optimizer.ema_weights():
        twin = copy.deepcopy(optimizer)
    assert not torch.equal(weights(twin)[0], train(twin, 1)[0][0].float())


def test_schedule_free_keeps_its_mode_inside_the_block():
    train(optimizer := mmopt.AdamWScheduleFree(make_params(SHAPES), ema_decay=DECAY), 2)
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match=r"eval.* after the block"):
        optimizer.eval()


def test_autocast_does_not_reuse_its_casts():
    model, x = nn.Linear(5, 3), torch.randn(2, 5)
    train(optimizer := mmopt.SGD(model.parameters(), 1.0, ema_decay=DECAY), 3)
    with torch.autocast("cpu"):
        before = model(x)
        with optimizer.ema_weights():
            assert not torch.equal(model(x), before)
        assert torch.equal(model(x), before)


@each_kind
def test_the_decay_may_change_in_mid_run(make):
    optimizer = make(make_params(PEERS))
    for _ in range(2):
        set_decay(optimizer, None)
        train(optimizer, 3)
        with pytest.raises(RuntimeError, match="pass ema_decay"):
            shown(optimizer)
        assert all("ema" not in entries for entries in optimizer.state_dict()["state"].values())
        history = []
        for step, decay in enumerate(decays := [0.5, 0.5, 0.0, 0.9, 0.7]):
            set_decay(optimizer, decay)
            history += train(optimizer, 1, seed=step)
            assert_shows(optimizer, mean_of(history, decays[: step + 1]))


@each_kind
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("built_with", [None, 0.1])
def test_a_checkpoint_holds_the_average_and_its_decay(make, steps, built_with):
    train(source := make(params := make_params(PEERS)), 1)
    set_decay(source, DECAY)
    train(source, steps)
    resumed = make(copies(params), ema_decay=built_with)
    resumed.load_state_dict(through_disk(source.state_dict()))
    assert_same(shown(resumed), shown(source))
    assert_same(train(resumed, 3), train(source, 3))
    assert_same(shown(resumed), shown(source))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, mmopt.AdamW])
def test_a_checkpoint_without_an_average_starts_it_afresh(kind):
    train(source := kind(make_params(SHAPES), 0.1), 2)
    train(optimizer := mmopt.AdamW(make_params(SHAPES), ema_decay=DECAY), 2)
    optimizer.load_state_dict(source.state_dict())
    assert_shows(optimizer, weights(optimizer))
    assert_shows(optimizer, mean_of(train(optimizer, 3)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_never_drops_the_average(tmp_path):
    def state_of(optimizer):
        return dict(
            zip(
                ("model_state_dict", "optim_state_dict"),
                get_state_dict(model, optimizer),
                strict=True,
            )
        )

    def loaded(decay):
        model.zero_grad()
        optimizer = mmopt.AdamW(model.parameters(), ema_decay=decay)
        dcp.load(state := state_of(optimizer), checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, **state)
        return optimizer

    model = nn.Linear(3, 2)
    history = train(source := mmopt.AdamW(model.parameters(), 0.1, ema_decay=DECAY), 3)
    dcp.save(state_of(source), checkpoint_id=tmp_path)
    assert_shows(loaded(0.5), mean_of(history))
    with pytest.raises(ValueError, match="pass ema_decay to the optimizer that loads it"):
        loaded(None)


@pytest.mark.filterwarnings("ignore:sync is on")
def test_the_members_of_a_stack_and_copies_of_them():
    stack, x = mmopt.Stack({name: nn.Linear(5, 3) for name in "abc"}), torch.randn(4, 5)
    optimizer, history = (
        mmopt.MultiModelOptimizer(stack, 0.1, ema_decay=DECAY, sync_frequency=2),
        [],
    )
    for _ in range(4):
        optimizer.zero_grad()
        stack(x).square().sum().backward()
        optimizer.step()
        history.append(weights(optimizer))
        before, mean = stack(x), [value.float() for value in mean_of(history)]
        with optimizer.ema_weights():
            expected = [x @ w.T + b for w, b in zip(mean[::2], mean[1::2], strict=True)]
            torch.testing.assert_close(stack(x), torch.stack(expected))
        assert torch.equal(stack(x), before)
    optimizer.copy_model("a", "c")
    assert_shows(optimizer, [*mean[:4], *mean[:2]])


@pytest.mark.parametrize("decay", [1.0, -0.1, "0.9", torch.nan])
def test_a_bad_decay_is_refused(decay):
    with pytest.raises((ValueError, TypeError), match="ema_decay must be"):
        mmopt.AdamW(make_params(SHAPES), ema_decay=decay)


def test_rows_without_a_sparse_gradient_are_averaged_too():
    table = nn.Embedding(6, 3, sparse=True)
    optimizer, history = mmopt.Adagrad(table.parameters(), 0.5, ema_decay=DECAY), []
    for row in range(3):
        optimizer.zero_grad()
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
        history.append(weights(optimizer))
    assert_shows(optimizer, mean_of(history))


def test_none_drops_the_average_of_a_frozen_tensor_too():
    train(optimizer := mmopt.AdamW(params := make_params(SHAPES), 0.1, ema_decay=DECAY), 3)
    params[0].requires_grad_(False).grad = None
    for decay in (None, DECAY):
        optimizer.param_groups[0]["ema_decay"] = decay
        optimizer.step()
    assert_same(shown(optimizer), weights(optimizer))


def test_an_average_is_not_spread_over_a_tensor_that_has_grown():
    train(optimizer := mmopt.AdamW(params := make_params([(1, 4)]), ema_decay=DECAY), 2)
    params[0].data = torch.zeros(3, 4)
    with pytest.raises(ValueError, match="has an average of shape"):
        shown(optimizer)
    assert not params[0].any()


def through_dcp(source, target, folder, **options):
    dcp.save(get_state_dict(*source)[1], checkpoint_id=folder)
    own, saved = get_state_dict(*target)
    dcp.load(saved, checkpoint_id=folder, **options)
    set_state_dict(*target, model_state_dict=own, optim_state_dict=saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "make", [lambda params: mmopt.AdamW(params, ema_decay=DECAY), mmopt.AdamWScheduleFree]
)
def test_dcp_cannot_drop_the_average_of_a_frozen_tensor(make, tmp_path):
    source, target = ((model := nn.Linear(3, 2), make(model.parameters())) for _ in range(2))
    train(source[1], 3)
    target[0].bias.requires_grad_(False)
    with pytest.raises(ValueError, match="load with those trainable"):
        through_dcp(source, target, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_average_that_starts_at_a_dcp_resume_leaves_out_the_initial_weights(tmp_path):
    model, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    train(stock := torch.optim.AdamW(model.parameters()), 2)
    optimizer = mmopt.AdamW(fresh.parameters(), ema_decay=DECAY)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    through_dcp((model, stock), (fresh, optimizer), tmp_path, planner=planner)
    fresh.load_state_dict(model.state_dict())
    assert_shows(optimizer, mean_of(train(optimizer, 2)))
    assert optimizer.state[fresh.bias]["step"] == 4


def with_batch_norm(make=lambda params, **options: mmopt.AdamW(params, 0.1, **options)):
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    model.register_buffer("positions", torch.arange(3).expand(2, -1))
    model(torch.randn(8, 5))
    train(optimizer := make(list(model.parameters()), ema_decay=DECAY), 3)
    return model, optimizer


def test_buffers_come_back_as_they_were():
    model, optimizer = with_batch_norm()
    before, mean = copy.deepcopy(model.state_dict()), model[1].running_mean
    with optimizer.ema_weights(model):
        torch.optim.swa_utils.update_bn([torch.randn(8, 5) + 3], model)
        assert not torch.equal(mean, before["1.running_mean"])
        model[1].running_var = torch.zeros(5)
    assert_same(model.state_dict(), before)
    assert model[1].running_mean is mean


@pytest.mark.parametrize("kind", ["one model", "wrapper"])
def test_ema_state_dict_is_a_copy_of_what_the_block_shows(kind):
    model, optimizer = with_batch_norm(MAKERS[kind])
    before, saved = copy.deepcopy(model.state_dict()), optimizer.ema_state_dict(model)
    with optimizer.ema_weights():
        assert_same(saved, model.state_dict())
        with pytest.raises(RuntimeError, match="ema_state_dict"):
            optimizer.state_dict()
    assert saved["0.weight"] is saved["2.weight"] and not saved["0.weight"].requires_grad
    averages = shown(optimizer)
    torch._foreach_zero_(list(saved.values()))
    assert_same([model.state_dict(), shown(optimizer)], [before, averages])
    with pytest.raises(ValueError, match="pass the model that it trains"):
        optimizer.ema_state_dict(copy.deepcopy(model))
