"""Lookahead. Its slow step is a stage of the engine's update, as in a population of that rule."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_private
from ..engine import Action, Engine, StepConfig, StepInputs
from ..engine.choice import check_backend
from ..engine.signals import deferred_signals
from ..plan.layout import ModelRow
from ..plan.problems import label_in
from ..plan.storage import SLOW, STORAGE_DEFAULTS, state_dtype_of
from ..plan.structure import Structure
from ..plan.tensors import Groups, parameters_of
from ..plan.workspace import is_capturing
from ..rules.stages import pull_back, rewrite_grad
from ..rules.trace import Option
from . import accelerate, checkpoint, shards
from .base import FusedOptimizer
from .checkpoint import CLIP_KEY, SKIPPED_KEY, Checkpointed
from .in_backward import no_slow_step
from .options import (
    COUNT,
    COUNT_OR_ZERO,
    FRACTION,
    LIMIT,
    check_group,
    check_number,
    with_plain_options,
)

_K, _ALPHA = "mmopt_lookahead_k", "mmopt_lookahead_alpha"
_FORWARDED = ("ema_weights", "ema_state_dict", "backends_used", "train", "eval")
"""The wrapper has these members if the optimizer inside has."""
_RANGES = {"k": COUNT, "alpha": FRACTION, "clip_grad_norm": LIMIT}


def _check_setting(name: str, value: Any) -> None:
    if value is not None or name != "clip_grad_norm":
        check_number(name, value, _RANGES[name])


class _Foreign:
    """The clip and the slow step around another library's optimizer, as steps of their own."""

    def __init__(self, backend: str, storage: Mapping[str, Any]) -> None:
        self.storage = {**STORAGE_DEFAULTS, **storage}
        self.slow, self.clip = Engine(backend), Engine(backend)

    def clipped(self, groups: Groups, max_norm: float) -> bool:
        """Whether the norm was finite. This waits for the GPU."""
        if self.clip.plan is None and (wrapper := shards.find_wrapper(groups)):
            raise shards.partial_clip(wrapper)
        inputs = StepInputs.of(groups, {}, lambda: Structure(lambda group: rewrite_grad))
        self.clip.step(inputs, StepConfig(Action.CLIP, (max_norm,)))
        is_finite = bool(self.clip.counters.models[0, ModelRow.ACTIVE])
        self.clip.report(inputs, StepConfig(Action.CLIP))
        return is_finite

    def slow_step(self, groups: Groups, state: Any, alpha: float) -> tuple[StepInputs, StepConfig]:
        structure = Structure(lambda group: pull_back, slow_alpha=Option("lookahead_alpha"))
        options = [self.storage | group | {"lookahead_alpha": alpha} for group in groups]
        config = StepConfig(Action.PULL_BACK, salt=groups[0].get("lookahead_steps", 0))
        return StepInputs.of(options, state, lambda: structure), config


class Lookahead(Checkpointed):
    """Lookahead (arXiv:1907.08610) around any optimizer: every `k` steps the weights fall back to
    `alpha` of the way from where they last were.

    As in torch_optimizer, the slow weights start after the first step. An mmopt optimizer is
    handed `clip_grad_norm` and the 16-bit options, takes the slow step as part of its own, and
    keeps the slow weights in its `state`. Around another, clipping changes `.grad`, and `backend`
    and the 16-bit options cover the slow step alone.
    """

    k: int
    alpha: float
    clip_grad_norm: float | None

    def __init__(
        self,
        optimizer: Optimizer,
        k: int = 5,
        alpha: float = 0.5,
        *,
        clip_grad_norm: float | None = None,
        backend: str = "auto",
        **storage: Any,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError("Lookahead wraps an optimizer, as in Lookahead(AdamW(params))")
        if unknown := storage.keys() - STORAGE_DEFAULTS.keys():
            raise TypeError(f"Lookahead has no options {sorted(unknown)}")
        self.k, self.alpha = k, alpha
        _check_setting("clip_grad_norm", clip_grad_norm)
        storage = with_plain_options(pull_back, storage)
        check_group(pull_back, {"lookahead_alpha": alpha, **storage})
        check_backend(backend, pull_back)
        self._foreign: _Foreign | None = None
        if isinstance(optimizer, FusedOptimizer):
            if optimizer._lookahead and optimizer._lookahead[0]:
                raise ValueError("this optimizer has rule='lookahead' already: do not wrap it")
            if optimizer.step_in_backward:
                raise no_slow_step()
            for group in optimizer.param_groups:
                state_dtype_of(optimizer.rule_of(group), group | storage)
            for options in (optimizer.defaults, *optimizer.param_groups):
                options.update(storage)
            for param in filter(optimizer.state.get, parameters_of(optimizer.param_groups)):
                optimizer.state[param].pop(SLOW, None)  # An earlier wrapper has left it.
            optimizer._lookahead = 0, alpha
            optimizer._engine.forget_plan()
            self.state = optimizer.state
        elif storage.get("master_weights") or storage.get("ema_decay") is not None:
            raise ValueError(
                "master_weights and ema_decay need an mmopt optimizer inside Lookahead"
            )
        else:
            self.state, self._foreign = defaultdict(dict), _Foreign(backend, storage)
            self.backend = backend
        self.optimizer = optimizer
        if clip_grad_norm is not None or self._foreign:
            self.clip_grad_norm = clip_grad_norm
        self.defaults = {"k": k, "alpha": alpha, **optimizer.defaults}
        self._stamp(counter=0, lookahead_steps=0)
        self.__setstate__({})  # This makes the hook tables, as `Optimizer.__init__` would.
        accelerate.forward_settings(self._per_optimizer)

    @property
    def _per_optimizer(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*_RANGES, *getattr(self.optimizer, "_per_optimizer", ()))

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("optimizer")
        is_setting = isinstance(inner, FusedOptimizer) and name in inner._per_optimizer
        if is_setting or name in _FORWARDED:
            return getattr(inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """The settings of an mmopt optimizer inside, such as its clip, are its own."""
        inner: Any = getattr(self, "optimizer", None)
        is_fabrics = inner is not None and "optimizer" not in vars(self)  # It wraps by subclassing.
        if (isinstance(inner, FusedOptimizer) or is_fabrics) and name in inner._per_optimizer:
            setattr(inner, name, value)
        else:
            if name in _RANGES:
                _check_setting(name, value)
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != "param_groups"})
        if "param_groups" in state:
            self.param_groups = state["param_groups"]

    def __repr__(self) -> str:
        return f"Lookahead(k={self.k}, alpha={self.alpha}, optimizer={self.optimizer!r})"

    @property
    def param_groups(self) -> Groups:
        """The inner optimizer's, even after it has replaced them."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: Groups) -> None:
        self.optimizer.param_groups = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A population has to see each overflow, to name its cause or drop it from a window."""
        inner: Any = self.optimizer
        if not getattr(inner, "_is_population", False) or inner._shared.runs_closure:
            return False
        return len(inner.model_weights) > 1 or inner.gradient_accumulation_steps > 1

    @property
    def fast_state(self) -> Any:
        return self.optimizer.state

    @property
    def grad_norm(self) -> Tensor | None:
        if self._foreign and self._foreign.clip.plan:
            return self._foreign.clip.counters.norms()[0]
        return getattr(self.optimizer, "grad_norm", None)

    @property
    def skipped_steps(self) -> Any:
        if self._foreign and self._foreign.clip.plan:
            return self._foreign.clip.counters.counts(ModelRow.SKIPPED)[""]
        return getattr(self.optimizer, "skipped_steps", self.param_groups[0].get(SKIPPED_KEY, 0))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._stamp(**self._counts())

    def _counts(self) -> dict[str, int]:
        return {key: self.param_groups[0].get(key, 0) for key in ("counter", "lookahead_steps")}

    def _stamp(self, **counts: int) -> None:
        """Writes what is saved into the groups, where torch's tools keep it."""
        entries: dict[str, Any] = {_K: self.k, _ALPHA: self.alpha, **counts}
        if self._foreign:
            entries[CLIP_KEY] = self.clip_grad_norm
        for group in self.param_groups:
            group.update(entries)

    @torch_private.outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if is_capturing():
            raise RuntimeError(
                "Lookahead cannot be captured in a CUDA graph: it counts on the host"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                inner: Any = self.optimizer
                loss = closure() if self._foreign else inner._run_closure(closure)
        counter, steps = self._counts().values()
        with deferred_signals():  # The count has to move along with the weights.
            if self._foreign:
                self._step_foreign(self._foreign, not counter, closure, loss)
            else:
                self._step_fused(cast(FusedOptimizer, self.optimizer), not counter)
            if not getattr(self.optimizer, "current_accumulation_step", 0):
                self._stamp(counter=(counter + 1) % self.k, lookahead_steps=steps + 1)
        return loss

    def _step_fused(self, inner: FusedOptimizer, is_due: bool) -> None:
        if inner._lookahead != (0, self.alpha):
            inner._engine.forget_plan()  # A plan holds `alpha`.
        scaling = {k: v for k, v in vars(self).items() if k in ("grad_scale", "found_inf")}
        try:
            inner._lookahead = int(is_due), self.alpha
            vars(inner).update(scaling)
            inner.step()
        finally:
            inner._lookahead = 0, self.alpha
            for key in scaling:
                vars(inner).pop(key, None)

    def _step_foreign(
        self, foreign: _Foreign, is_due: bool, closure: Callable[[], Any] | None, loss: Any
    ) -> None:
        groups, max_norm, losses = self.param_groups, self.clip_grad_norm, [loss]

        def evaluate() -> Any:
            """The first call has been made. Optimizers such as LBFGS make more."""
            if losses:
                return losses.pop()
            loss = closure() if closure else None
            if max_norm is not None:
                foreign.clipped(groups, max_norm)
            return loss

        if is_due:  # If the slow step would raise, it does so before the fast one writes.
            foreign.slow.prepare(*foreign.slow_step(groups, self.state, self.alpha))
        if max_norm is None or foreign.clipped(groups, max_norm):
            self.optimizer.step(evaluate if closure else None)
            if is_due:
                foreign.slow.step(*foreign.slow_step(groups, self.state, self.alpha))

    def _packed(self) -> dict[str, Any]:
        """Has torch_optimizer's keys, and the same tensors under "state" for torch's tools."""
        self._stamp(**self._counts())
        if self._foreign and (skipped := self.skipped_steps):
            self._stamp(**{SKIPPED_KEY: skipped})
        saved = self.optimizer.state_dict()
        groups = checkpoint.plain(saved["param_groups"])
        if self._foreign:
            keys = dict(zip(parameters_of(self.param_groups), parameters_of(groups), strict=True))
            fast, slow = saved["state"], {keys.get(k, k): v for k, v in self.state.items() if v}
        else:
            fast, slow = _split(saved["state"])
        both = _merged(fast, slow)
        return {"fast_state": fast, "slow_state": slow, "param_groups": groups, "state": both}

    def _load(self, saved: dict[str, Any]) -> None:
        if isinstance(saved, Mapping) and "fast_state" in saved:
            checkpoint.check_layout(saved, "fast_state")
            checkpoint.check_layout(saved, "slow_state")
            fast, slow = saved["fast_state"], saved["slow_state"]
        else:  # torch.distributed.checkpoint keeps only "state".
            checkpoint.check_layout(saved)
            fast, slow = _split(saved["state"])
            # Unflattening brings back only the keys of `self.state`.
            if slow and any(self.fast_state.values()) and self._foreign and not any(fast.values()):
                raise checkpoint.damaged(
                    "it lacks the inner optimizer's state: turn flatten_optimizer_state_dict off"
                )
        first = dict(*saved["param_groups"][:1])
        settings = {"k": first.get(_K, self.k), "alpha": first.get(_ALPHA, self.alpha)}
        if self._foreign:
            settings["clip_grad_norm"] = first.get(CLIP_KEY, self.clip_grad_norm)
        for name, value in settings.items():
            _check_setting(name, value)
        check_number(SKIPPED_KEY, skipped := first.get(SKIPPED_KEY, 0), COUNT_OR_ZERO)
        if self._foreign:
            own = self._loaded_slow_state(self._foreign, saved["param_groups"], slow)
            self.optimizer.load_state_dict({"state": fast, "param_groups": saved["param_groups"]})
            self.state.clear()
            self.state.update(own)
            self._foreign.clip.counters.restore({"": skipped})
        else:
            both = _merged(fast, slow)
            self.optimizer.load_state_dict({"state": both, "param_groups": saved["param_groups"]})
        vars(self).update(settings)
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def _loaded_slow_state(self, foreign: _Foreign, groups: Groups, saved: Any) -> dict[Any, Any]:
        checkpoint.pair_by_position(self.param_groups, groups)
        listed = set(parameters_of(groups))
        state = checkpoint.copied({key: saved[key] for key in saved if key not in listed})
        for number, (live, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            for index, (param, key) in enumerate(zip(live["params"], group["params"], strict=True)):
                if entries := saved.get(key):
                    label = label_in(live, number, index)
                    slow = checkpoint.loaded_slow(param, foreign.storage | live, entries, label)
                    extras = {name: value for name, value in entries.items() if name != SLOW}
                    state[param] = slow | checkpoint.copied(extras, param.device)
        return state


def _split(state: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The state without the slow weights, and the slow weights."""
    fast, slow = dict(state), {}
    for key, entries in state.items():
        if isinstance(entries, Mapping) and SLOW in entries:
            fast[key] = dict(entries)
            slow[key] = {SLOW: fast[key].pop(SLOW)}
    return fast, slow


def _merged(fast: Mapping[Any, Any], slow: Mapping[Any, Any]) -> dict[Any, Any]:
    return {**fast} | {key: {**fast[key], **v} if key in fast else v for key, v in slow.items()}
