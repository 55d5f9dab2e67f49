"""Lookahead."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..engine import Action, Engine, StepConfig, StepInputs
from ..engine.choice import check_backend
from ..engine.signals import deferred_signals
from ..plan.layout import ModelRow
from ..plan.problems import label_of
from ..plan.storage import (
    AVERAGE,
    AVERAGE_WEIGHT,
    MASTER_KEYS,
    SLOW,
    STORAGE_DEFAULTS,
    state_dtype_of,
)
from ..plan.structure import Structure
from ..plan.tensors import Groups, State, parameters_of
from ..plan.workspace import is_capturing
from ..rules.definition import Group
from ..rules.stages import pull_back
from ..rules.trace import Option
from . import checkpoint, shards
from .base import FusedOptimizer
from .checkpoint import CLIP_KEY
from .clip import clip_grad_norm_
from .options import COUNT, FRACTION, LIMIT, check_group, check_number

_BORROWED = (*MASTER_KEYS, AVERAGE, AVERAGE_WEIGHT)
"""The inner optimizer's entries that the slow step has to move too."""
_K, _ALPHA = "mmopt_lookahead_k", "mmopt_lookahead_alpha"


def _check_settings(k: Any, alpha: Any, clip_grad_norm: Any) -> None:
    check_number("k", k, COUNT)
    check_number("alpha", alpha, FRACTION)
    if clip_grad_norm is not None:
        check_number("clip_grad_norm", clip_grad_norm, LIMIT)


def _has_moments(states: Iterable[Any]) -> bool:
    return any(isinstance(entries, dict) and entries.keys() - _BORROWED for entries in states)


class Lookahead(Optimizer):
    """Lookahead (arXiv:1907.08610) around any optimizer: every `k` steps the weights fall back to
    `alpha` of the way from where they last were.

    As in torch_optimizer, the slow weights start after the first step. `clip_grad_norm` and the
    16-bit options are handed to an mmopt optimizer. Around another, clipping changes `.grad`, and
    the 16-bit options cover the slow step alone.
    """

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
        _check_settings(k, alpha, clip_grad_norm)
        check_group(pull_back, {"lookahead_alpha": alpha, **STORAGE_DEFAULTS, **storage})
        check_backend(backend, pull_back)
        if isinstance(optimizer, FusedOptimizer):
            for options in optimizer.param_groups:
                state_dtype_of(optimizer.rule_of(options), storage)
            for options in (optimizer.defaults, *optimizer.param_groups):
                options.update(storage)
        elif storage.get("master_weights") or storage.get("ema_decay") is not None:
            raise ValueError(
                "master_weights and ema_decay need an mmopt optimizer inside Lookahead"
            )
        self.optimizer, self.k, self.alpha, self.backend = optimizer, k, alpha, backend
        self._storage = STORAGE_DEFAULTS | storage
        self._max_norm: float | None = None
        if clip_grad_norm is not None:
            self.clip_grad_norm = clip_grad_norm
        self._grad_norm: Tensor | None = None
        self.defaults = {"k": k, "alpha": alpha, **optimizer.defaults}
        self.state = vars(optimizer)["_slow_state"] = defaultdict(dict)
        for group in self.param_groups:
            group.update(self._settings(), counter=0, lookahead_steps=0)
        self._engine = Engine(backend)
        self.__setstate__({})  # makes the hook tables, as Optimizer.__init__ would

    __getstate__ = FusedOptimizer.__getstate__  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != "param_groups"})
        if "param_groups" in state:
            self.param_groups = state["param_groups"]

    @property
    def param_groups(self) -> Groups:
        """The inner optimizer's, even after it has replaced them."""
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: Groups) -> None:
        self.optimizer.param_groups = groups

    @property
    def clip_grad_norm(self) -> float | None:
        """The largest gradient norm, or None for no clipping. It may be changed between steps."""
        inner = self.optimizer
        return inner.clip_grad_norm if isinstance(inner, FusedOptimizer) else self._max_norm

    @clip_grad_norm.setter
    def clip_grad_norm(self, value: float | None) -> None:
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.clip_grad_norm = value
        else:
            _check_settings(self.k, self.alpha, value)
            self._max_norm, self._sees_all_gradients = value, False

    @property
    def fast_state(self) -> Any:
        return self.optimizer.state

    @property
    def grad_norm(self) -> Tensor | None:
        return getattr(self.optimizer, "grad_norm", self._grad_norm)

    @property
    def skipped_steps(self) -> Any:
        return getattr(self.optimizer, "skipped_steps", 0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self.param_groups[-1].update(self._settings(), counter=0, lookahead_steps=0)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def ema_weights(self) -> AbstractContextManager[None]:
        """Within this block the model holds the average that `ema_decay` keeps."""
        if not isinstance(self.optimizer, FusedOptimizer | Lookahead):  # itself, under a wrapper
            raise RuntimeError("ema_weights() needs an mmopt optimizer inside Lookahead")
        return self.optimizer.ema_weights()

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if is_capturing():
            raise RuntimeError(
                "Lookahead cannot be captured in a CUDA graph: it counts on the host"
            )
        with ExitStack() as held:  # signals wait for both steps and the counters

            def interruptible() -> Any:
                held.close()
                loss = closure()  # type: ignore[misc]
                held.enter_context(deferred_signals())
                return loss

            held.enter_context(deferred_signals())
            return self._both_steps(closure and interruptible)

    def _both_steps(self, closure: Callable[[], Any] | None) -> Any:
        groups, inner = self.param_groups, self.optimizer
        due = [not group.get("counter") for group in groups]
        fused = inner if isinstance(inner, FusedOptimizer) else None
        averages = fused is not None and all(due)
        if any(due):
            self._engine.prepare(*self._slow_step(averages))  # raises before the fast step writes
            self._hand_over(self.state, self.fast_state)
        try:
            vars(inner).update({"_averages": False} if averages else {})
            loss = self._fast_step(closure)
        finally:
            vars(inner).pop("_averages", None)
        if getattr(inner, "current_accumulation_step", 0):
            return loss
        if any(due):
            ready = self._engine.prepare(*self._slow_step(averages))
            if fused is not None:
                active = fused._engine.counters.models[:, ModelRow.ACTIVE]
                self._engine.counters.models[:, ModelRow.HELD].copy_(1 - active)
            self._engine.launch(ready)
            self._hand_over(self.state, self.fast_state)
        for group in groups:
            group["counter"] = (group.get("counter", 0) + 1) % self.k
            group["lookahead_steps"] = group.get("lookahead_steps", 0) + 1
        return loss

    def _fast_step(self, closure: Callable[[], Any] | None) -> Any:
        if (max_norm := self._max_norm) is None:
            return self.optimizer.step(closure)
        if not self._sees_all_gradients:
            if wrapper := shards.find_wrapper(self.param_groups):
                raise shards.partial_clip(wrapper)
            self._sees_all_gradients = True

        def clipped() -> Any:
            loss = closure() if closure else None
            self._grad_norm = clip_grad_norm_(parameters_of(self.param_groups), max_norm)
            return loss

        return self.optimizer.step(clipped)

    def _slow_groups(self) -> Groups:
        return [
            self._storage | group | {"lookahead_alpha": self.alpha} for group in self.param_groups
        ]

    def _slow_step(self, averages: bool) -> tuple[StepInputs, StepConfig]:
        self._hand_over(self.fast_state, self.state)
        groups = [g | {"params": []} if g.get("counter") else g for g in self._slow_groups()]
        inner, steps = self.optimizer, groups[0].get("lookahead_steps", 0)
        names = inner._model_names() if isinstance(inner, FusedOptimizer) else [""]

        def structure() -> Structure:
            model_of = getattr(inner, "_model_of", lambda group: "")
            return Structure(
                lambda group: pull_back, names, model_of, slow_alpha=Option("lookahead_alpha")
            )

        request = StepConfig(Action.PULL_BACK, [None] * len(names), averages=averages, salt=steps)
        return StepInputs.of(groups, self.state, structure), request

    def _hand_over(self, source: State, target: State) -> None:
        """This wrapper keeps none between steps, or it would bring back one that was dropped."""
        for group in self.param_groups:
            if group.get("master_weights") or group.get("ema_decay") is not None:
                for param in filter(source.get, group["params"]):
                    entries = source[param]
                    take = entries.pop if source is self.state else entries.get
                    target[param].update({key: take(key) for key in _BORROWED if key in entries})

    def _settings(self) -> dict[str, Any]:
        clip = {} if isinstance(self.optimizer, FusedOptimizer) else {CLIP_KEY: self._max_norm}
        return {_K: self.k, _ALPHA: self.alpha, **clip}

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """Has torch_optimizer's keys, and the same tensors under "state" for torch's tools."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        for group in self.param_groups:
            group.update(self._settings())
        fast = self.optimizer.state_dict()
        keys = (key for group in fast["param_groups"] for key in group["params"])
        found = (self.state.get(param, {}) for param in parameters_of(self.param_groups))
        slow = {
            key: {name: value for name, value in entries.items() if name not in _BORROWED}
            for key, entries in zip(keys, found, strict=True)
            if entries.keys() - _BORROWED
        }
        both = {key: {**fast["state"].get(key, {}), **entries} for key, entries in slow.items()}
        saved = {
            "fast_state": fast["state"],
            "slow_state": slow | {k: v for k, v in self.state.items() if not isinstance(k, Tensor)},
            "param_groups": checkpoint.plain(fast["param_groups"]),
            "state": fast["state"] | both,
        }
        return checkpoint.through_hooks(self._optimizer_state_dict_post_hooks, self, saved)

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.copy() if isinstance(state_dict, dict) else state_dict
        saved = checkpoint.through_hooks(self._optimizer_load_state_dict_pre_hooks, self, saved)
        if isinstance(saved, dict) and "state" in saved and "fast_state" not in saved:
            saved = self._split(saved)
        for key in ("fast_state", "slow_state"):
            checkpoint.check_outline(saved, key)
        fast = {"state": saved["fast_state"], "param_groups": saved["param_groups"]}
        settings = self._settings() | dict(*saved["param_groups"][:1])
        _check_settings(settings[_K], settings[_ALPHA], settings.get(CLIP_KEY))
        with torch.inference_mode(False):
            slow = self._loaded_slow_state(fast, saved["slow_state"])
            self.optimizer.load_state_dict(fast)
        self.k, self.alpha = settings[_K], settings[_ALPHA]
        if not isinstance(self.optimizer, FusedOptimizer):
            self.clip_grad_norm = settings[CLIP_KEY]
        self.state.clear()
        self.state.update(slow)
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _split(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Divides "state", which is all that torch.distributed.checkpoint keeps."""
        checkpoint.check_outline(saved)
        fast, slow = dict(saved["state"]), {}
        for key in (key for group in saved["param_groups"] for key in group["params"]):
            if SLOW in fast.get(key, ()):
                fast[key] = dict(fast[key])
                slow[key] = {SLOW: fast[key].pop(SLOW)}
        # Unflattening brings back only the keys of `self.state`.
        if slow and _has_moments(self.fast_state.values()) and not _has_moments(fast.values()):
            raise checkpoint.damaged(
                "it lacks the inner optimizer's state: turn flatten_optimizer_state_dict off"
            )
        return saved | {"fast_state": fast, "slow_state": slow}

    def _loaded_slow_state(self, fast: dict[str, Any], saved: Group) -> dict[Any, Any]:
        groups, inner = self._slow_groups(), self.optimizer
        pairs = (
            inner._pair_groups(inner._upgraded(fast)["param_groups"])
            if isinstance(inner, FusedOptimizer)
            else checkpoint.pair_by_position(groups, fast["param_groups"])
        )
        keys = [key for _, keys in pairs for key in keys]
        listed = set(keys)
        state = checkpoint.copied({key: saved[key] for key in saved if key not in listed})
        params = ((param, group) for group in groups for param in group["params"])
        for position, (key, (param, group)) in enumerate(zip(keys, params, strict=True)):
            if entries := saved.get(key):
                extras = {name: value for name, value in entries.items() if name != SLOW}
                slow = checkpoint.loaded_slow(param, group, entries, label_of(groups, position))
                state[param] = slow | checkpoint.copied(extras, param.device)
        return state

    def __repr__(self) -> str:
        return f"Lookahead(k={self.k}, alpha={self.alpha}, optimizer={self.optimizer!r})"
