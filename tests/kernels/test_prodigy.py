"""Prodigy beside prodigyopt in float64, on a problem where `d` has to grow."""

import copy

import pytest
import torch
from helpers import copies, make_params, multi, named, params_of, through_disk
from reference import assert_same, snapshot, wide

import mmopt

prodigyopt = pytest.importorskip("prodigyopt")
SHAPES = [(3, 700), (7,), (), (4, 5)]
D0 = 1e-3
ESTIMATE = ("d", "d_max", "d_hat", "d_numerator", "d_denom", "k")


def pull(params, *twins):
    """Gradients toward weights of 1, with noise."""
    for param, *others in zip(params, *twins, strict=True):
        grad = (wide(param) - 1 + 0.3 * torch.randn(param.shape)).to(param.dtype)
        for tensor in (param, *others):
            tensor.grad = grad.to(tensor, copy=True)


def close(actual, expected, tolerance=2e-4):
    """A weight's distance from its start, on which `d` depends, has fewer digits than it has."""
    expected = torch.as_tensor(expected, dtype=torch.float64).flatten()
    assert (wide(actual).flatten() - expected).norm() <= tolerance * expected.norm()


def pair(target, groups=lambda params: params, shapes=SHAPES, ours=None, **options):
    params, options = make_params(shapes, target.device), {"d0": D0} | options
    peer = prodigyopt.Prodigy(groups(copies(params, torch.float64, "cpu")), **options)
    return mmopt.Prodigy(groups(params), **options, **ours or {}, backend=target.backend), peer


def run(optimizer, peer, steps=8, edit=lambda step, params: None):
    for step in range(steps):
        pull(params_of(optimizer), params_of(peer))
        for each in (optimizer, peer):
            edit(step, params_of(each))
            each.step()


def check(groups, state, peer):
    for group in groups:
        for key in ESTIMATE:
            close(group[key], peer.param_groups[0][key])
    assert groups[0]["d"] > 2 * D0
    params = [param for group in groups for param in group["params"]]
    for param, twin in zip(params, params_of(peer), strict=True):
        close(param, twin.detach())
        for key in peer.state[twin].keys() - {"p0", "step"}:
            close(state[param][key], peer.state[twin][key], 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "d_coef": 8, "eps": 0.1},
        {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "lr": 0.7},
        {"betas": (0, 0.9), "beta3": 0.5, "growth_rate": 1.2, "eps": 0.1},
    ],
)
def test_beside_prodigyopt(target, options):
    optimizer, peer = pair(target, **options)
    run(optimizer, peer)
    check(optimizer.param_groups, optimizer.state, peer)
    assert optimizer.backends_used == {target.backend}
    assert optimizer.state[params_of(optimizer)[0]].keys() == {
        *("step", "s", "p0", "exp_avg", "exp_avg_sq")
    }


def test_gradients_that_are_missing_late_or_zero(target):
    def edit(step, params):
        for index, param in enumerate(params):
            if step == 3 or index % 2 == step % 2 or (index == 1 and step < 6):
                param.grad = None
            elif step == 0:
                param.grad.zero_()

    optimizer, peer = pair(target, shapes=[(30,)] * 4, weight_decay=0.1)
    run(optimizer, peer, 14, edit)
    check(optimizer.param_groups, optimizer.state, peer)


def test_groups_that_are_empty_at_rest_or_added_later(target):
    def groups(params):
        resting = {"params": params[2:], "lr": 0}
        return [{"params": []}, {"params": params[:2], "weight_decay": 0.1, "eps": 0.1}, resting]

    optimizer, peer = pair(target, groups)
    assert optimizer.param_groups[0]["d"] == D0
    before = copies(params_of(optimizer)[2:])
    run(optimizer, peer, 5)
    optimizer.add_param_group({"params": (late := make_params([(9,)], target.device))})
    peer.add_param_group({"params": copies(late, torch.float64, "cpu")})
    run(optimizer, peer, 3)
    check(optimizer.param_groups, optimizer.state, peer)
    assert_same(params_of(optimizer)[2:4], before)


def test_a_warm_up_from_zero_and_an_edited_d(target):
    optimizer, peer = pair(target, safeguard_warmup=True)
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda n: n / 4) for o in (optimizer, peer)]
    for step in range(8):
        run(optimizer, peer, 1)
        for schedule in schedules:
            schedule.step()
            if step == 3:
                schedule.optimizer.param_groups[0].update(d=0.05, d_max=0.05)
    check(optimizer.param_groups, optimizer.state, peer)


def test_a_clip_and_skipped_steps(target):
    optimizer, peer = pair(target, ours={"clip_grad_norm": 3.0})
    params, twins = params_of(optimizer), params_of(peer)
    for step in range(10):
        pull(params, twins)
        torch._foreach_mul_([param.grad for param in params], 64)
        optimizer.grad_scale = torch.full((), 64.0, device=target.device)
        optimizer.found_inf = torch.full((), float(step in (0, 4)), device=target.device)
        if step in (0, 4):
            params[1].grad.fill_(torch.inf)
        else:
            torch.nn.utils.clip_grad_norm_(twins, 3.0)
            peer.step()
        optimizer.step()
    check(optimizer.param_groups, optimizer.state, peer)


def test_a_gradient_that_is_not_finite_shows_in_the_weights_and_spares_d(target):
    optimizer, peer = pair(target)
    run(optimizer, peer, 5)
    before = float(optimizer.param_groups[0]["d"])
    run(optimizer, peer, 2, lambda step, params: params[1].grad.fill_(torch.nan))
    assert optimizer.param_groups[0]["d"] == before
    assert [bool(p.isnan().any()) for p in params_of(optimizer)] == [False, True, False, False]


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0.999)])
def test_it_takes_a_checkpoint_of_prodigyopt(target, betas):
    optimizer, peer = pair(target, betas=betas)
    params_of(peer)[3].detach().zero_()  # As LoRA starts, for which one 0 is saved.
    for _ in range(5):
        pull(params_of(peer))
        peer.step()
    for param, twin in zip(params_of(optimizer), params_of(peer), strict=True):
        param.detach().copy_(twin)
    optimizer.load_state_dict(through_disk(peer.state_dict()))
    run(optimizer, peer, 3)
    check(optimizer.param_groups, optimizer.state, peer)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_it_resumes_to_the_same_bits(target, state_dtype):
    def make(params):
        groups = [{"params": params[:1]}, {"params": params[1:]}]
        return mmopt.Prodigy(groups, d0=1e-2, state_dtype=state_dtype, backend=target.backend)

    optimizer = make(make_params([(4096,), (5,)], target.device, torch.bfloat16))
    for _ in range(3):
        pull(params_of(optimizer))
        optimizer.step()
    saved, twin = optimizer.state_dict(), copy.deepcopy(optimizer)
    d = saved["param_groups"][1]["d"]
    (resumed := make(copies(params_of(optimizer)))).load_state_dict(through_disk(saved))
    for _ in range(2):
        pull(*map(params_of, (optimizer, resumed, twin)))
        optimizer.step(), resumed.step(), twin.step()
    assert_same([snapshot(resumed), snapshot(twin)], [snapshot(optimizer)] * 2)
    assert type(d) is float and d < optimizer.param_groups[1]["d"]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"state_dtype": "int8"}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "int8"}),
        (torch.float16, {}),
    ],
    ids=str,
)
def test_narrow_storage_finds_the_same_step_size_from_the_default_start(target, dtype, options):
    if target.emulated:
        pytest.skip("too many steps for an emulated GPU")
    params = [torch.nn.Parameter((0.02 * torch.randn(200_000)).to(target.device, dtype))]
    peer = prodigyopt.Prodigy(copies(params, torch.float64, "cpu"))
    optimizer = mmopt.Prodigy(params, **options, backend=target.backend)
    for _ in range(40):
        for each in (optimizer, peer):
            pull(params_of(each))
            each.step()
    assert optimizer.param_groups[0]["d"].item() == pytest.approx(peer.param_groups[0]["d"], 0.2)
    coded = {key for key, value in optimizer.state[params[0]].items() if value.dtype == torch.uint8}
    assert coded == ({"exp_avg", "exp_avg_sq"} if "state_dtype" in options else set())


def test_beside_a_rule_that_has_sums_of_its_own(target):
    optimizer, peer = pair(target)
    other = mmopt.Lamb(make_params([(40,)], target.device), 0.1, backend=target.backend)
    twins = copies(params_of(other))
    optimizer.add_param_group({"params": twins, "rule": "lamb", "lr": 0.1})
    for _ in range(8):
        pull(params_of(optimizer), params_of(peer) + params_of(other))
        optimizer.step(), peer.step(), other.step()
    check(optimizer.param_groups[:1], optimizer.state, peer)
    assert_same(twins, params_of(other))
    assert "d" not in optimizer.param_groups[1]


@pytest.mark.parametrize("ratio", [0, 0.25])
def test_each_model_of_a_population_has_its_own_estimate(target, ratio):
    models = [make_params(SHAPES, target.device) for _ in "ab"]
    coefs = [1.0, 2.0]
    peers = [
        prodigyopt.Prodigy(copies(model, torch.float64, "cpu"), d0=D0, d_coef=coef)
        for model, coef in zip(models, coefs, strict=True)
    ]
    optimizer = multi(models, target, rule="prodigy", d0=D0, d_coef=coefs, sharing_ratio=ratio)
    for step in range(8):
        for model, peer in zip(models, peers, strict=True):
            pull(model, params_of(peer))
        (optimizer.pause_model if step == 4 else optimizer.resume_model)("b")
        for twins in zip(*map(params_of, peers), strict=True) if step != 4 else ():
            mean = sum(twin.grad for twin in twins) / 2
            for twin in twins:
                twin.grad.lerp_(mean, ratio)
        for each in (optimizer, *peers[: 1 if step == 4 else 2]):
            each.step()
    for name, peer in zip("ab", peers, strict=True):
        check(optimizer.model_param_groups[name], optimizer.state, peer)


def test_the_estimate_is_copied_with_a_model_and_leaves_with_it(target):
    models = [make_params(SHAPES, target.device) for _ in "ab"]
    optimizer = multi(models, target, rule="prodigy", d0=D0, sharing_ratio=0)
    for step in range(6):
        pull(*models) if step > 3 else pull(params_of(optimizer))
        optimizer.step()
        if step == 3:
            optimizer.copy_model("a", "b")
    assert_same(*models)
    optimizer.remove_model("b")
    optimizer.add_model("b", named(models[1]))
    assert optimizer.param_groups[1]["d"] == D0 < optimizer.param_groups[0]["d"]


def test_what_it_cannot_honour_is_refused():
    pull(params := make_params([(30,), (30,)]))
    with pytest.raises(ValueError, match=r"slice_p must be 1.*state_dtype"):
        mmopt.Prodigy(params, slice_p=11)
    with pytest.raises(ValueError, match="leave out fsdp_in_use"):
        mmopt.Prodigy(params, fsdp_in_use=True)
    (sliced := prodigyopt.Prodigy(params, slice_p=11)).step()
    with pytest.raises(ValueError, match="slice_p"):
        mmopt.Prodigy(params).load_state_dict(sliced.state_dict())
    del (saved := mmopt.Prodigy(params).state_dict())["param_groups"][0]["d"]
    with pytest.raises(ValueError, match=r"lacks \['d'\]"):
        mmopt.Prodigy(params).load_state_dict(saved)
    optimizer = mmopt.Prodigy([{"params": params[:1]}, {"params": params[1:], "d_coef": 2}])
    with pytest.raises(ValueError, match="cannot differ in d_coef"):
        optimizer.step()
    assert not optimizer.state
