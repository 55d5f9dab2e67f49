"""The multi-model step on every backend, against the float64 reference."""

import json

import pytest
import torch
from helpers import (
    ADAM,
    ROOT,
    backends_used,
    give_grads,
    make_params,
    multi,
    named,
    params_of,
    population,
    run_beside_reference,
)
from reference import Reference, assert_near, assert_same, snapshot, through, wide

import mmopt
from mmopt.plan.layout import CHUNK, TILE

WEIGHTS = {"a": 1.0, "b": 0.7, "c": 1.3}
EVERYTHING = {"clip_grad_norm": 1.0, "sync_frequency": 1, "model_weights": WEIGHTS}
CASES = {
    "share": {},
    "independent": {"sharing_ratio": 0},
    "everything": {**EVERYTHING, "amsgrad": True},
    "clip that does not bite": {"clip_grad_norm": 1e4},
    "sum": {"reduction": "sum", "model_weights": WEIGHTS, "sharing_ratio": 0.9},
    "cadence": {"grad_sync_frequency": 2, "sync_frequency": 3},
    "ratios of 1": {"sharing_ratio": 1, "sync_ratio": 1, "sync_frequency": 2},
    "schedule": {"warmup_steps": 3, "use_cosine_schedule": True},
    "a weight of 0": {**EVERYTHING, "model_weights": {"b": 0}},
    "peers that all weigh 0": {
        **EVERYTHING,
        "model_weights": {"a": 0, "b": 0},
        "overrides": {"c.*": {"share": False}},
    },
    "overrides": {
        **EVERYTHING,
        "overrides": {
            "a.*": {"amsgrad": True, "betas": (0.5, 0.6)},
            "b.p0": {"lr": 0},
            "c.*": {"maximize": True, "weight_decay": 0},
        },
    },
    "several members from a model": {**EVERYTHING, "match": lambda *_: "one key"},
}


@pytest.mark.parametrize("case", CASES)
def test_options(target, case):
    _, optimizer = population(target, [(5, 7), (5, 7), (19,)], **CASES[case])
    reference = run_beside_reference(optimizer, steps=4)
    assert backends_used(optimizer) == {target.backend}
    assert {k: float(v) for k, v in optimizer.grad_norms.items()} == pytest.approx(reference.norms)


@pytest.mark.parametrize(
    "sizes",
    [
        (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17),
        (TILE // 2 - 1, TILE // 2 + 1, TILE // 2 + 4, TILE - 1, TILE, TILE + 1, 2 * TILE + 8),
    ],
    ids=["vector", "tile"],
)
def test_sizes_around_edges(target, sizes):
    _, optimizer = population(target, [(size,) for size in sizes], **EVERYTHING)
    run_beside_reference(optimizer, steps=2)


@pytest.mark.parametrize("members", [17, 33])
def test_a_large_bucket_around_the_edges_of_its_shorter_spans(target, members):
    sizes = (TILE // 4, TILE // 2 + 1, TILE - 1, TILE + TILE // 4 + 3)
    shapes = [(size,) for size in ((64, 128 + 3, 256 + 1) if target.emulated else sizes)]
    models = {str(i): named(make_params(shapes, target.device)) for i in range(members)}
    optimizer = mmopt.MultiModelOptimizer(models, **ADAM, sync_frequency=1, backend=target.backend)
    run_beside_reference(optimizer, steps=2)


@pytest.mark.parametrize("size", [4096, 4 * TILE + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 77])
def test_norm_around_chunk_edges(target, size):
    params = make_params([(size,), (3,)], target.device)
    give_grads(params)
    expected = torch.cat([wide(p.grad) for p in params]).norm().item()
    assert mmopt.clip_grad_norm_(params, 1e9, backend=target.backend).item() == pytest.approx(
        expected, rel=1e-6
    )


def test_lamb_takes_its_sums_from_shared_gradients(target):
    torch_optimizer = pytest.importorskip("torch_optimizer")
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "clamp_value": 1e3}
    _, optimizer = population(target, [(2 * TILE + 9,), (6,)], rule="lamb", **options, **EVERYTHING)
    run_beside_reference(optimizer, steps=2, rule=through(torch_optimizer.Lamb, **options))


def test_more_tensors_and_models_than_a_block_has_threads(target):
    if target.name == "triton" and target.device == "cpu":
        count, shape = 130, (0,)  # no tiles, which the interpreter is slow at
    else:
        count, shape = 260, (2,)
    models = {str(i): [("w", make_params([shape], target.device)[0])] for i in range(count)}
    optimizer = mmopt.MultiModelOptimizer(
        models, eps=1e-3, clip_grad_norm=0.5, backend=target.backend
    )
    reference = run_beside_reference(optimizer, steps=2)
    assert {k: float(v) for k, v in optimizer.grad_norms.items()} == pytest.approx(reference.norms)


def test_prototype_run(target):
    run = json.loads((ROOT / "tests/data/prototype_run.json").read_text())
    models, params = {}, []
    for k, entry in enumerate(run["parameters"]):
        i = torch.arange(len(entry["final"]), dtype=torch.float64).view(entry["shape"])
        param = torch.nn.Parameter(torch.sin(k + 1 + 0.7 * i).to(target.device, torch.float32))
        models.setdefault(entry["model"], []).append((entry["name"], param))
        params.append((k, i, param))
    scales = {
        f"{name}.*": {"lr_factor": 0.5 + 0.5 * w / 3}
        for name, w in run["options"]["model_weights"].items()
    }
    with pytest.warns(UserWarning, match="role"):
        optimizer = mmopt.MultiModelOptimizer(
            models,
            **run["options"],
            match="role",
            reduction="sum",
            overrides=scales,
            backend=target.backend,
        )
    for t in range(1, run["updates"] + 1):
        for k, i, param in params:
            param.grad = (0.15 * torch.cos(0.9 * t + 1.3 * k + 0.37 * (k % 5 + 1) * i)).to(param)
        optimizer.step()
    for (_, _, param), entry in zip(params, run["parameters"], strict=True):
        assert_near(
            param.flatten(), torch.tensor(entry["final"], dtype=torch.float64), entry["name"]
        )


def test_settings_changed_between_steps(target):
    _, optimizer = population(target, [(9,)])
    changes = [
        lambda: None,
        lambda: setattr(optimizer, "model_weights", {"a": 2.7}),
        lambda: setattr(optimizer, "sync_frequency", 1),
        lambda: setattr(optimizer, "model_weights", {"b": 5}),
        lambda: setattr(optimizer, "clip_grad_norm", 0.1),
        lambda: setattr(optimizer, "sharing_ratio", 0.7),
        lambda: setattr(optimizer, "sync_every_step", False),
    ]
    run_beside_reference(optimizer, len(changes), lambda step: changes[step]())
    assert (optimizer.model_weights["b"], optimizer.sync_frequency) == (5 / 7, None)


def test_missing_gradients(target):
    (a, b, c), optimizer = population(target, [(9,), (4,)], reduction="sum", **EVERYTHING)
    absent = [[a[0], b[0], c[1]], [], [b[0]], [*a, *b, *c], [a[1], b[1]]]

    def edit(step):
        for param in absent[step]:
            param.grad = None

    run_beside_reference(optimizer, len(absent), edit)


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_one_models_bad_gradient_stays_its_own(target, poison, clip):
    (a, b, c), optimizer = population(target, [(21,)], **EVERYTHING | {"clip_grad_norm": clip})
    reference = run_beside_reference(optimizer, steps=1)
    before = a[0].detach().clone()
    give_grads([*a, *b, *c])
    a[0].grad[3] = poison
    reference.step()
    optimizer.step()
    if clip:
        reference.check()
        skipped = poison != 1e30  # which is finite, and is clipped
        assert torch.equal(a[0], before) == skipped
        assert [optimizer.metrics()[f"updates_sat_out/{name}"] for name in "abc"] == [skipped, 0, 0]
    for name, model in (("b", b), ("c", c)):
        assert model[0].isfinite().all()
        assert_near(optimizer.state[model[0]]["exp_avg"], reference.state[name, "p0"]["exp_avg"])


@pytest.mark.parametrize("poison", [float("nan"), float("-inf"), 2.0**65])
def test_one_models_bad_weight_stays_its_own(target, poison):
    (a, b, c), optimizer = population(target, [(21,)], sync_frequency=1, model_weights=WEIGHTS)
    a[0].data[20] = poison
    run_beside_reference(optimizer, steps=1)
    assert max(b[0].abs().max(), c[0].abs().max()) < 10


def test_a_frozen_model_is_an_anchor(target):
    (a, b), optimizer = population(target, [(9,)], count=2, sync_frequency=1)
    a[0].requires_grad_(False)
    before, version = a[0].detach().clone(), a[0]._version
    run_beside_reference(optimizer)
    assert torch.equal(a[0], before)
    assert a[0]._version == version
    assert a[0] not in optimizer.state
    b[0].requires_grad_(False).grad = None
    before = b[0].detach().clone()
    optimizer.step()
    assert torch.equal(b[0], before)


def test_a_bucket_that_thaws_is_synced_without_a_gradient(target):
    (a, b), optimizer = population(target, [(9,), (3,)], count=2, sync_frequency=1)
    for model in (a, b):
        model[0].requires_grad_(False)
    run_beside_reference(optimizer, steps=1)
    a[0].requires_grad_(True)
    run_beside_reference(optimizer, steps=1, edit=lambda _: setattr(a[0], "grad", None))


def test_an_overflow_skips_everything(target):
    _, optimizer = population(target, [(9,)], **EVERYTHING)
    run_beside_reference(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.found_inf = torch.ones(1, device=target.device)
    optimizer.grad_scale = torch.tensor(8.0, device=target.device)
    optimizer.step()
    after = snapshot(optimizer)
    assert_same([before["params"], before["state"]], [after["params"], after["state"]])


def test_step_leaves_gradients_alone(target):
    _, optimizer = population(target, [(9,)], **EVERYTHING)
    give_grads(params := params_of(optimizer))
    before = [(p.grad, p.grad.clone()) for p in params]
    optimizer.step()
    assert all(
        p.grad is grad and torch.equal(grad, values)
        for p, (grad, values) in zip(params, before, strict=True)
    )


def test_a_common_trunk_and_added_groups_are_clipped_apart(target):
    trunk, extra, *heads = make_params([(6,)] * 4, target.device)
    optimizer = multi(
        [[trunk, head] for head in heads], target, clip_grad_norm=0.5, model_weights={"a": 3}
    )
    optimizer.add_param_group({"params": [extra], "lr": 0.5})
    reference = run_beside_reference(optimizer)
    assert optimizer.buckets() == [[("a", "p1"), ("b", "p1")]]
    assert float(optimizer.grad_norms["(common)"]) == pytest.approx(reference.norms[None])
    assert [g["lr_factor"] for g in optimizer.param_groups if g["model_name"] is None] == [1, 1]


def test_accumulation_counts_every_batch_once(target):
    (a, _, _), optimizer = population(
        target, [(9,), (4,)], gradient_accumulation_steps=3, **EVERYTHING
    )
    reference = Reference(optimizer)
    for window in range(2):
        sums = {}
        for batch in range(3):
            give_grads(params_of(optimizer))
            if batch == 2 or window == 1:
                a[0].grad = None
            for name, param, _ in reference.tensors():
                if param.grad is not None:
                    sums[name] = sums.get(name, 0) + wide(param.grad)
            optimizer.step()
            assert all(param.grad is None for param in params_of(optimizer))
            assert optimizer.current_accumulation_step == (batch + 1) % 3
            optimizer.zero_grad()
        reference.step(sums)
        reference.check()
    assert optimizer.step_count == 2


def test_sharing_and_sync_on_request(target):
    (a, _, _), optimizer = population(
        target, [(9,), (3, 2)], model_weights=WEIGHTS, grad_sync_frequency=7
    )
    give_grads(params_of(optimizer))
    a[1].grad = a[1].grad.T.contiguous().T
    reference = Reference(optimizer)
    grads = {name: wide(p.grad) for name, p, _ in reference.tensors()}
    grads = reference.blend(grads, reference.sharing_ratios(grads))
    weights = reference.blend(reference.weights, dict.fromkeys("abc", 0.1))
    optimizer.share_gradients()
    optimizer.synchronize_similar_parameters()
    for name, param, _ in reference.tensors():
        assert_near(param.grad, grads[name])
        assert_near(param, weights[name])
    assert optimizer.step_count == 0
    assert not optimizer.state


def shared_gradients(target, sizes, **options):
    """What each model makes of gradients that are `sizes[i]` in element i and 0 elsewhere."""
    models = [[torch.zeros(len(sizes), device=target.device)] for _ in sizes]
    for (param,), grad in zip(models, torch.tensor(sizes).float().diag(), strict=True):
        param.grad = grad.to(target.device, copy=True)
    fixed_rates = {"*": {"lr_factor": 1}}
    multi(models, target, rule="sgd", lr=1.0, overrides=fixed_rates, **options).step()
    return -torch.stack([wide(param) for (param,) in models])


@pytest.mark.parametrize("spike", [30, 1e4, 1e15])
@pytest.mark.parametrize("ratio", [0.2, 0.9])
def test_the_pool_counts_as_at_most_four_of_a_models_own_gradient(target, ratio, spike):
    shared = shared_gradients(target, [1, 1, spike], sharing_ratio=ratio)
    mean = torch.tensor([1, 1, spike], dtype=torch.float64) / 3
    own, pool = (1 - ratio) * torch.eye(3)[0].double(), ratio * mean * 4 / mean.sum()
    assert_near(shared[0], (own + pool) / (1 - ratio + ratio * 4 / mean.sum()))
    assert_near(shared[2], (1 - ratio) * spike * torch.eye(3)[2].double() + ratio * mean)


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({"sharing_ratio": 1}, 50),
        ({"reduction": "sum"}, 0.2 * 50),
        ({"clip_grad_norm": 2}, 0.2 * 1),
        ({"model_weights": {"a": 99}}, 0.2 * 1),
    ],
    ids=["a ratio of 1", "a sum", "norms after the clip", "a light model"],
)
def test_where_the_bound_on_sharing_does_not_bind(target, options, taken):
    assert shared_gradients(target, [1.0, 100], **options)[0, 1] == pytest.approx(taken, rel=1e-5)


def test_a_model_with_a_gradient_of_zero_takes_nothing(target):
    assert shared_gradients(target, [0.0, 1])[0].tolist() == [0, 0]
    assert shared_gradients(target, [0.0, 0]).tolist() == [[0, 0]] * 2


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_norm_that_is_not_finite_neither_gives_nor_takes(target, poison):
    shared = shared_gradients(target, [1, 1, poison])
    assert_near(shared[0], torch.tensor([0.9, 0.1, 0], dtype=torch.float64))
    assert shared[2, :2].tolist() == [0, 0]


def test_the_bound_leaves_out_models_with_no_bucket_or_no_gradient(target):
    (a, b, c, d), optimizer = population(
        target, [(9,), (4,)], 4, overrides={"c.*": {"share": False}}, model_weights={"d": 9}
    )

    def edit(step):
        for param, size in ((a[step], 300), (c[0], 1e4)):
            param.grad *= size
        d[0].grad = d[1].grad = b[1 - step].grad = None

    run_beside_reference(optimizer, 2, edit)


@pytest.mark.parametrize(
    "still", [{"lr": 0.0}, {"warmup_steps": 9}, {"overrides": {"*": {"lr_factor": 0}}}]
)
def test_a_sync_on_request_ignores_the_rate(target, still):
    (a, b, c), optimizer = population(target, [(9,)], sync_ratio=1, **still)
    c[0].requires_grad_(False)
    mean, anchor = sum(wide(model[0]) for model in (a, b, c)) / 3, c[0].clone()
    optimizer.synchronize_similar_parameters()
    assert_near(a[0], mean)
    assert_near(b[0], mean)
    assert torch.equal(c[0], anchor)
