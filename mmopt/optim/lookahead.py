"""Lookahead."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..dispatch.choice import check_backend
from ..dispatch.engine import Engine, is_capturing
from ..plan.block import Settings
from ..plan.state import MASTER_KEYS, STORAGE_DEFAULTS
from ..plan.survey import label_of
from ..plan.tensors import Groups, parameters_of
from ..rules.stages import pull_back
from . import checkpoint
from .base import FusedOptimizer
from .clip import clip_grad_norm_
from .options import COUNT, FRACTION, LIMIT, check_group, check_number
from .slow_weights import SLOW, loaded_slow, pull_slow_weights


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
        check_number("k", k, COUNT)
        check_number("alpha", alpha, FRACTION)
        check_group(pull_back, {"lookahead_alpha": alpha, **STORAGE_DEFAULTS, **storage})
        check_backend(backend, pull_back)
        if clip_grad_norm is not None:
            check_number("clip_grad_norm", clip_grad_norm, LIMIT)
        if isinstance(optimizer, FusedOptimizer):
            for options in (optimizer.defaults, *optimizer.param_groups):
                options.update(storage)
            optimizer.clip_grad_norm = clip_grad_norm or optimizer.clip_grad_norm
            clip_grad_norm = None
        elif storage.get("master_weights"):
            raise ValueError("master_weights needs an mmopt optimizer inside Lookahead")
        self.optimizer, self.k, self.alpha, self.backend = optimizer, k, alpha, backend
        self._max_norm, self._storage = clip_grad_norm, STORAGE_DEFAULTS | storage
        self._grad_norm: Tensor | None = None
        self.defaults = {"k": k, "alpha": alpha, **optimizer.defaults}
        self.state = defaultdict(dict)
        for group in self.param_groups:
            group.update(counter=0, lookahead_steps=0)
        self._engine = Engine(pull_back, backend)
        self.__setstate__({})  # makes the hook tables, as Optimizer.__init__ would

    __getstate__ = FusedOptimizer.__getstate__  # type: ignore[assignment]

    @property
    def param_groups(self) -> Groups:  # type: ignore[override]
        """The inner optimizer's, even after it has replaced them."""
        return self.optimizer.param_groups

    @property
    def fast_state(self) -> Any:
        return self.optimizer.state

    @property
    def grad_norm(self) -> Tensor | None:
        return getattr(self.optimizer, "grad_norm", self._grad_norm)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self.param_groups[-1].update(counter=0, lookahead_steps=0)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if is_capturing():
            raise RuntimeError(
                "Lookahead cannot be captured in a CUDA graph: it counts on the host"
            )
        loss = self._fast_step(closure)
        if getattr(self.optimizer, "current_accumulation_step", 0):
            return loss
        groups = self.param_groups
        if not all(group.get("counter") for group in groups):
            salt = groups[0].get("lookahead_steps", 0)
            self._borrow_masters()
            pull_slow_weights(self._engine, self._slow_groups(), self.state, Settings(salt=salt))
        for group in groups:
            group["counter"] = (group.get("counter", 0) + 1) % self.k
            group["lookahead_steps"] = group.get("lookahead_steps", 0) + 1
        return loss

    def _fast_step(self, closure: Callable[[], Any] | None) -> Any:
        if (max_norm := self._max_norm) is None:
            return self.optimizer.step(closure)

        def clipped() -> Any:
            loss = closure() if closure else None
            self._grad_norm = clip_grad_norm_(parameters_of(self.param_groups), max_norm)
            return loss

        return self.optimizer.step(clipped)

    def _slow_groups(self) -> Groups:
        return [
            self._storage | group | {"lookahead_alpha": self.alpha} for group in self.param_groups
        ]

    def _borrow_masters(self) -> None:
        """The slow step has to move the exact weights that the inner optimizer keeps."""
        for group in self.param_groups:
            for param in group["params"] if group.get("master_weights") else ():
                fast = self.fast_state.get(param, {})
                self.state[param].update({key: fast[key] for key in MASTER_KEYS if key in fast})

    def state_dict(self) -> dict[str, Any]:
        fast = self.optimizer.state_dict()
        keys = (key for group in fast["param_groups"] for key in group["params"])
        pairs = zip(
            keys, (self.state.get(p, {}) for p in parameters_of(self.param_groups)), strict=True
        )
        return {
            "fast_state": fast["state"],
            "slow_state": {key: {SLOW: entries[SLOW]} for key, entries in pairs if SLOW in entries},
            "param_groups": fast["param_groups"],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key in ("fast_state", "slow_state"):
            checkpoint.check_outline(state_dict, key)
        saved_groups, groups = state_dict["param_groups"], self._slow_groups()
        fast = {"state": state_dict["fast_state"], "param_groups": saved_groups}
        pairs = (
            self.optimizer._pair_groups(self.optimizer._upgraded(fast)["param_groups"])
            if isinstance(self.optimizer, FusedOptimizer)
            else checkpoint.pair_by_position(groups, saved_groups)
        )
        slow, position = {}, 0
        for group, (_, keys) in zip(groups, pairs, strict=True):
            for param, key in zip(group["params"], keys, strict=True):
                saved = state_dict["slow_state"].get(key, {})
                slow[param] = loaded_slow(param, group, saved, label_of(groups, position))
                position += 1
        self.optimizer.load_state_dict(fast)
        self.state.clear()
        self.state.update({param: entries for param, entries in slow.items() if entries})

    def __repr__(self) -> str:
        return f"Lookahead(k={self.k}, alpha={self.alpha}, optimizer={self.optimizer!r})"
