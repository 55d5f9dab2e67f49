"""Muon beside the iteration in float64, and beside torch's."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import (
    ADAM,
    backends_used,
    copies,
    give_grads,
    make_params,
    multi,
    params_of,
    run_beside_reference,
    through_disk,
)
from reference import Reference, assert_near, assert_same, muon, newton_schulz, snapshot, wide
from torch import nn

import mmopt
from mmopt.cli.tiny_gpt import TinyGPT
from mmopt.engine import matrices
from mmopt.rules.matrix import orthogonal
from mmopt.rules.muon import Iteration

SHAPES = [(9, 9), (5, 21), (21, 5), (5, 21), (1, 3), (48, 50)]
BIAS = {"*.p2": {"rule": "adamw"}}
PEERS = [(6, 15), (6, 15), (7,), (9, 8)]


@pytest.fixture
def exact(monkeypatch):
    """Products in float32 on any device, so that a slip cannot hide in their rounding."""
    monkeypatch.setattr(matrices, "product_dtype", lambda device, side: torch.float32)


@pytest.fixture
def batches(monkeypatch, exact):
    """The shape of each batch that has been orthogonalised."""
    seen = []

    def spy(batch, *arguments):
        seen.append(tuple(batch.shape))
        orthogonal.orthogonalise_(batch, *arguments)

    monkeypatch.setattr(matrices, "orthogonalise_", spy)
    return seen


def make(target, params=None, **options):
    params = make_params(SHAPES, target.device) if params is None else params
    return mmopt.Muon(params, **{"lr": 0.05} | options, backend=target.backend)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 7},
        {"clip_grad_norm": 1.0, "eps": 0.5, "adjust_lr_fn": "spectral_unclamped", "ns_steps": 0},
        {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 4, "weight_decay": 0},
    ],
)
def test_beside_float64(target, exact, options):
    run_beside_reference(optimizer := make(target, **options), rule=muon)
    assert backends_used(optimizer) == {target.backend}
    assert all(entries.keys() == {"momentum_buffer"} for entries in optimizer.state.values())


def test_the_gradients_stay_as_they_are(target):
    give_grads(params := params_of(optimizer := make(target, clip_grad_norm=0.1)))
    before = [param.grad.clone() for param in params]
    with torch.autocast(target.device, torch.bfloat16):
        optimizer.step()
    assert_same([param.grad for param in params], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(8, 96), (48, 48), (160, 40)], ids=str)
def test_at_most_twice_as_far_from_float64_as_torch(dtype, shape):
    """In each type that some device multiplies in."""
    ranks = torch.arange(1.0, min(shape) + 1)
    left, right = (torch.linalg.qr(torch.randn(side, len(ranks)))[0] for side in shape)
    decaying = 1 / ranks, ranks**-2, torch.exp(-10 * ranks / len(ranks))
    for spectrum in (ranks**0, *decaying, 1.0 * (ranks <= 1), (ranks <= 4) + 1e-3):
        grad = left * spectrum @ right.T
        found = []
        for kind in (mmopt.Muon, torch.optim.Muon):
            (param := torch.zeros(shape)).grad = grad.clone()
            with mock.patch.object(matrices, "product_dtype", return_value=dtype):
                kind([param], 1 / max(1, shape[0] / shape[1]) ** 0.5, momentum=0).step()
            found.append((param + newton_schulz(wide(grad))).norm())
        assert found[0] <= 2 * found[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("adjust", [None, "spectral_unclamped"])
def test_the_size_of_the_gradient_does_not_matter(target, monkeypatch, dtype, adjust):
    """Up to where its norm overflows float32, and then there is no update, as in torch."""
    monkeypatch.setattr(matrices, "product_dtype", lambda device, side: dtype)
    for shape in ((4, 24), (24, 4), (6, 6)):
        grad, params = torch.randn(shape), make_params([shape] * 4, target.device)
        for param, scale in zip(params, (1, 2.0**-50, 2.0**50, 2.0**100), strict=True):
            param.detach().zero_()
            param.grad = (scale * grad).to(target.device)
        make(target, params, eps=1e-30, adjust_lr_fn=adjust).step()
        assert params[0].abs().min() > 0
        assert_same(params[1:], [params[0], params[0], 0 * params[0]])


def test_the_type_of_the_products_follows_the_instructions(monkeypatch):
    cpu = torch.device("cpu")
    for has_them, expected in ((False, torch.float32), (True, torch.bfloat16)):
        monkeypatch.setattr(orthogonal, "_cpu_multiplies_bfloat16", lambda has=has_them: has)
        assert orthogonal.product_dtype(cpu, 768) == expected
        assert orthogonal.product_dtype(cpu, 8) == torch.float32


def arguments_for(batch, steps, dtype):
    iteration = Iteration((3.4445, -4.775, 2.0315), 1e-7, steps, 1)
    size = orthogonal.scratch_bytes(*batch.shape, iteration, dtype)
    return batch, iteration, dtype, torch.full((size,), 255, dtype=torch.uint8)


def nearly_rank_one(count, rows, columns):
    noise = 10 ** (-1 - 2 * torch.rand(count, 1, 1)) * torch.randn(count, rows, columns)
    return torch.randn(count, rows, 1) @ torch.randn(count, 1, columns) + noise


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps", [5, 8, 11, 40])
def test_the_iteration_is_bounded_for_any_number_of_steps(dtype, steps):
    orthogonal.orthogonalise_(*arguments_for(batch := nearly_rank_one(6000, 2, 16), steps, dtype))
    assert torch.linalg.matrix_norm(batch, 2).max() < 1.35


@pytest.fixture
def set_flag(request):
    """torch's flags are no real attributes, so monkeypatch cannot put them back."""

    def set_until_the_end(flags, name, value):
        request.addfinalizer(partial(setattr, flags, name, getattr(flags, name)))
        setattr(flags, name, value)

    return set_until_the_end


def test_the_iteration_is_bounded_where_float32_products_round_to_bfloat16(monkeypatch, set_flag):
    def rounded(product):
        def call(*operands, **options):
            left, right = (operand.bfloat16().float() for operand in operands[-2:])
            return product(*operands[:-2], left, right, **options)

        return call

    set_flag(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    for name in ("bmm", "baddbmm"):  # as on a CPU with AMX
        monkeypatch.setattr(torch, name, rounded(getattr(torch, name)))
    batch = nearly_rank_one(2000, 2, 16)
    orthogonal.orthogonalise_(*arguments_for(batch, 11, torch.float32))
    assert torch.linalg.matrix_norm(batch, 2).max() < 1.35


def test_no_sum_is_taken_in_float16(set_flag):
    assert orthogonal.product_dtype(torch.device("cuda"), 768) == torch.float16
    set_flag(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert orthogonal.product_dtype(torch.device("cuda"), 768) == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 8, 40), (3, 40, 8), (2, 24, 24)], ids=str)
def test_the_iteration_allocates_no_tensor(dtype, shape):
    arguments = arguments_for(torch.randn(shape), 5, dtype)
    with torch.profiler.profile(profile_memory=True) as profile:
        orthogonal.orthogonalise_(*arguments)
    assert max(event.cpu_memory_usage for event in profile.events()) <= 8  # a Python number


def test_layouts_and_more_axes(target, exact):
    def placed(*shape):
        return torch.randn(shape).to(target.device)

    last = placed(6, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    groups = [
        {"params": [placed(5, 12).T, placed(12, 10)[:, ::2], placed(12, 5).double()], "split": 3},
        {"params": [placed(6, 3, 2, 2), last, placed(6, 3, 4)], "extra_axes": "flatten"},
        {"params": [placed(2, 3, 4, 7), placed(4, 3, 7).transpose(0, 1)], "extra_axes": "batch"},
        {"params": [placed(3, 4, 7), last.clone()], "extra_axes": "batch", "split": 2},
    ]
    for group in groups:
        group["params"] = list(map(nn.Parameter, group["params"]))
    run_beside_reference(make(target, groups), steps=2, rule=muon)


def test_an_empty_matrix_and_a_gradient_of_zero(target):
    params = make_params([(0, 4), (3, 4)], target.device)
    before = copies(params)
    give_grads(params, scale=0)
    make(target, params, weight_decay=0).step()
    assert_same(params, before)


def test_one_shape_is_one_batch_across_groups_and_waves_are_bounded(target, batches, monkeypatch):
    def run():
        params = make_params([(4, 16), (3, 3)] * 5, target.device)
        batches.clear()
        groups = [{"params": params[:4], "lr": 0.01}, {"params": params[4:]}]
        run_beside_reference(optimizer := make(target, groups), steps=1, rule=muon)
        return optimizer._engine.plan.buffers

    run()
    assert batches == [(5, 4, 16), (5, 3, 3)]
    monkeypatch.setitem(matrices.SLAB_SIZES, target.device, 128)
    buffers = [len(memory) for (_, use), memory in run().items() if use == "buffer"]
    assert len(buffers) == 1 and buffers[0] <= 3 * matrices._ALIGNMENT + 4 * 128
    assert batches == [(2, 4, 16), (2, 4, 16), (1, 4, 16), (5, 3, 3)]


def test_matrices_without_a_gradient_are_left_alone(target, batches):
    params = make_params([(4, 6)] * 4 + [(3, 3)], target.device)

    def drop(step):
        for index in [(), (1, 3, 4), (0,)][step]:
            params[index].grad = None

    run_beside_reference(make(target, params), edit=drop, rule=muon)
    assert batches == [(4, 4, 6), (1, 3, 3), (3, 4, 6), (3, 4, 6), (1, 3, 3)]


def test_options_may_change_between_steps(target, exact):
    optimizer = make(target, make_params([(4, 12)], target.device), ns_coefficients=[3, -3, 1])
    group = optimizer.param_groups[0]
    edits = [{}, {"ns_steps": 2}, {"split": 2}, {"adjust_lr_fn": "match_rms_adamw"}, {"eps": 9.0}]

    def edit(step):
        if step < len(edits):
            group.update(edits[step])
        else:
            group["ns_coefficients"][0] = 2.5

    run_beside_reference(optimizer, len(edits) + 1, edit, rule=muon)
    for key, bad in {"ns_steps": 2.5, "split": 3, "adjust_lr_fn": "x", "extra_axes": "x"}.items():
        with mock.patch.dict(group, {key: bad}):
            before = snapshot(optimizer)
            with pytest.raises(ValueError, match=key):
                optimizer.step()
            assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "shape, options, message",
    [
        ((4,), {}, "only supports 2D.*muon_groups"),
        ((2, 3, 4), {}, "extra_axes='flatten' or 'batch'"),
        ((4, 4), {"split": 3}, "does not divide the 4 rows"),
        ((4, 4), {"ns_steps": 100}, "from 0 to 99"),
        ((4, 4), {"adjust_lr_fn": "rms"}, "must be one of"),
    ],
)
def test_what_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        mmopt.optim.Muon(make_params([shape]), **options)


def test_complex_matrices_are_refused():
    give_grads(params := make_params([(2, 2)], dtype=torch.complex64))
    with pytest.raises(RuntimeError, match="does not support complex"):
        mmopt.Muon(params).step()


def test_a_grad_scaler_skips_an_overflow_and_unscales_the_rest(target, exact):
    optimizer = make(target, clip_grad_norm=100.0, ema_decay=0.5)
    params, scaler = params_of(optimizer), torch.amp.GradScaler(target.device)
    reference = Reference(optimizer, muon)
    scaler.scale(torch.ones((), device=target.device))
    for overflow in (False, True, False):
        give_grads(params)
        reference.step(overflow=overflow)
        for param in params:
            param.grad *= scaler.get_scale()
        params[1].grad[0, 0] *= torch.inf if overflow else 1
        scaler.step(optimizer)
        scaler.update()
    reference.check()
    assert optimizer.skipped_steps == 1 and optimizer.state[params[0]]["ema_weight"] == 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_masters_and_the_average_follow_the_float32_run(target, dtype):
    narrow = make_params(SHAPES, target.device, dtype)
    full, history = copies(narrow, torch.float32), []
    kept = make(target, narrow, master_weights=True, state_dtype="float32", ema_decay=0.5)
    plain = make(target, full)
    for _ in range(2):
        give_grads(narrow, full)
        kept.step(), plain.step()
        history.append(wide(full[-1]))
    assert_same([p.detach() for p in narrow], [p.detach().to(dtype) for p in full])
    assert_near(kept.state[narrow[-1]]["ema"], (history[0] + 2 * history[1]) / 3)


def test_bfloat16_weights_take_steps_below_their_precision(target):
    """With one gradient throughout, only the count tells one step's noise from the next's."""
    param = nn.Parameter(torch.full((32, 64), 1.5, dtype=torch.bfloat16, device=target.device))
    param.grad = torch.zeros_like(param)
    optimizer = make(target, [param], lr=1e-4, weight_decay=1.0)
    for _ in range(20):
        optimizer.step()
    moved = 1.5 - param.detach().float()
    assert moved.mean().item() == pytest.approx(20 * 1.5e-4, rel=0.15) and moved.max() < 0.04
    assert optimizer.state[param]["step"] == 20


def test_the_momentum_stays_wide_under_8_bit_state(target):
    start = make_params([(48, 100)], target.device)
    runs = [make(target, copies(start), state_dtype=each) for each in ("int8", None)]
    give_grads(*map(params_of, runs))
    for run in runs:
        run.step()
    assert_same(*(run.state_dict()["state"] for run in runs))


def test_narrow_state_stays_near_and_resumes_to_the_bit(target):
    start, state_dtype = make_params([(48, 100)], target.device), "bfloat16"
    runs = [make(target, copies(start), state_dtype=each) for each in (state_dtype, None)]
    for step in range(3):
        if step == 2:
            runs.append(make(target, copies(params_of(runs[0])), state_dtype=state_dtype))
            runs[2].load_state_dict(through_disk(runs[0].state_dict()))
        give_grads(*map(params_of, runs))
        for run in runs:
            run.step()
    narrow, full, resumed = (params_of(run)[0].detach() for run in runs)
    assert runs[0].state[params_of(runs[0])[0]]["momentum_buffer"].itemsize < 4
    assert 0 < (narrow - full).norm() < 0.05 * (full - start[0]).norm()
    assert_same(resumed, narrow)


@pytest.mark.parametrize("kinds", [(mmopt.Muon, torch.optim.Muon), (torch.optim.Muon, mmopt.Muon)])
def test_checkpoints_go_both_ways_with_torch(kinds):
    first = kinds[0](params := make_params(SHAPES[:3]), 0.1, 0.2, 0.8, adjust_lr_fn="original")
    give_grads(params)
    first.step()
    start, second = copies(params), kinds[1](twins := copies(params))
    second.load_state_dict(through_disk(first.state_dict()))
    give_grads(params, twins)
    first.step(), second.step()
    for param, twin, before in zip(params, twins, start, strict=True):
        assert (param - twin).norm() < 0.05 * (param - before).norm()
        assert_near(
            second.state[twin]["momentum_buffer"], wide(first.state[param]["momentum_buffer"])
        )


@pytest.mark.filterwarnings("ignore:the gradient norm")
@pytest.mark.parametrize(
    "overrides", [BIAS, BIAS | {"b.p0": {"rule": "adamw"}, "c.p1": {"split": 2}}]
)
def test_a_population_shares_syncs_skips_and_averages(target, batches, overrides):
    models = [make_params(PEERS, target.device) for _ in range(3)]
    options = {"clip_grad_norm": 5.0, "sync_frequency": 2, "ema_decay": 0.0, **ADAM}
    optimizer = multi(models, target, rule="muon", overrides=overrides, **options)
    reference = Reference(optimizer, muon)
    for step in range(4):
        give_grads(params_of(optimizer))
        models[1][1].grad[0, 0] *= torch.nan if step in (1, 2) else 1
        models[2][0].grad = None if step == 3 else models[2][0].grad
        reference.step(), optimizer.step()
        reference.check()
        for param in params_of(optimizer):
            assert_near(optimizer.state[param]["ema"], wide(param))
    assert optimizer.state[models[0][0]]["ema_weight"].item() == pytest.approx(1)
    assert optimizer.skipped_steps["b"] == 2
    if overrides is BIAS:
        assert batches[:2] == [(6, 6, 15), (3, 9, 8)]
        assert backends_used(optimizer) == {target.backend}


@pytest.mark.parametrize("rule", [{"rule": "muon"}, {"rule": "lookahead", "base": "muon", "k": 2}])
def test_a_stack_steps_as_its_members_would(target, exact, rule):
    members = {
        name: nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 2)).to(target.device) for name in "abc"
    }
    stack = mmopt.Stack(copy.deepcopy(members))
    options = {
        **ADAM,
        **rule,
        "sharing_ratio": 0.2,
        "backend": target.backend,
    }
    stacked, apart = (mmopt.MultiModelOptimizer(each, **options) for each in (stack, members))
    for batch in torch.randn(3, 16, 4).to(target.device):
        stacked.zero_grad(), apart.zero_grad()
        stack(batch).square().sum().backward()
        for param, twin in zip(params_of(stacked), params_of(apart), strict=True):
            twin.grad = param.grad.clone()
        stacked.step(), apart.step()
    for param, twin in zip(params_of(stacked), params_of(apart), strict=True):
        assert_near(param, wide(twin))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_holds_the_step(target):
    rate = torch.tensor(0.1, device="cuda")
    params = make_params(SHAPES, "cuda")
    eager, graphed = (make(target, copies(params), lr=rate, clip_grad_norm=1.0) for _ in "ab")
    give_grads(params_of(eager), params_of(graphed))
    eager.step(), graphed.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        rate.mul_(0.5)
        eager.step(), graph.replay()
    assert_same(params_of(graphed), params_of(eager))


def sorted_names(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    groups = mmopt.muon_groups(model, **options)
    assert sorted(names[p] for group in groups for p in group["params"]) == sorted(names.values())
    return {
        (group["extra_axes"], group.get("split", 1)): [names[p] for p in group["params"]]
        for group in groups
        if group["rule"] == "muon"
    }


def test_muon_groups_of_a_gpt(exact):
    model = TinyGPT(width=16, layers=1)
    assert sorted_names(model, split={"*.attend.weight": 3}, adamw=["*.widen.*"]) == {
        ("flatten", 3): ["blocks.0.attend.weight"],
        ("flatten", 1): ["blocks.0.project.weight", "blocks.0.narrow.weight"],
    }
    optimizer = mmopt.Muon(mmopt.muon_groups(model), **ADAM, clip_grad_norm=1.0)
    assert optimizer.param_groups[0]["adjust_lr_fn"] == "match_rms_adamw"
    run_beside_reference(optimizer, rule=muon)
    with pytest.raises(ValueError, match="matches no parameter"):
        mmopt.muon_groups(model, split={"qkv": 3})
    with pytest.raises(TypeError, match="the model itself"):
        mmopt.muon_groups(model.parameters())


def test_muon_groups_know_the_kinds_of_layers():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(5, 4),
            "tied": nn.Linear(4, 5),
            "conv": nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)),
            "norm": nn.LayerNorm((3, 4)),
            "out": nn.Linear(4, 4),
            "late": nn.Linear(4, 4),
        }
    )
    model.adapters = nn.ModuleDict({"lora_embedding_A": nn.ParameterDict({"a": torch.ones(2, 3)})})
    model.tied.weight, model.get_output_embeddings = model.table.weight, lambda: model.out
    for name in ("experts", "pos_embed", "experts_bias"):
        model.register_parameter(name, nn.Parameter(torch.randn(2, 3, 4)))
    assert sorted_names(model) == {
        ("batch", 1): ["experts"],
        ("flatten", 1): ["conv.parametrizations.weight.original1", "late.weight"],
    }


def test_muon_groups_leave_out_what_acts_on_each_channel_alone():
    block = nn.Module()
    block.stem, block.grouped = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, groups=2)
    block.along_time = nn.Conv1d(8, 16, 4, groups=8)
    block.upsample = nn.ConvTranspose2d(8, 8, 3, groups=8)
    for name in ("A_log", "time_decay", "data_logits"):
        block.register_parameter(name, nn.Parameter(torch.rand(8, 4)))
    block.output = nn.Linear(8, 3)
    assert sorted_names(block) == {("flatten", 1): ["data_logits", "stem.weight", "grouped.weight"]}


def test_muon_groups_sort_every_member_of_a_stack_alike():
    stack = mmopt.Stack([nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)) for _ in range(2)])
    assert sorted_names(stack) == {("flatten", 1): ["0.0.weight", "1.0.weight"]}
    with_trunk = nn.Sequential(nn.Linear(3, 4), stack)
    assert sorted_names(with_trunk) == {
        ("flatten", 1): ["0.weight", "1.0.0.weight", "1.1.0.weight"]
    }
