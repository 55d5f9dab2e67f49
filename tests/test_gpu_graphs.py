"""Steps captured in CUDA graphs."""

import gc
import weakref

import pytest
import torch
from helpers import copies, give_grads, make_params, multi, params_of
from reference import assert_near, assert_same, snapshot, wide

import mmopt

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
SHAPES = [(50, 100), (3,)]


def captured(call):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


def warm_twins(make, count=2):
    """Two equal optimizers over `count` lists of parameters, after one step."""
    models = [make_params(SHAPES, "cuda") for _ in range(count)]
    optimizers = make(models), make([copies(model) for model in models])
    give_grads(*map(params_of, optimizers))
    for optimizer in optimizers:
        optimizer.step()
    return optimizers


def drop_ins(target, name="adamw", **options):
    options |= {"clip_grad_norm": 1.0, "backend": target.backend}
    return warm_twins(lambda models: mmopt.create(name, *models, **options), 1)


def step_both(eager, graphed, step):
    """The new gradients go where the graph reads them."""
    give_grads(params_of(eager))
    for param, source in zip(params_of(graphed), params_of(eager), strict=True):
        param.grad.copy_(source.grad)
    eager.step()
    step()


@pytest.mark.parametrize("name", ["adamw", "lamb", "sgd", "adamp", "prodigy"])
def test_replays_count_and_follow_a_tensor_rate(target, name):
    rate = torch.tensor(0.1, device="cuda")
    eager, graphed = drop_ins(target, name, lr=rate)
    graph = captured(graphed.step)
    for _ in range(3):
        rate.mul_(0.5)
        step_both(eager, graphed, graph.replay)
    assert_same(snapshot(graphed), snapshot(eager))
    assert_same(graphed.grad_norm, eager.grad_norm)


def test_replays_round_code_and_average_as_eager_steps_do(target):
    def make(models):
        params = copies(*models, torch.bfloat16)
        return mmopt.AdamW(params, 0.1, state_dtype="int8", ema_decay=0.9, backend=target.backend)

    eager, graphed = warm_twins(make, 1)
    graph = captured(graphed.step)
    for _ in range(3):
        step_both(eager, graphed, graph.replay)
    assert_same(snapshot(graphed), snapshot(eager))


def test_replays_follow_a_scaler_that_was_first_seen_under_capture(target):
    eager, graphed = drop_ins(target)
    scale, found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")
    for optimizer in (eager, graphed):
        optimizer.grad_scale, optimizer.found_inf = scale, found_inf
    graph = captured(graphed.step)
    for step, call in enumerate([graphed.step, graph.replay, graph.replay, graph.replay]):
        scale.mul_(16), found_inf.fill_(step == 2)
        step_both(eager, graphed, call)
    assert_same(snapshot(graphed), snapshot(eager))
    assert graphed.state[params_of(graphed)[0]]["step"] == 4


def test_graphs_and_eager_steps_take_turns_each_with_its_own_options(target):
    eager, graphed = drop_ins(target)
    calls = {0.3: graphed.step}
    for lr in (0.1, 0.2):
        graphed.param_groups[0]["lr"] = lr
        calls[lr] = captured(graphed.step).replay
    graphed.param_groups[0]["lr"] = 0.3
    for lr in (0.2, 0.3, 0.1, 0.2, 0.3):
        eager.param_groups[0]["lr"] = lr
        step_both(eager, graphed, calls[lr])
    assert_same(snapshot(graphed), snapshot(eager))


def test_a_graph_outlives_the_plan_that_it_was_captured_with(target):
    eager, graphed = drop_ins(target)
    graph = captured(graphed.step)
    added = make_params([(7,)], "cuda")
    graphed.add_param_group({"params": added})
    added[0].grad = torch.zeros_like(added[0])
    for _ in range(2):
        eager.step(), graphed.step()
    graphed.param_groups.pop()
    gc.collect()
    litter = [torch.zeros(128, device="cuda") for _ in range(200)]
    step_both(eager, graphed, graph.replay)
    for param, expected in zip(params_of(graphed), params_of(eager), strict=True):
        assert_near(param, wide(expected))
    assert not torch.cat(litter).any()


def test_state_that_is_dropped_stays_alive_until_the_graphs_are_released(target):
    _, graphed = drop_ins(target)
    graph = captured(graphed.step)
    moment = weakref.ref(graphed.state[params_of(graphed)[0]]["exp_avg"])
    graphed.state.clear()
    litter = [torch.zeros(SHAPES[0], device="cuda") for _ in range(20)]
    graph.replay()
    assert moment() is not None
    assert not torch.cat(litter).any()
    graphed.release_graphs()
    assert moment() is None


@pytest.mark.parametrize("changes", [False, True])
def test_capturing_again_and_again_takes_no_more_memory(target, changes):
    (_, graphed), taken = drop_ins(target), []
    for count in range(1, 9):
        if changes:
            graphed.release_graphs()
            graphed.param_groups[0]["lr"] = 0.1 / count
        captured(graphed.step).replay()
        gc.collect()
        pinned = torch.cuda.host_memory_stats()["allocations.current"]
        taken.append((pinned, torch.cuda.memory_allocated()))
    assert taken[-1] == taken[1]


def test_an_optimizer_that_is_freed_during_a_capture_does_no_harm(target):
    eager, graphed = drop_ins(target)
    doomed = list(drop_ins(target))
    graph = captured(lambda: (doomed.clear(), gc.collect(), graphed.step()))
    for call in (graph.replay, graphed.step, graph.replay):
        step_both(eager, graphed, call)
    assert_same(snapshot(graphed), snapshot(eager))


def test_a_whole_training_step_replays(target):
    batch = torch.randn(4, 100).cuda()

    def train(optimizer):
        optimizer.zero_grad()
        weight, scales = params_of(optimizer)
        ((batch @ weight.T).tanh().mean() * scales).square().sum().backward()
        optimizer.step()

    eager, graphed = drop_ins(target)
    with torch.cuda.stream(side := torch.cuda.Stream()):  # torch's own warm-up
        side.wait_stream(torch.cuda.default_stream())
        train(eager), train(graphed)
    torch.cuda.synchronize()
    graph = captured(lambda: train(graphed))
    for _ in range(2):
        batch.copy_(torch.randn(4, 100))
        train(eager), graph.replay()
    for param, expected in zip(params_of(graphed), params_of(eager), strict=True):
        assert_near(param, wide(expected))


def test_a_populations_replays_share_sync_and_follow_the_schedule(target):
    options = {"grad_sync_frequency": 2, "sync_frequency": 3, "clip_grad_norm": 1.0}
    options |= {"warmup_steps": 4, "use_cosine_schedule": True}
    eager, graphed = warm_twins(lambda models: multi(models, target, **options))
    graph = captured(graphed.step)
    assert graphed.step_count == 1
    for call in [graph.replay] * 4 + [graphed.step] + [graph.replay] * 3:
        step_both(eager, graphed, call)
    assert graphed.step_count == 9
    if target.backend != "torch":  # whose operators round a number and a tensor differently
        assert_same(snapshot(graphed), snapshot(eager))
    for param, expected in zip(params_of(graphed), params_of(eager), strict=True):
        assert_near(param, wide(expected))


def test_a_populations_replays_follow_a_copy_and_its_members_cannot_change(target):
    eager, graphed = warm_twins(lambda models: multi(models, target, sharing_ratio=0))
    graph = captured(graphed.step)
    for optimizer in (eager, graphed):
        optimizer.copy_model("a", "b")
    step_both(eager, graphed, graph.replay)
    for param, expected in zip(params_of(graphed), params_of(eager), strict=True):
        assert_near(param, wide(expected))
    new = torch.nn.Linear(2, 2).cuda()
    for change in (
        graphed.remove_model,
        graphed.pause_model,
        lambda _: graphed.add_model("c", new),
    ):
        with pytest.raises(RuntimeError, match=r"optimizer.release_graphs\(\)"):
            change("a")


def test_a_first_step_cannot_be_captured(target):
    give_grads(params := make_params(SHAPES, "cuda"))
    optimizer = mmopt.AdamW(params, backend=target.backend)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="one step"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("what", ["accumulation", "lookahead", "shampoo", "parameters on the cpu"])
def test_what_the_host_decides_refuses_capture_and_changes_nothing(target, what):
    params, options = make_params([(3, 3)], "cuda"), {"backend": target.backend}
    optimizer = {
        "accumulation": lambda: multi([params], target, gradient_accumulation_steps=2),
        "parameters on the cpu": lambda: mmopt.AdamW(params + make_params([(3,)]), **options),
    }.get(what, lambda: mmopt.create(what, params, **options))()
    for _ in range(2):
        give_grads(params_of(optimizer))
        optimizer.step()
    give_grads(params_of(optimizer))
    before = snapshot(optimizer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("steps", [0, 2], ids=["empty checkpoint", "trained checkpoint"])
@pytest.mark.parametrize("captures_first", [False, True])
def test_a_graph_follows_a_load(target, steps, captures_first):
    def make(params):
        rate = torch.tensor(0.1, device="cuda")
        return mmopt.AdamW(params, rate, ema_decay=0.9, backend=target.backend)

    _, graphed = warm_twins(lambda models: make(*models), 1)
    graph = captured(graphed.step) if captures_first else None
    eager = make(make_params(SHAPES, "cuda"))
    eager.param_groups[0]["lr"].fill_(0.3)
    for _ in range(steps):
        give_grads(params_of(eager))
        eager.step()
    for param, source in zip(params_of(graphed), params_of(eager), strict=True):
        param.detach().copy_(source)
    graphed.load_state_dict(eager.state_dict())
    graph = graph or captured(graphed.step)
    for _ in range(2):
        step_both(eager, graphed, graph.replay)
    assert_same(snapshot(graphed), snapshot(eager))


def test_a_load_that_a_graph_could_not_follow_is_refused(target):
    _, graphed = drop_ins(target, "adamwschedulefree")
    captured(graphed.step)
    before = snapshot(graphed)
    with pytest.raises(ValueError, match="release_graphs"):
        graphed.load_state_dict(mmopt.AdamWScheduleFree(params_of(graphed)).state_dict())
    assert_same(snapshot(graphed), before)
