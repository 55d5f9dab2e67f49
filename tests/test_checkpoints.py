"""Saving, loading and copying."""

import copy
import io
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ADAM, ROOT, copies, give_grads, make_params, named, params_of, through_disk
from reference import assert_same, snapshot
from torch.distributed.checkpoint import state_dict as dcp_tools

import mmopt

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHAPES = [(3, 2), (5,)]


def single(models):
    return mmopt.AdamW(
        [{"params": model} for model in models], **ADAM, amsgrad=True, clip_grad_norm=1.0
    )


def several(models, names="ab"):
    return mmopt.MultiModelOptimizer(
        {name: named(model) for name, model in zip(names, models, strict=True)},
        **ADAM,
        amsgrad=True,
        warmup_steps=9,
        gradient_accumulation_steps=2,
        match=lambda model, name, param: name,
    )


def trained(make, steps=3, models=None):
    optimizer = make(models := models or [make_params(SHAPES) for _ in "ab"])
    for _ in range(steps):
        give_grads(params_of(optimizer))
        optimizer.step()
    return models, optimizer


def assert_go_on_alike(first, second):
    for _ in range(3):
        give_grads(params_of(first), params_of(second))
        first.step()
        second.step()
    assert_same(snapshot(first), snapshot(second))


@pytest.mark.parametrize("make", [single, several])
def test_a_loaded_optimizer_shares_nothing_with_its_source(make):
    models, source = trained(make)
    saved = source.state_dict()
    untouched = copy.deepcopy(saved)
    _, resumed = trained(make, steps=0, models=[copies(model) for model in models])
    groups = list(resumed.param_groups)
    resumed.load_state_dict(saved)
    assert_same(saved, untouched)
    assert all(a is b for a, b in zip(groups, resumed.param_groups, strict=True))
    assert_go_on_alike(source, resumed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
@pytest.mark.parametrize(
    "make", [single, several, lambda m: mmopt.create("lookahead", m[0], base="aggmo")]
)
def test_copies_go_on_alike(make, duplicate):
    _, optimizer = trained(make)
    torch.optim.lr_scheduler.StepLR(optimizer, 9)  # binds a wrapper of step() to the original
    assert_go_on_alike(optimizer, duplicate(optimizer))


def test_models_are_matched_by_name():
    (a, b), source = trained(several)
    source.sharing_ratio = 0.7
    source.log_metrics({"a": 1.5})
    swapped = several([new_b := copies(b), new_a := copies(a)], "ba")
    swapped.load_state_dict(through_disk(source.state_dict()))
    assert (swapped.sharing_ratio, swapped.model_losses) == (0.7, {"a": [1.5], "b": []})
    assert_same([swapped.state[p] for p in new_a + new_b], [source.state[p] for p in a + b])


def test_the_state_of_format_1_keeps_its_form():
    saved = torch.load(ROOT / "tests/data/format_1.pt", weights_only=True)
    for make in (single, several):
        _, optimizer = trained(make, steps=0)
        optimizer.load_state_dict(saved[make.__name__])
        assert_same(optimizer.state_dict()["state"], saved[make.__name__]["state"])


def group(saved):
    return saved["param_groups"][-1]


def state(saved):
    return saved["state"][3]


DAMAGE = {
    "needs 'state'": lambda s: s.pop("state"),
    "format 4, newer": lambda s: group(s).update(mmopt_format=4),
    "saved by the rule lamb": lambda s: group(s).update(mmopt_rule="lamb"),
    r"lacks \['eps'\]": lambda s: group(s).pop("eps"),
    "lr must be": lambda s: group(s).update(lr=float("nan")),
    "no group lists": lambda s: s["state"].update({9: {}}),
    "'exp_avg' .* is missing": lambda s: state(s).pop("exp_avg"),
    "'max_exp_avg_sq' .* is missing": lambda s: state(s).pop("max_exp_avg_sq"),
    "'step' .* is missing": lambda s: state(s).pop("step"),
    "not a count": lambda s: state(s).update(step=-1),
    "betas must": lambda s: group(s).update(betas=(0.9,)),
    r"has shape \(4,\), where \(5,\)": lambda s: state(s).update(exp_avg=torch.ones(4)),
    "is torch.int32": lambda s: state(s).update(exp_avg=torch.ones(5).int()),
    "is list": lambda s: state(s).update(exp_avg=[0.0] * 5),
    "is a str, not a dict": lambda s: s["state"].update({3: "lost"}),
    "sizes|lacks b.p0": lambda s: (s["param_groups"].pop(), s["state"].pop(2), s["state"].pop(3)),
}
ONLY_SEVERAL = {
    "lacks b.p0, b.p1": lambda s: group(s).update(model_name="c"),
    "lacks b.p1": lambda s: group(s).update(param_names=["p0", "q"]),
    "name no models": lambda s: group(s).pop("model_name"),
    r"lacks \['step_count'\]": lambda s: group(s).pop("step_count"),
    "step_count must be": lambda s: group(s).update(step_count=-2),
    r"has \['slow_param'\]": lambda s: state(s).update(slow_param=torch.ones(5)),
    "'grad_sum' .* has shape": lambda s: state(s).update(grad_sum=torch.ones(1)),
    "'grad_count' .* not a count": lambda s: state(s).pop("grad_count"),
}


@pytest.mark.parametrize(
    ("make", "message"),
    [*((m, d) for m in (single, several) for d in DAMAGE), *((several, d) for d in ONLY_SEVERAL)],
)
def test_a_damaged_checkpoint_is_refused_whole(make, message):
    saved = through_disk(trained(make, steps=5)[1].state_dict())
    (DAMAGE | ONLY_SEVERAL)[message](saved)
    _, optimizer = trained(make)
    before = snapshot(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_another_librarys_other_rule_is_refused():
    give_grads(params := make_params(SHAPES))
    (other := torch.optim.SGD(params, momentum=0.9)).step()
    with pytest.raises(ValueError, match=r"has \['momentum_buffer'\], which adamw does not keep"):
        mmopt.AdamW(params).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("adamw", {"amsgrad": True}),
        ("novograd", {"amsgrad": True}),
        ("aggmo", {"betas": (0.5, 0.9)}),
    ],
)
def test_a_checkpoint_is_whole_just_after_an_option_is_turned_on(name, change):
    models, source = trained(lambda models: mmopt.create(name, models[0]))
    source.param_groups[0].update(change)
    resumed = mmopt.create(name, copies(models[0]))
    resumed.load_state_dict(through_disk(source.state_dict()))
    assert_go_on_alike(source, resumed)


def around_ours(models):
    return mmopt.Lookahead(single(models), k=2)


def around_torchs(models):
    return mmopt.Lookahead(torch.optim.AdamW(models[0]), k=2, clip_grad_norm=1.0)


def lamb(models):
    return mmopt.FusedLAMB(models[0])


def yogi(models):
    return mmopt.Yogi(models[0])


every_kind = pytest.mark.parametrize(
    "make", [single, several, around_ours, around_torchs, lamb, yogi]
)


def resumed_from(source, make, models):
    resumed = make([copies(model) for model in models])
    resumed.load_state_dict(through_disk(source.state_dict()))
    return resumed


@every_kind
@pytest.mark.parametrize("steps", [0, 3])
def test_the_entries_of_wrappers_are_carried_through(make, steps):
    models, source = trained(make, steps)
    kept = {"shadow": torch.randn(3, 2).double(), "history": [1, {"x": torch.ones(2)}], "no": None}
    source.state[models[0][0]].update(kept)
    source.state["tuner"] = {"scale": torch.tensor(2.0)}
    resumed = make([copies(model) for model in models])
    resumed.load_state_dict(through_disk(source.state_dict()))
    entries = resumed.state[params_of(resumed)[0]]
    assert_same({key: entries[key] for key in kept}, kept)
    assert resumed.state["tuner"] == {"scale": 2.0}
    assert_go_on_alike(source, resumed)


@every_kind
@pytest.mark.parametrize(
    "change",
    [
        {"lr": -1e-9, "weight_decay": -0.1, "betas": (-0.1, 0.9)},
        {"lr": numpy.float32(0.1), "betas": (numpy.float64(0.8), 0.9), "max_lr": numpy.array(1.0)},
    ],
    ids=["out of range", "numpy"],
)
def test_whatever_a_scheduler_leaves_in_a_group_is_loaded(make, change):
    models, source = trained(make)
    source.param_groups[0].update(change)
    resumed = resumed_from(source, make, models)
    assert all(numpy.array_equal(resumed.param_groups[0][key], change[key]) for key in change)


@pytest.mark.parametrize("make", [single, around_ours, around_torchs])
@pytest.mark.parametrize("limit", [None, 0.25])
def test_a_changed_clip_is_saved(make, limit):
    models, source = trained(make)
    source.clip_grad_norm = limit
    resumed = resumed_from(source, make, models)
    saved = through_disk(source.state_dict())
    saved["param_groups"][0]["mmopt_clip_grad_norm"] = -1.0
    with pytest.raises(ValueError, match="clip_grad_norm must be"):
        resumed.load_state_dict(saved)
    assert resumed.clip_grad_norm == limit
    assert_go_on_alike(source, resumed)


def test_lookaheads_changed_settings_are_saved():
    models, source = trained(around_ours)
    source.k, source.alpha = 3, 0.25
    assert_go_on_alike(source, resumed_from(source, around_ours, models))


@every_kind
def test_loading_in_inference_mode(make):
    models, source = trained(make, models=[make_params(SHAPES, dtype=torch.float64) for _ in "ab"])
    resumed = make([copies(model) for model in models])
    saved = through_disk(source.state_dict())
    with torch.inference_mode():
        resumed.load_state_dict(saved)
    assert_go_on_alike(source, resumed)


@pytest.mark.parametrize("name", ["AdamW", "RAdam", "Yogi", "AdaBelief", "AdamP"])
@pytest.mark.parametrize(("scale", "eps", "lost"), [(1e-4, 1e-8, 1), (1e4, 1e-8, 1), (1, 1e-3, 0)])
def test_squares_that_were_lost_in_float16_are_refused(name, scale, eps, lost):
    params = make_params([(500,)], dtype=torch.float16)
    options = {"initial_accumulator": 0} if name == "Yogi" else {}
    optimizer = mmopt.create(name, params, eps=eps, **options)
    give_grads(params, scale=scale)
    optimizer.step()
    (other := torch.optim.Optimizer(params, {})).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="cast to float16") if lost else nullcontext():
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float32


@every_kind
def test_hooks_may_replace_the_checkpoint(make):
    models, source = trained(make)
    expected = through_disk(source.state_dict())
    handle = source.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
    assert_same(saved := through_disk(source.state_dict()), {"inner": expected})
    handle.remove()
    resumed = make([copies(model) for model in models])
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    resumed.load_state_dict(saved)
    assert_go_on_alike(source, resumed)


def test_a_subclass_upgrades_its_checkpoints_in_setstate():
    class Renaming(mmopt.AdamW):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.param_groups[0].setdefault("era", "old")
            for entries in self.state.values():
                entries["exp_avg"] = entries.pop("momentum")

    models, source = trained(lambda models: mmopt.AdamW(models[0]))
    saved = through_disk(source.state_dict())
    for entries in saved["state"].values():
        entries["momentum"] = entries.pop("exp_avg")
    resumed = Renaming([{"params": copies(models[0]), "era": "new"}])
    resumed.load_state_dict(saved)
    assert resumed.param_groups[0].pop("era") == "old"
    assert_go_on_alike(source, resumed)


def test_lookahead_calls_setstate_and_takes_new_groups():
    class Counting(mmopt.Lookahead):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.last_keys = set(state)

    _, optimizer = trained(lambda models: Counting(single(models)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.last_keys == {"state", "param_groups"}
    optimizer.param_groups = groups = list(optimizer.param_groups)
    assert optimizer.optimizer.param_groups is groups


@pytest.mark.parametrize("order", [1, -1])
def test_named_and_unnamed_groups_do_not_mix(order):
    first, second = [{"params": named(make_params(SHAPES))}, {"params": make_params(SHAPES)}][
        ::order
    ]
    optimizer = mmopt.AdamW([first])
    with pytest.raises(ValueError, match="with/without names"):
        optimizer.add_param_group(second)
    assert len(optimizer.param_groups) == 1


@every_kind
def test_hooks_fire_once(make):
    _, optimizer = trained(make)
    calls = []
    for kind in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]


def through_dcp(make, model, source, folder, flatten=False):
    """`make(a copy of model)`, resumed from `source` by torch.distributed.checkpoint."""
    how = dcp_tools.StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(dcp_tools.get_optimizer_state_dict(model, source, options=how), checkpoint_id=folder)
    resumed = make(twin := copy.deepcopy(model))
    twin.zero_grad()
    saved = dcp_tools.get_optimizer_state_dict(twin, resumed, options=how)
    assert_same(params_of(resumed), params_of(source))
    dcp.load(saved, checkpoint_id=folder)
    dcp_tools.set_optimizer_state_dict(twin, resumed, saved, options=how)
    return resumed


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation_steps": 3}, {"rule": "sgd", "momentum": 0.9}, {"rule": "lamb"}],
)
def test_distributed_checkpoint_resumes_in_mid_window(tmp_path, options, flatten):
    make = partial(mmopt.MultiModelOptimizer, **options)
    models = torch.nn.ModuleDict({name: torch.nn.Linear(3, 2) for name in "ab"})
    _, source = trained(lambda _: make(models), steps=4)
    assert_go_on_alike(source, through_dcp(make, models, source, tmp_path, flatten))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", mmopt.available())
def test_distributed_checkpoint_resumes_every_class(tmp_path, name, dtype, flatten):
    def make(model):
        if name == "lookahead":
            return mmopt.MultiModelOptimizer({"a": model}, rule=name)
        options = {"momentum": 0.9} if name in ("sgd", "sgdw", "pid") else {}  # to have state
        if name == "muon":
            return mmopt.Muon(
                [{"params": [model.weight]}, {"params": [model.bias], "rule": "adam"}]
            )
        return mmopt.create(name, model.parameters(), **options)

    model = torch.nn.Linear(3, 2, dtype=dtype)
    _, source = trained(lambda _: make(model), steps=7)
    if name == "aggmo" and flatten:  # torch splits its keys, which are betas, at their dots
        with pytest.raises(ValueError, match=r"momentum_buffer.* is missing"):
            through_dcp(make, model, source, tmp_path, flatten)
        return
    assert_go_on_alike(source, through_dcp(make, model, source, tmp_path, flatten))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("inner", [torch.optim.AdamW, partial(mmopt.AdamW, master_weights=True)])
def test_distributed_checkpoint_resumes_the_lookahead_wrapper(tmp_path, inner, flatten):
    def make(model):
        return mmopt.Lookahead(inner(model.parameters()), k=3)

    model = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    _, source = trained(lambda _: make(model), steps=5)
    is_refused = flatten and inner is torch.optim.AdamW
    with pytest.raises(ValueError, match="flatten") if is_refused else nullcontext():
        assert_go_on_alike(source, through_dcp(make, model, source, tmp_path, flatten))


@pytest.mark.parametrize("sgd_steps", [0, 1, 3])
def test_distributed_checkpoint_keeps_the_momentum_of_swats(tmp_path, sgd_steps):
    model = torch.nn.Linear(3, 2)
    _, source = trained(lambda _: mmopt.SWATS(model.parameters()))
    source.param_groups[0]["phase"] = "SGD"
    trained(lambda _: source, sgd_steps)
    resumed = through_dcp(lambda twin: mmopt.SWATS(twin.parameters()), model, source, tmp_path)
    assert_go_on_alike(source, resumed)


@pytest.mark.parametrize("path", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_torch_takes_a_float64_count(path):
    params = make_params(SHAPES, dtype=torch.bfloat16)
    _, source = trained(lambda _: mmopt.AdamW(params, **path))
    assert source.state[params[0]]["step"].dtype == torch.float64
    (theirs := torch.optim.AdamW(params)).load_state_dict(through_disk(source.state_dict()))
    theirs.step()
    assert [theirs.state[param]["step"] for param in params] == [4, 4]


def test_saving_a_rule_with_no_state_takes_no_update(tmp_path):
    """torch's tools call `step()` on an optimizer whose state is empty."""
    make = partial(mmopt.MultiModelOptimizer, rule="sgd", warmup_steps=9)
    models = torch.nn.ModuleDict({name: torch.nn.Linear(3, 2) for name in "ab"})
    _, source = trained(lambda _: make(models))
    source.zero_grad()
    resumed = through_dcp(make, models, source, tmp_path)
    dcp_tools.get_optimizer_state_dict(torch.nn.ModuleDict(resumed.models), resumed)
    assert source.step_count == resumed.step_count == 3
    assert_go_on_alike(source, resumed)


def addresses(optimizer):
    return [t.data_ptr() for entries in optimizer.state.values() for t in entries.values()]


def averaged_lookahead(models):
    return mmopt.Lookahead(mmopt.AdamW(models[0], torch.tensor(0.1), ema_decay=0.9), k=2)


@pytest.mark.parametrize("make", [single, averaged_lookahead])
def test_a_load_goes_in_place_and_spares_an_earlier_state_dict(make):
    (_, other), (_, optimizer) = trained(make, 5), trained(make)
    other.param_groups[0]["lr"] *= 0.5
    before, rate, earlier = (
        addresses(optimizer),
        optimizer.param_groups[0]["lr"],
        optimizer.state_dict(),
    )
    expected = copy.deepcopy(earlier)
    optimizer.load_state_dict(other.state_dict())
    assert addresses(optimizer) == before
    assert optimizer.param_groups[0]["lr"] is rate or not torch.is_tensor(rate)
    assert_same(optimizer.state_dict(), other.state_dict())
    assert_same(earlier, expected)
    optimizer.load_state_dict(earlier)
    assert_same(optimizer.state_dict(), expected)


def test_a_checkpoint_may_be_the_live_state_in_another_order():
    _, optimizer = trained(lambda _: mmopt.AdamW(make_params([(5,)] * 2)))
    saved = optimizer.state_dict()
    saved["state"] = {0: saved["state"][1], 1: saved["state"][0]}
    expected = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), expected)


def test_groups_that_share_a_tensor_rate_load_their_own():
    def make(models):
        return mmopt.SGD([{"params": model} for model in models], torch.tensor(0.5))

    (_, source), (_, optimizer) = trained(make), trained(make)
    source.param_groups[1]["lr"] = 0.25
    optimizer.load_state_dict(source.state_dict())
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


def test_a_load_holds_one_parameters_state_at_a_time(monkeypatch):
    _, optimizer = trained(lambda _: mmopt.AdamW(make_params([(5,)] * 20)))
    alive, peaks, convert = weakref.WeakValueDictionary(), [], optimizer._load_entries

    def counted(*arguments):
        entries = convert(*arguments)
        alive[id(entries["exp_avg"])] = entries["exp_avg"]
        peaks.append(len(alive))
        return entries

    monkeypatch.setattr(optimizer, "_load_entries", counted)
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert 1 <= max(peaks) <= 2


def coded(dtype=torch.float32):
    model = torch.nn.Linear(64, 128, dtype=dtype)
    return model, trained(lambda _: mmopt.AdamW8bit(model.parameters()))[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_8_bit_state_is_codes_on_disk_and_values_to_whoever_computes_with_it(dtype):
    model, source = coded(dtype)
    torch.save(copy.deepcopy(source.state_dict())["state"][0], file := io.BytesIO())
    assert file.tell() < 2.1 * model.weight.numel() + 3000
    wide = mmopt.AdamW(copies(params_of(source)))
    wide.load_state_dict(through_disk(source.state_dict()))
    theirs = torch.optim.AdamW(copies(params_of(source)))
    theirs.load_state_dict(copy.deepcopy(source.state_dict()))
    give_grads(params_of(wide), params_of(theirs))
    wide.step(), theirs.step()
    found, expected = (each.state_dict()["state"][0]["exp_avg"] for each in (theirs, wide))
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("how", ["direct", "async", "staged"])
def test_distributed_checkpoint_takes_a_plain_state_dict_of_8_bit_state(tmp_path, how):
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    _, source = coded()
    saved, expected = source.state_dict(), copy.deepcopy(source)
    saved["state"] = {str(key): entries for key, entries in saved["state"].items()}
    if how == "direct":
        dcp.save(saved, checkpoint_id=tmp_path)
    else:
        stager = DefaultStager(StagingOptions(False, False, False, False))
        chosen = {"async_stager": stager} if how == "staged" else {}
        pending = dcp.async_save(saved, checkpoint_id=tmp_path, **chosen)
        source.step()
        pending.result()
    _, resumed = coded()
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(params_of(expected)), params_of(resumed)
    )
    dcp.load(template := resumed.state_dict(), checkpoint_id=tmp_path)
    resumed.load_state_dict(template)
    assert_go_on_alike(expected, resumed)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [("SGD", "Muon"), ("Muon", "SGD"), ("Adam", "RAdam"), ("RAdam", "AdamW"), ("AdamW", "Lamb")],
)
def test_another_rules_checkpoint_is_refused_though_its_state_has_the_same_keys(writer, reader):
    def made(library, name):
        return getattr(library, name)(params, **{"momentum": 0.9} if name == "SGD" else {})

    give_grads(params := make_params([(3, 2)]))
    (source := made(torch.optim, writer)).step()
    before = snapshot(optimizer := made(mmopt, reader))
    with pytest.raises(ValueError, match="it has the options of"):
        optimizer.load_state_dict(source.state_dict())
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "options", ["lr betas eps weight_decay", "lr betas eps weight_decay amsgrad"]
)
def test_an_adam_checkpoint_with_fewer_options_loads(options):
    _, source = trained(lambda models: torch.optim.AdamW(models[0]))
    saved = source.state_dict()
    saved["param_groups"] = [{key: group(saved)[key] for key in ("params", *options.split())}]
    (optimizer := mmopt.AdamW(params_of(source))).load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], saved["state"])


def test_a_checkpoint_of_bitsandbytes_is_refused_by_name():
    saved = (optimizer := mmopt.AdamW8bit(make_params(SHAPES))).state_dict()
    saved["state"][0] = {"step": 3, "__bnb_optimizer_quant_state__": {"state1": torch.ones(3, 2)}}
    with pytest.raises(ValueError, match=r"bitsandbytes wrote it.*afresh"):
        optimizer.load_state_dict(saved)


def test_entries_that_share_memory_are_each_loaded():
    first, second = params = [torch.ones(3, requires_grad=True) for _ in range(2)]
    optimizer = mmopt.AdamW(params)
    for grad in (torch.ones(3), None):
        first.grad, second.grad = torch.ones(3), grad
        optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state[second]["step"] = optimizer.state[first]["step"]
    optimizer.load_state_dict(saved)
    assert [optimizer.state[param]["step"] for param in params] == [2, 1]
