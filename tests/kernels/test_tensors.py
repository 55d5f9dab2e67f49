"""Unusual tensors, and tensors that change between steps."""

import copy
import mmap
from functools import partial

import pytest
import torch
from helpers import (
    ADAM,
    backends_used,
    check_one_step,
    copies,
    give_grads,
    make_params,
    multi,
    population,
    run_beside_reference,
    through_disk,
)
from reference import assert_near, assert_same, snapshot, wide
from torch.nn import Parameter

import mmopt
from mmopt.engine import kernels
from mmopt.plan.layout import CHUNK, TILE

COUPLED = {"clip_grad_norm": 1.0, "sync_frequency": 1}


def adamw(params, target, **options):
    return mmopt.AdamW(params, backend=target.backend, **ADAM | options)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def test_a_dense_layout_common_to_all_stays_fused(target):
    models = [
        [Parameter(channels_last(torch.randn(2, 3, 4, 5, device=target.device)))] for _ in "ab"
    ]
    for model, strides in zip(models, [(4, 9, 1), (4, 4, 1)], strict=True):
        model.append(
            Parameter(torch.randn(12, device=target.device).as_strided((3, 1, 4), strides))
        )
    run_beside_reference(optimizer := multi(models, target, **COUPLED))
    assert backends_used(optimizer) == {target.backend}


def test_peers_of_different_layouts(target):
    a, b = (make_params([(2, 3, 4, 5), (7,)], target.device) for _ in "ab")
    a[0].data = channels_last(a[0].data)
    run_beside_reference(optimizer := multi([a, b], target, **COUPLED))
    assert backends_used(optimizer) == {target.backend, "torch"}


GRADIENTS = {
    "transposed": lambda g: g.T.contiguous().T,
    "strided": lambda g: torch.stack([g, g], -1)[..., 0],
    "expanded": lambda g: g[:1].expand_as(g),
    "negated lazily": lambda g: torch.complex(g, g).conj().imag,
}


@pytest.mark.parametrize("shape", [(4, 6), (1, 1)])
@pytest.mark.parametrize("layout", GRADIENTS)
def test_a_gradient_laid_out_unlike_its_parameter(target, layout, shape):
    (a, _), optimizer = population(target, [shape], count=2, **COUPLED)

    def edit(step):
        if step in (0, 4, 5):  # In between, the guard comes to expect the usual.
            a[0].grad = GRADIENTS[layout](a[0].grad)

    run_beside_reference(optimizer, steps=6, edit=edit)


def test_a_parameter_with_gaps(target):
    whole = torch.randn(5, 8, device=target.device)
    gaps = whole[:, 1::2].clone()
    run_beside_reference(
        adamw(
            [Parameter(whole[:, ::2]), *make_params([(3,)], target.device)],
            target,
            clip_grad_norm=1,
        )
    )
    assert torch.equal(whole[:, 1::2], gaps)


def test_an_expanded_parameter_raises_before_any_write(target):
    params = [Parameter(torch.zeros(1, device=target.device).expand(n)) for n in (1, 3)]
    give_grads(params)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0 is expanded"):
        adamw(params, target).step()
    assert not any(param.any() for param in params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offsets", [(1, 1, 1), (2, 0, 0), (0, 3, 0), (0, 0, 2), (4, 4, 4)])
def test_views_into_flat_buffers(target, offsets, dtype):
    size = TILE + 13
    buffers = [torch.rand(size + 16).to(target.device, dtype) for _ in offsets]
    originals = [buffer.clone() for buffer in buffers]
    param, grad, moment = (b[at : at + size] for b, at in zip(buffers, offsets, strict=True))
    param = Parameter(param)
    optimizer = adamw([param], target, clip_grad_norm=1)
    give_grads([param])
    optimizer.step()
    param.grad, optimizer.state[param]["exp_avg"] = grad, moment
    check_one_step(optimizer)
    assert backends_used(optimizer) == {target.backend}
    assert optimizer.state[param]["exp_avg"] is moment
    for buffer, original, at in zip(buffers, originals, offsets, strict=True):
        assert torch.equal(buffer[:at], original[:at])
        assert torch.equal(buffer[at + size :], original[at + size :])


def test_empty_and_scalar_tensors(target):
    _, optimizer = population(target, [(0,), (), (3, 0, 2), (5,), (), (0,)], count=2, **COUPLED)
    run_beside_reference(optimizer, steps=2)


def test_several_dtypes_in_a_bucket(target):
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for wider in ([], [torch.float64]):
        models = [make_params([(33,)], target.device, dtype) for dtype in dtypes + wider]
        optimizer = multi(models, target, clip_grad_norm=1.0)
        for _ in range(2):
            give_grads([model[0] for model in models])
            check_one_step(optimizer)
        assert backends_used(optimizer) == {"torch" if wider else target.backend}


@pytest.mark.parametrize(
    "grad_dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_dtype_of_its_own(target, dtype, grad_dtype):
    (param,) = make_params([(TILE + 3,)], target.device, dtype)
    optimizer = adamw([param], target, clip_grad_norm=1)
    param.grad_dtype = None
    for each in (dtype, grad_dtype):
        param.grad = torch.randn_like(param, dtype=each)
        check_one_step(optimizer)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam"])
def test_complex_parameters(target, name):
    ours = [Parameter(torch.randn(4, 3, dtype=torch.complex64, device=target.device))]
    theirs = copies(ours, torch.complex128)
    options = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = (
        getattr(mmopt, name)(ours, **options, backend=target.backend),
        getattr(torch.optim, name)(theirs, **options),
    )
    for _ in range(7):
        give_grads(ours, theirs)
        ours[0].grad, theirs[0].grad = ours[0].grad.conj(), theirs[0].grad.conj().resolve_conj()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(ours[0], wide(theirs[0]))


def sparse_grad(param):
    rows = torch.tensor([[1, 4, 1]], device=param.device)
    return torch.sparse_coo_tensor(
        rows, torch.randn_like(param[:3]), param.shape, check_invariants=True
    )


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sparse_gradients_under_sgd(target, momentum):
    ours = make_params([(6, 3), (5,)], target.device)
    theirs = copies(ours, torch.float64)
    optimizers = (
        mmopt.SGD(ours, 0.1, momentum, backend=target.backend),
        torch.optim.SGD(theirs, 0.1, momentum),
    )
    for step in range(4):
        give_grads(ours, theirs)
        if step in (1, 2):
            ours[0].grad = sparse_grad(ours[0])
            theirs[0].grad = ours[0].grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(ours[0], wide(theirs[0]))


@pytest.mark.parametrize("steps_before", [0, 1])
def test_sparse_gradients_under_adam_raise(target, steps_before):
    params = make_params([(5,), (6, 3)], target.device)
    run_beside_reference(optimizer := adamw(params, target), steps_before)
    before = snapshot(optimizer)
    give_grads(params)
    params[1].grad = sparse_grad(params[1])
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 .* does not support sparse"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_tensor_listed_twice_is_updated_once(target):
    params = make_params([(5,)], target.device)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = adamw(params * 2, target)
    run_beside_reference(optimizer)


def test_parameters_that_share_memory_are_updated_in_turn(target):
    whole = torch.zeros(9, device=target.device)
    params = [Parameter(whole[:6]), Parameter(whole[3:])]
    for param in params:
        param.grad = torch.ones_like(param)
    (optimizer := mmopt.SGD(params, lr=1, backend=target.backend)).step()
    assert whole.tolist() == [-1] * 3 + [-2] * 3 + [-1] * 3
    assert backends_used(optimizer) == {"torch"}


def test_a_tensor_subclass(target):
    class Tagged(Parameter):
        pass

    class Watched(torch.Tensor):
        """Has a __torch_function__, as every subclass of Tensor but Parameter's does."""

    params = [Tagged(torch.randn(4, device=target.device))]
    run_beside_reference(optimizer := adamw(params, target, clip_grad_norm=1))
    assert backends_used(optimizer) == {target.backend}
    params.append(Watched._make_subclass(Watched, torch.randn(4, device=target.device), True))
    run_beside_reference(optimizer := adamw(params, target, clip_grad_norm=1))
    assert backends_used(optimizer) == {target.backend, "torch"}


def swap_data(tensor, new=None):
    old = tensor.data
    tensor.data = old.clone() if new is None else new
    return old


def replace(entries, key, value):
    old, entries[key] = entries[key], value
    return old


CHANGES = {
    "parameter's data": lambda o, p: swap_data(p),
    "parameter's layout": lambda o, p: swap_data(p, p.data.T.contiguous().T),
    "parameter's dtype": lambda o, p: swap_data(p, p.data.double()),
    "parameter to 16 bits": lambda o, p: swap_data(p, p.data.bfloat16()),
    "state's data": lambda o, p: swap_data(o.state[p]["exp_avg_sq"]),
    "state entry": lambda o, p: replace(o.state[p], "exp_avg", torch.randn_like(p)),
    "state layout": lambda o, p: replace(
        o.state[p], "exp_avg", torch.randn_like(p).T.contiguous().T
    ),
    "count to an int": lambda o, p: replace(o.state[p], "step", 40),
    "count to a CPU tensor": lambda o, p: replace(o.state[p], "step", torch.tensor(7)),
    "count in place": lambda o, p: o.state[p]["step"].fill_(9).clone(),
    "state deleted": lambda o, p: o.state.pop(p)["exp_avg"],
    "parameter swapped": lambda o, p: replace(o.param_groups[0]["params"], 0, *copies([p])),
    "amsgrad on": lambda o, p: o.param_groups[0].update(amsgrad=True),
    "group added": lambda o, p: o.add_param_group({"params": copies([p]), "betas": (0.3, 0.4)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_uses_live_values(target, change):
    params = make_params([(4, 6), (5,)], target.device)
    run_beside_reference(optimizer := adamw(params, target, clip_grad_norm=1), steps=3)
    old = CHANGES[change](optimizer, params[0])
    kept = None if old is None else old.detach().clone()
    for group in optimizer.param_groups:
        give_grads(group["params"])
    check_one_step(optimizer)
    assert old is None or torch.equal(old, kept)


DAMAGE = {
    "has shape": lambda state, p: state.update(exp_avg=p.data[:2].clone()),
    "is torch.int64": lambda state, p: state.update(exp_avg=p.data.long()),
    "'exp_avg_sq' .* is missing": lambda state, p: state.pop("exp_avg_sq"),
    "'step' .* is missing": lambda state, p: state.pop("step"),
    "one number is needed": lambda state, p: state.update(step="three"),
    "storage freed": lambda state, p: state["exp_avg"].untyped_storage().resize_(0),
    "gradient .* has shape": lambda state, p: setattr(p.grad, "data", p.data[:2].clone()),
    "parameter 1 .* has shape": lambda state, p: swap_data(p, p.data[:2].clone()),
}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("message", DAMAGE)
def test_bad_state_raises_before_any_write(target, message, steps):
    first, last = params = make_params([(4,), (5,)], target.device)
    run_beside_reference(optimizer := adamw(params, target), steps)
    DAMAGE[message](optimizer.state[last], last)
    watched = [first, last, *optimizer.state[first].values()]
    before = [tensor.detach().clone() for tensor in watched]
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_same([tensor.detach() for tensor in watched], before)


def test_backward_through_an_old_graph_raises(target):
    (a, b), optimizer = population(target, [(3,)], count=2, sync_frequency=1)
    give_grads(a)  # b moves by sync alone
    graphs = [(model[0] * model[0]).sum() for model in (a, b)]
    optimizer.step()
    for graph in graphs:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            graph.backward()


def test_versions_follow_a_rate_that_was_zero_for_a_while(target):
    optimizer = adamw(params := make_params([(3,)], target.device), target, lr=0.0)
    run_beside_reference(optimizer)
    graph = (params[0] * params[0]).sum()
    optimizer.param_groups[0]["lr"] = 0.1
    check_one_step(optimizer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        graph.backward()


def test_empty_tensors_that_take_turns_keep_their_own_counts(target):
    optimizer = adamw(params := make_params([(0,), (0,), (3,)], target.device), target)
    for step in range(10):
        give_grads(params)
        params[step < 2 or step >= 7].grad = None
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [5, 5, 10]


def test_offsets_beyond_32_bits(target, monkeypatch):
    """Runs only the last chunk of an enormous tensor, whose other pages are never touched."""
    if target.backend == "torch" or target.device != "cpu":
        pytest.skip("for kernels on host memory; test_limits.py steps a whole such tensor")
    skipped, tail = 2**32 + CHUNK, TILE + 5
    all_tiles = kernels._tiles

    def only_the_tail(owners, counts):
        tiles, starts = all_tiles(owners, counts)
        return tiles[-2:].copy(), starts

    def enormous():
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        return torch.frombuffer(
            mmap.mmap(-1, 4 * (skipped + tail), flags=flags), dtype=torch.float32
        )

    monkeypatch.setattr(kernels, "_tiles", only_the_tail)
    param = Parameter(enormous())
    param.grad = enormous()
    param.grad[skipped:] = 2
    mmopt.SGD([param], lr=1, clip_grad_norm=tail**0.5, backend=target.backend).step()
    assert_near(param[skipped:], torch.full((tail,), -1.0).double())
    assert not param[: 2 * CHUNK].any()


def free(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize("kind", ["lazy", "meta"])
def test_an_idle_parameter_may_have_no_values_yet(target, kind, ema_decay):
    (param,) = make_params([(5,)], target.device)
    lazy = torch.nn.UninitializedParameter(device=target.device)
    idle = lazy if kind == "lazy" else Parameter(torch.empty(3, device="meta"))
    optimizer = adamw([idle, param], target, clip_grad_norm=1, ema_decay=ema_decay)
    alone = adamw(twins := copies([param]), target, clip_grad_norm=1, ema_decay=ema_decay)
    for _ in range(2):
        give_grads([param], twins)
        optimizer.step()
        alone.step()
    assert_same([param, optimizer.state[param]], [*twins, alone.state[twins[0]]])
    assert not optimizer.state.get(idle)
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    if kind == "lazy":
        idle.materialize((3,))
        idle.data.fill_(1)
    else:
        torch.utils.swap_tensors(idle, Parameter(torch.ones(3, device=target.device)))
    give_grads([idle, param])
    check_one_step(optimizer)


@pytest.mark.parametrize("ema_decay", [None, 0.9])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("kind", ["freed", "emptied"])
def test_an_idle_parameter_may_be_offloaded(target, kind, steps_before, ema_decay):
    idle, param = params = make_params([(3,), (5,)], target.device)
    optimizer = adamw(params, target, clip_grad_norm=1, ema_decay=ema_decay)
    run_beside_reference(optimizer, steps_before)
    values, state = idle.detach().clone(), copy.deepcopy(optimizer.state.get(idle, {}))
    idle.grad = None
    free(idle) if kind == "freed" else swap_data(idle, idle.new_empty(0))
    for _ in range(2):
        give_grads([param])
        optimizer.step()
    assert optimizer.state[param]["step"] == steps_before + 2
    assert_same(optimizer.state.get(idle, {}), state)
    idle.data = values
    run_beside_reference(optimizer, steps=1)


def test_a_freed_peer_raises_only_when_a_sync_needs_it(target):
    (a, b), optimizer = population(target, [(5,)], count=2, sync_frequency=3)
    run_beside_reference(optimizer, steps=1)
    b[0].grad = None
    free(b[0])
    optimizer.step()
    before = a[0].detach().clone()
    with pytest.raises(RuntimeError, match=r"'b\.p0' has had its storage freed"):
        optimizer.step()
    assert (optimizer.step_count, torch.equal(a[0], before)) == (2, True)


@pytest.mark.parametrize("bytes_left", [0, 4 * 19])
@pytest.mark.parametrize("calls", [0, 1, 4])
@pytest.mark.parametrize("kind", ["step", "clip", "window"])
@pytest.mark.parametrize("offset", [0, 16])
def test_a_gradient_whose_buffer_was_freed_or_shrunk_raises(
    target, offset, kind, calls, bytes_left
):
    first, last = params = make_params([(4,), (20,)], target.device)
    call = multi([params], target, gradient_accumulation_steps=1 + 2 * (kind == "window")).step
    if kind == "clip":
        call = partial(mmopt.clip_grad_norm_, params, 0.1, backend=target.backend)
    view = torch.ones(64, device=target.device)[offset : offset + 20]
    for _ in range(calls):
        last.grad = view
        call()
    first.grad, last.grad = torch.ones_like(first), view
    view.untyped_storage().resize_(bytes_left)
    before = [tensor.detach().clone() for tensor in (first, first.grad, last)]
    with pytest.raises(RuntimeError, match=r"gradient of .* storage freed"):
        call()
    assert_same([first.detach(), first.grad, last.detach()], before)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_count_in_shared_memory_stays_shared(target, dtype, shape):
    if target.device != "cpu":
        pytest.skip("only host memory is shared between processes")
    params = make_params([(4,)])
    count = torch.zeros(shape, dtype=dtype).share_memory_()
    moments = {key: torch.zeros(4).share_memory_() for key in ("exp_avg", "exp_avg_sq")}
    workers = [adamw(params, target) for _ in range(2)]
    for optimizer in workers:
        optimizer.state[params[0]].update(moments, step=count)
    for optimizer in workers * 2:
        run_beside_reference(optimizer, steps=1)
        assert optimizer.state[params[0]]["step"] is count
    assert count.item() == 4


@pytest.mark.parametrize("is_population", [False, True])
def test_a_new_or_moved_tensor_keeps_the_plan(target, is_population):
    a, b = (make_params([(4, 6), (5,), (3,)], target.device) for _ in "ab")
    optimizer = multi([a, b], target, **COUPLED) if is_population else adamw(a + b, target)
    give_grads(a[:1])
    check_one_step(optimizer)
    plan = optimizer._engine.plan
    for change in (
        lambda: give_grads(a[1:] + b[:1]),
        lambda: swap_data(a[0]),
        lambda: swap_data(optimizer.state[a[1]]["exp_avg"]),
        lambda: optimizer.state.pop(a[2]),
        lambda: give_grads(b),
    ):
        change()
        check_one_step(optimizer)
        assert optimizer._engine.plan is plan


def test_peers_follow_their_names_when_a_group_is_reordered(target):
    _, optimizer = population(target, [(5,), (5,)], count=2, **COUPLED)
    run_beside_reference(optimizer, steps=1)
    for key in ("params", "param_names"):
        optimizer.param_groups[0][key].reverse()
    run_beside_reference(optimizer, steps=1)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("adamw", "ema_decay", 999),
        ("adamw", "ema_decay", -1.0),
        ("adamw", "betas", (1.0, 0.999)),
        ("adamw", "betas", (0.9, 99.9)),
        ("adamw", "lr", float("inf")),
        ("adamw", "eps", torch.tensor(-1.0)),
        ("ranger", "k", 2.5),
        ("adamp", "betas", (0.9, 1.5)),
    ],
)
def test_an_option_that_is_edited_out_of_its_range_raises(target, name, key, value):
    give_grads(params := make_params([(4, 3)], target.device))
    (optimizer := mmopt.create(name, params, ema_decay=0.9, backend=target.backend)).step()
    before, (group,) = snapshot(optimizer), optimizer.param_groups
    group[key], old = value, group[key]
    with pytest.raises(ValueError, match=f"{key}.* must be"):
        optimizer.step()
    group[key] = old
    assert_same(snapshot(optimizer), before)


def test_state_is_widened_when_a_momentum_is_raised_beyond_8_bits(target):
    give_grads(params := make_params([(4096,)], target.device))
    (optimizer := adamw(params, target, state_dtype="int8")).step()
    for beta, dtype in ((0.95, torch.uint8), (0.999, torch.float32), (0.9, torch.uint8)):
        optimizer.param_groups[0]["betas"] = (beta, 0.999)
        optimizer.step()
        assert optimizer.state[params[0]]["exp_avg"].dtype == dtype


def test_tensors_that_are_frozen_by_turns_keep_the_plan(target):
    optimizer, plans = adamw(params := make_params([(4,), (5,)], target.device), target), []
    for step in range(5):
        for index, param in enumerate(params):
            param.requires_grad_(index == step % 2)
        run_beside_reference(optimizer, steps=1)
        plans.append(optimizer._engine.plan)
    assert len(set(plans[1:])) == 1
