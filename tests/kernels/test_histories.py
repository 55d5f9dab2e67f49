"""Random histories: whatever happened before, the next step is the reference's."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
from helpers import ADAM, make_params, multi, params_of, through_disk
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from reference import Reference, assert_same, snapshot, wide
from signals import signal_at

import mmopt

SHAPES = [(3, 5), (2, 1030), (0, 2)]
OPERATIONS = int(os.environ.get("MMOPT_OPERATIONS", 0))
any_index = st.integers(0, 99)
seeds = st.integers(0, 2**31)


def relaid(tensor, layout):
    """The same values in other memory."""
    if layout == "transposed":
        return tensor.T.contiguous().T.clone()
    if layout == "gaps":
        return torch.stack([tensor, tensor], -1)[..., 0]
    flat = tensor.new_empty(tensor.numel() + 3)
    return flat[int(layout) :][: tensor.numel()].view(tensor.shape).copy_(tensor)


layouts = st.sampled_from(["0", "1", "3", "transposed", "gaps"])


SETTINGS = {
    "sharing_ratio": [0, 0.5, 1],
    "grad_sync_frequency": [1, 2],
    "reduction": ["mean", "sum"],
    "sync_ratio": [0, 0.7],
    "sync_frequency": [None, 1, 3],
    "gradient_accumulation_steps": [1, 2, 3],
    "warmup_steps": [0, 9],
    "use_cosine_schedule": [True],
    "model_weights": [{"b": 0}, {"c": 5}],
    "clip_grad_norm": [None, 0.5, {"b": 1.0, "(common)": 3.0}],
}
COUNTERS = ("step_count", "current_accumulation_step", "skipped_steps")


def skips_by_model(optimizer):
    counts = optimizer.skipped_steps
    if not isinstance(counts, dict):
        return {None: counts}
    return {None if name == "(common)" else name: count for name, count in counts.items()}


class History(RuleBasedStateMachine):
    target = None
    operations = 0

    @initialize(
        coupled=st.sampled_from([True, True, False]),
        clip=st.sampled_from([None, 2.0]),
        sync=st.integers(1, 2),
        window=st.sampled_from([1, 1, 2]),
    )
    def start(self, coupled, clip, sync, window):
        torch.manual_seed(0)
        self.coupled = coupled
        # With `fused`, a GradScaler leaves the unscaling to the step.
        self.options = {**ADAM, "clip_grad_norm": clip, "fused": True}
        if coupled:
            self.options |= {"sync_frequency": sync, "model_weights": {"a": 2}}
            self.options["gradient_accumulation_steps"] = window
        self.abandoned = []  # (memory that the optimizer no longer owns, what it held)
        self.start_afresh(make_params(SHAPES * (3 if coupled else 1), self.target.device))

    def built_on(self, params):
        size = len(SHAPES)
        models = [params[at : at + size] for at in range(0, size * (1 + 2 * self.coupled), size)]
        if self.coupled:
            optimizer = multi(models, self.target, **self.options)
        else:
            optimizer = mmopt.AdamW(*models, **self.options, backend=self.target.backend)
        for added in params[size * len(models) :]:
            optimizer.add_param_group({"params": [added]})
        return optimizer

    def start_afresh(self, params):
        self.optimizer, self.calls = self.built_on(params), 0
        self.sums = {}  # of this window's gradients, by position
        self.foreign = {}  # what a wrapper keeps in `state`, by position or under its own key

    def pick(self, index):
        History.operations += 1
        params = params_of(self.optimizer)
        return params[index % len(params)]

    def abandon(self, tensor):
        self.abandoned.append((tensor, tensor.clone()))

    def progress(self):
        optimizer = self.optimizer
        counts = [float(optimizer.state.get(p, {}).get("step", 0)) for p in params_of(optimizer)]
        return counts, [getattr(optimizer, name, None) for name in COUNTERS]

    def call_step(self, scaler, moment):
        if scaler:
            return scaler.step(self.optimizer)
        before = self.progress()
        try:
            with signal_at(moment) if moment else nullcontext():
                self.optimizer.step()
        except KeyboardInterrupt:
            if self.progress() == before:
                self.optimizer.step()
        return None

    def expect(self, reference, grads, overflow):
        """Steps the reference, if an update is due. Returns the models that it skips."""
        names = [name for name, _, _ in reference.tensors()]
        window = getattr(self.optimizer, "gradient_accumulation_steps", 1)
        if overflow and window == 1 and not self.calls:
            reference.step(overflow=True)
            return {model for model, _ in names}
        for position, grad in () if overflow else grads.items():
            self.sums[position] = self.sums.get(position, 0) + grad
        self.calls += 1
        if self.calls >= window:
            reference.step({names[position]: total for position, total in self.sums.items()})
            self.calls, self.sums = 0, {}
        return reference.sat_out

    @rule(
        seed=seeds,
        missing=st.sets(any_index, max_size=4),
        layout=layouts,
        odd=any_index,
        fault=st.sampled_from([None] * 6 + [torch.nan, torch.inf, "spike"]),
        scale=st.sampled_from([None] * 5 + [2.0**power for power in (-100, 0, 10, 80, 124, 127)]),
        moment=st.none() | st.integers(1, 150) | st.integers(1, 3000),
    )
    def step(self, seed, missing, layout, odd, fault, scale, moment):
        torch.manual_seed(seed)
        optimizer, params, scaler = self.optimizer, params_of(self.optimizer), None
        if self.target.device != "cpu" and any(p.dtype == torch.bfloat16 for p in params):
            scale = None  # torch's scaler has no bfloat16 there
        for index, param in enumerate(params):
            has_grad = param.requires_grad and index not in {i % len(params) for i in missing}
            param.grad = torch.randn_like(param) if has_grad else None
        if (param := self.pick(odd)).grad is not None:
            param.grad = relaid(param.grad, layout)
            if fault == "spike":
                param.grad *= 100
            elif fault and (scale or optimizer.clip_grad_norm or fault != fault):
                param.grad[..., -1] = fault
        grads = {index: p.grad for index, p in enumerate(params) if p.grad is not None}
        if scale and grads:
            scaler = torch.amp.GradScaler(self.target.device, init_scale=scale)
            for grad in grads.values():
                grad.copy_(scaler.scale(grad.float()))
        overflow = bool(scaler) and not all(grad.isfinite().all() for grad in grads.values())
        grads = {index: wide(grad) / (scale or 1) for index, grad in grads.items()}

        reference, skips = Reference(optimizer), skips_by_model(optimizer)
        skipped = self.expect(reference, grads, overflow)
        self.call_step(scaler, moment)
        reference.check()
        assert skips_by_model(optimizer) == {k: n + (k in skipped) for k, n in skips.items()}
        if self.coupled:
            assert optimizer.step_count == reference.t
            assert optimizer.current_accumulation_step == self.calls
        assert_same(
            [tensor for tensor, _ in self.abandoned], [values for _, values in self.abandoned]
        )
        for key, value in self.foreign.items():
            state = optimizer.state
            assert_same(state[key] if isinstance(key, str) else state[params[key]]["note"], value)

    step_again, and_again, once_more, and_another = step, step, step, step

    @rule(index=any_index, layout=layouts)
    def swap_storage(self, index, layout):
        param = self.pick(index)
        self.abandon(param.data)
        param.data = relaid(param.data, layout)

    @rule(
        index=any_index,
        dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    )
    def convert(self, index, dtype):
        param = self.pick(index)
        param.grad = None
        param.data = param.data.to(dtype)

    @rule(
        index=any_index,
        key=st.sampled_from(["exp_avg", "exp_avg_sq"]),
        layout=layouts,
        in_place=st.booleans(),
    )
    def replace_state(self, index, key, layout, in_place):
        if key in (state := self.optimizer.state.get(self.pick(index), {})):
            self.abandon(state[key].data)
            if in_place:
                state[key].data = relaid(state[key] * 0.5, layout)
            else:
                state[key] = relaid(state[key] * 0.5, layout)

    @rule(index=any_index, count=st.integers(1, 5000), as_tensor=st.booleans())
    def edit_count(self, index, count, as_tensor):
        if "step" in (state := self.optimizer.state.get(self.pick(index), {})):
            state["step"] = torch.tensor(float(count)) if as_tensor else count

    @rule(index=any_index)
    def drop_state(self, index):
        for value in self.optimizer.state.pop(self.pick(index), {}).values():
            if isinstance(value, torch.Tensor):
                self.abandon(value)
        for kept in (self.sums, self.foreign):
            kept.pop(index % len(params_of(self.optimizer)), None)

    @rule(anew=st.booleans())
    def forget_everything(self, anew):
        self.pick(0)
        if anew:
            self.start_afresh(params_of(self.optimizer))
        else:
            self.optimizer.state.clear()
            self.sums, self.foreign = {}, {}

    @rule(index=any_index, own_key=st.booleans(), value=st.sampled_from([3, torch.arange(4), {}]))
    def keep_a_foreign_entry(self, index, own_key, value):
        param, state = self.pick(index), self.optimizer.state
        if own_key:
            state["wrapper"], self.foreign["wrapper"] = copy.deepcopy(value), value
        else:
            state[param]["note"] = copy.deepcopy(value)
            self.foreign[index % len(params_of(self.optimizer))] = value

    @rule(change=st.sampled_from([(k, v) for k, values in SETTINGS.items() for v in values]))
    def change_a_setting(self, change):
        self.pick(0)
        if self.coupled:
            setattr(self.optimizer, *change)
        else:
            self.optimizer.clip_grad_norm = None if self.optimizer.clip_grad_norm else 0.5

    change_another = change_a_setting

    @rule(
        index=any_index,
        change=st.sampled_from(
            [{"lr": 0.0}, {"lr": 0.02}, {"betas": (0.6, 0.9)}, {"maximize": True}]
            + [
                {key: value}
                for key in ("amsgrad", "share", "stochastic_rounding")
                for value in (True, False)
            ]
        ),
    )
    def edit_group(self, index, change):
        self.pick(0)
        groups = self.optimizer.param_groups
        groups[index % len(groups)].update(change)

    @rule(index=any_index)
    def freeze_or_thaw(self, index):
        param = self.pick(index)
        param.requires_grad_(not param.requires_grad)

    @rule(seed=seeds)
    def add_group(self, seed):
        self.pick(0)
        torch.manual_seed(seed)
        self.optimizer.add_param_group({"params": make_params(SHAPES[:1], self.target.device)})

    @rule()
    def deepcopy(self):
        self.pick(0)
        old, self.optimizer = self.optimizer, copy.deepcopy(self.optimizer)
        assert_same(snapshot(self.optimizer), snapshot(old))
        for param in params_of(old):
            self.abandon(param.data)

    @rule()
    def save_and_load(self):
        self.pick(0)
        saved = through_disk(self.optimizer.state_dict())
        self.optimizer.load_state_dict(saved)
        for entries in saved["state"].values():
            if isinstance(entries, dict) and "exp_avg" in entries:
                self.abandon(entries["exp_avg"])

    @rule()
    def resume_elsewhere(self):
        self.pick(0)
        old, params = self.optimizer, params_of(self.optimizer)
        progress = self.progress()
        self.optimizer = new = self.built_on(
            [p.detach().clone().requires_grad_(p.requires_grad) for p in params]
        )
        new.load_state_dict(through_disk(old.state_dict()))
        assert self.progress() == progress
        for name in SETTINGS:
            assert getattr(new, name, None) == getattr(old, name, None), name
        for ours, theirs in zip(new.param_groups, old.param_groups, strict=True):
            for key in ("lr", "lr_factor", "betas", "maximize", "amsgrad", "share"):
                assert ours.get(key) == theirs.get(key), key
        for param, before in zip(params_of(new), params, strict=True):
            for key in old.state.get(before, {}).keys() & {"exp_avg", "exp_avg_sq"}:
                loaded = new.state[param][key]
                assert_same(loaded, old.state[before][key].to(loaded.dtype))
            self.abandon(before.data)


@pytest.mark.filterwarnings("ignore:sync is on|the models|the gradient norm|the first step")
def test_random_histories(target):
    """MMOPT_OPERATIONS asks for at least that many operations, from fresh seeds."""
    machine = type("Machine", (History,), {"target": target})
    History.operations = 0
    options = settings(
        max_examples=5 if target.emulated else 25,
        stateful_step_count=30,
        derandomize=not OPERATIONS,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    while History.operations <= OPERATIONS:
        run_state_machine_as_test(machine, settings=options)
