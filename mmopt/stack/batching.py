"""torch's batching, with the operators that have a rule here taken over."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.vmap import lazy_load_decompositions
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .operators import RULES, Rows

_functorch: Any = torch._C._functorch

# A mode is off while it handles a function, so it would miss the products inside this one. The
# copy has the same code, and does not hand itself to the mode.
_ATTENTION = functional.multi_head_attention_forward
_open_attention = types.FunctionType(
    _ATTENTION.__code__,
    _ATTENTION.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=_ATTENTION.__defaults__,
)
_GET_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class Batching(TorchFunctionMode):
    """Inside `level()`, a wrapped tensor looks like one member's and stands for all members'.

    This is what `torch.vmap` does, from the parts that it is made of, because a rule has to reach
    the rows of a wrapped tensor, and the public way to do so takes longer than a small layer.
    """

    def __init__(self, size: int) -> None:
        self.size, self._level = size, 0

    @contextmanager
    def level(self) -> Iterator[None]:
        lazy_load_decompositions()
        # Checkpointing would run the code again later, on the first member's tensors alone.
        with torch.autograd.graph.disable_saved_tensors_hooks("it uses activation checkpointing"):
            self._level = _functorch._vmap_increment_nesting(self.size, "different")
            # Where torch has no rule for an operator it loops, which is right, and no slower.
            _functorch._set_vmap_fallback_warning_enabled(False)
            try:
                yield
            finally:
                _functorch._set_vmap_fallback_warning_enabled(True)
                _functorch._vmap_decrement_nesting()

    def wrap(self, rows: Tensor) -> Tensor:
        return _functorch._add_batch_dim(rows, 0, self._level)

    def result(self, tensor: Tensor) -> Tensor:
        """Contiguous, as the result of a loop is."""
        return _functorch._remove_batch_dim(tensor, self._level, self.size, 0).contiguous()

    def _unwrapped(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        rows, axis = _functorch._unwrap_batched(value, self._level)
        return value if axis is None else Rows(rows.movedim(axis, 0) if axis else rows)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (rule := RULES.get(func)) and _functorch.maybe_current_level() == self._level:
            result = self._by_rule(rule, args, kwargs)
            if result is not None:
                return self.wrap(result)
        elif func is _ATTENTION:
            with self:
                return _open_attention(*args, **kwargs)
        elif func is Tensor.view:
            return _view(*args, **kwargs)
        elif func is Tensor.view_as:
            return Tensor.reshape_as(*args, **kwargs)
        elif func == _GET_REQUIRES_GRAD:  # a wrapper always says no
            return self.rows(args[0]).requires_grad
        return func(*args, **kwargs)

    def _by_rule(
        self, rule: Callable[..., Tensor | None], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor | None:
        layer = _functorch.pop_dynamic_layer_stack()
        try:
            args = list(map(self._unwrapped, args))
            if kwargs:
                kwargs = {key: self._unwrapped(value) for key, value in kwargs.items()}
            return rule(self.size, *args, **kwargs)
        finally:
            _functorch.push_dynamic_layer_stack(layer)

    def rows(self, tensor: Tensor) -> Tensor:
        """What a tensor wraps, with the members along any axis; or the tensor itself."""
        return _functorch._unwrap_batched(tensor, self._level)[0]


def _view(tensor: Tensor, *shape: Any, **named: Any) -> Tensor:
    """A rule may lay out its result otherwise than the operator does for one member."""
    try:
        return tensor.view(*shape, **named)
    except RuntimeError:
        return tensor.reshape(*shape, *named.values())
