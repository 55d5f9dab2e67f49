"""An optimizer for one model, made from a rule."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..engine import Action, StepConfig, StepInputs
from ..engine.config import Schedule
from ..engine.engine import is_intercepting
from ..plan.storage import MEMORY_DEFAULTS, STORAGE_DEFAULTS
from ..rules import spikes
from ..rules.definition import Rule
from ..rules.muon import muon
from ..rules.trace import trace
from . import average
from .base import FusedOptimizer
from .in_backward import BackwardSteps
from .options import PER_OPTIMIZER, check_flag, with_plain_options

_SLOW_STEP = Schedule(slow_every=1)


class RuleOptimizer(FusedOptimizer):
    """Subclass it and set `rule`. The constructor's arguments are then `params`, the rule's
    options, and these keywords:

    clip_grad_norm: clips the 2-norm of all gradients as part of the step, leaving `.grad` as it is.
        If the norm is not finite the step changes nothing.
    backend: "auto", "cuda", "triton", "cpu" or "torch".
    stochastic_rounding, master_weights, state_dtype: how weights and state are kept.
    ema_decay: keeps a moving average of the weights, for `ema_weights()`.
    clip_spikes: clips each tensor's gradient to this many times its usual norm. "auto" means 1.25
        with `step_in_backward`, and otherwise None.
    step_in_backward: updates tensors during the backward pass, and frees their gradients.
    offload_state: keeps the state of GPU parameters in pinned host memory.
    """

    accepts: ClassVar[Mapping[str, Any]] = {}
    """Keywords of the class being replaced that are no part of the formula, with their defaults."""
    storage_defaults: ClassVar[Mapping[str, Any]] = STORAGE_DEFAULTS
    positional: ClassVar[str]
    """The arguments that may follow `params` by position, where they are not just the rule's."""
    needs_own_methods: ClassVar[str] = ""
    """Methods without which the rule is of no use, so that no other optimizer may run it."""
    signature: ClassVar[inspect.Signature]
    _by_position: ClassVar[list[str]]
    _usual: ClassVar[dict[str, Any]]
    """The signature's arguments that have defaults, with those."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "rule" not in vars(cls):
            return
        if "lr" not in cls.rule.options:
            raise TypeError(f"rule {cls.rule.name} needs the option lr")
        Parameter = inspect.Parameter
        arguments = {"params": Parameter.empty, **cls.rule.options}
        arguments |= {**cls.accepts, **PER_OPTIMIZER, **cls.storage_defaults}
        arguments |= MEMORY_DEFAULTS | {"clip_spikes": "auto"}
        ordered = [p.name for p in cls.rule.parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        ordered = ["params", *(vars(cls).get("positional", "").split() or ordered)]
        cls.signature = inspect.Signature(
            [
                Parameter(k, Parameter.POSITIONAL_OR_KEYWORD, default=arguments.pop(k))
                for k in ordered
            ]
            + [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in arguments.items()]
        )
        declared = cls.signature.parameters.values()
        cls._usual = {p.name: p.default for p in declared if p.default is not p.empty}
        cls._by_position = ordered
        cls.__doc__ = cls.__doc__ or cls.rule.formula.__doc__
        if "__init__" not in vars(cls):
            # One of its own, to carry the signature that help() and config libraries read.
            def __init__(self: RuleOptimizer, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            self = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
            __init__.__signature__ = inspect.Signature([self, *declared])  # type: ignore[attr-defined]
            # jsonargparse, under LightningCLI, looks for the class's stub in this module.
            __init__.__module__ = cls.__module__
            cls.__init__ = __init__  # type: ignore[method-assign]

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """LightningCLI looks a short name such as AdamW up among these, and refuses one that two
        classes have. So the names of torch.optim are left to torch."""
        found: list[Any] = []
        for kind in type.__subclasses__(cls):
            found += kind.__subclasses__() if hasattr(torch.optim, kind.__name__) else [kind]
        return found

    @classmethod
    def bind(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The constructor's arguments by name, with defaults filled in."""
        given = dict(zip(cls._by_position, args, strict=False), **kwargs)
        options = cls._usual | given
        has_all = options.keys() == cls.signature.parameters.keys()
        if not has_all or len(given) < len(args) + len(kwargs):
            try:  # This finds the cause. It is slow, so it runs only when there is one.
                cls.signature.bind(*args, **kwargs)
            except TypeError as error:
                names = ", ".join(list(cls.signature.parameters)[1:])
                raise TypeError(f"{cls.__name__}: {error}; its options are {names}") from None
        if trace(cls.rule).param is None and cls.rule is not muon:
            raise TypeError(f"rule {cls.rule.name} never assigns to x.param")
        options = with_plain_options(cls.rule, options) | dict(cls.rule.extras)
        if options["clip_spikes"] == "auto":
            options["clip_spikes"] = spikes.DEFAULT_LIMIT if options["step_in_backward"] else None
        for key, off in MEMORY_DEFAULTS.items():
            if options[key] is off:
                del options[key]
        return options

    @classmethod
    def rule_for(cls, groups: list[dict[str, Any]]) -> Rule:
        """The form of the rule that suits these groups' options."""
        return cls.rule

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = self.bind(*args, **kwargs)
        self._kind = type(self)
        self._in_backward: BackwardSteps | None = None
        self._given = frozenset([*kwargs, *self._by_position[: len(args)]])
        params = defaults.pop("params")
        params = params if isinstance(params, Tensor) else list(params)
        has_groups = isinstance(params, list) and params and isinstance(params[0], dict)
        groups = [g for g in params if isinstance(g, dict)] if has_groups else []
        own = [defaults | group for group in groups if group.get("rule") is None]
        if (rule := self.rule_for(own or [defaults])) is not self.rule:
            self.rule = rule
        clip_grad_norm, backend, in_backward = (defaults.pop(key) for key in PER_OPTIMIZER)
        super().__init__(params, defaults, clip_grad_norm, backend)
        self._unscales = clip_grad_norm is not None or any(
            map(defaults.get, ("fused", "capturable"))
        )
        self.step_in_backward = in_backward

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state.get("_in_backward") is not None:  # A copy hooks its own parameters.
            self._in_backward = BackwardSteps(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Lightning refuses to clip for an optimizer with this flag, so it is set only where torch
        would set it, or where the step has to see a GradScaler. Lightning clips in the closure."""
        if self._in_backward:
            return not self._shared.runs_closure
        return self._unscales or is_intercepting()  # Under `graphed` a scaler must not wait.

    @property
    def step_in_backward(self) -> bool:
        return self._in_backward is not None

    @step_in_backward.setter
    def step_in_backward(self, value: bool) -> None:
        check_flag("step_in_backward", value)
        if "_in_backward" not in vars(self):  # This is Fabric's wrapper, which subclasses.
            self.optimizer.step_in_backward = value  # type: ignore[attr-defined]
            return
        if old := self._in_backward:
            old.refuse_if_under_way("setting step_in_backward")
        self._in_backward = BackwardSteps(self) if value else None
        if old:
            old.unhook()

    @property
    def backends_used(self) -> set[str]:
        return super().backends_used | (
            self._in_backward.backends() if self._in_backward else set()
        )

    def _packed(self) -> dict[str, Any]:
        if self._in_backward:
            self._in_backward.refuse_if_under_way("state_dict()")
        return super()._packed()

    def _load(self, saved: dict[str, Any]) -> None:
        if self._in_backward:
            self._in_backward.join()
        super()._load(saved)

    def _loaded(self) -> None:
        if self._in_backward:
            self._in_backward.reset()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, before clipping; None without `clip_grad_norm`."""
        if self.clip_grad_norm is None or self._engine.plan is None:
            return None
        return self._engine.counters.norms()[0]

    def _update(self) -> None:
        only_makes_state = not self.state and self._only_makes_state()
        if self._in_backward:
            self._in_backward.finish(self)
        else:
            config = StepConfig(Action.UPDATE, (self._shared.max_norm,), *self._scaling())
            if self._lookahead and self._lookahead[0]:
                config = config._replace(update=1, schedule=_SLOW_STEP)
            self._engine.step(StepInputs.of(self.param_groups, self.state, self._structure), config)
        if only_makes_state:
            average.start_afresh(self.state)
