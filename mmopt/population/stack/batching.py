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

from .operators import RULES, Rows, Unbatchable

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

# A loop without gradients frees each member's activations before the next, and so stays in cache.
_CACHE_BYTES = 8 << 20
_BUSY_BYTES = 1 << 17
"""From this size of one member's activation, an operator's overhead no longer matters."""


class Batching(TorchFunctionMode):
    """Inside `level()`, a wrapped tensor looks like one member's and stands for all members'.

    This is what `torch.vmap` does, from the parts that it is made of, because a rule has to reach
    the rows of a wrapped tensor, and the public way to do so takes longer than a small layer.
    """

    def __init__(self, size: int) -> None:
        self.size, self._level = size, 0
        self._copies: list[tuple[Tensor, int]] = []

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
        if any(tensor._version != version for tensor, version in self._copies):
            raise Unbatchable("forward() writes through a view that batching had to copy")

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
            return self._view(*args, **kwargs)
        elif func == _GET_REQUIRES_GRAD:  # a wrapper always says no
            return _functorch._unwrap_batched(args[0], self._level)[0].requires_grad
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

    def _view(self, tensor: Tensor, *shape: Any, **named: Any) -> Tensor:
        """The members' axis may lie between two that are adjacent in a member's own tensor."""
        try:
            return tensor.view(*shape, **named)
        except RuntimeError:
            copy = tensor.reshape(*shape, *named.values())
        for wrapped in (tensor, copy):
            rows = _functorch._unwrap_batched(wrapped, self._level)[0]
            if not rows.is_inference():
                self._copies.append((rows, rows._version))
        return copy


class Trial(Batching):
    """Also refuses writes that could not be undone, and passes that are known to be slower."""

    def __init__(self, size: int, protected: Sequence[Tensor]) -> None:
        super().__init__(size)
        self._protected = set(map(_storage, protected)) - {0}
        self._differentiates = torch.is_grad_enabled()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, named = getattr(func, "__name__", ""), kwargs or {}
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if args and (in_place or named.get("inplace")) else named.get("out")
        if isinstance(target, Tensor):
            rows = _functorch._unwrap_batched(target, self._level)[0]
            if _storage(rows) in self._protected:
                raise Unbatchable(f"forward() changes a weight or an input in place, with {name}")
        result = super().__torch_function__(func, types, args, kwargs)
        if func in RULES and not self._differentiates:
            rows = _functorch._unwrap_batched(result, self._level)[0]
            if rows.is_cpu and rows.nbytes > max(_CACHE_BYTES, self.size * _BUSY_BYTES):
                raise Unbatchable("without gradients, a loop is faster on activations this large")
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if torch._C._has_storage(tensor) else 0
