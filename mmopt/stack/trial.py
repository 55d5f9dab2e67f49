"""The first pass of each kind, which looks at every operator for a reason to loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils import _pytree as pytree

from .batching import Batching
from .operators import RULES, Rows, Unbatchable

# A loop without gradients frees each member's activations before the next, and so stays in cache.
_CACHE_BYTES = 8 << 20
_BUSY_BYTES = 1 << 17
"""From this size of one member's activation, an operator's overhead no longer matters."""
_VIEW_OR_COPY = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous")
_ASSIGNMENTS = ("__setitem__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ifloordiv__")


class Trial(Batching):
    def __init__(self, size: int, weights_and_inputs: Sequence[Tensor]) -> None:
        super().__init__(size)
        self._differentiates = torch.is_grad_enabled()
        self._unwritable: dict[int, tuple[Tensor, str]] = {}
        """By address. Holding the tensors keeps their addresses from being used again."""
        # A write to these could not be undone if the pass failed.
        self._forbid_writes(weights_and_inputs, "a weight or an input")

    def _forbid_writes(self, tensors: Sequence[Tensor], what: str) -> None:
        for tensor in tensors:
            if address := self._address(tensor):
                self._unwritable.setdefault(address, (tensor, what))

    def _address(self, tensor: Tensor) -> int:
        rows = self.rows(tensor)
        return rows.untyped_storage().data_ptr() if torch._C._has_storage(rows) else 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")
        if isinstance(target, Tensor) and (found := self._unwritable.get(self._address(target))):
            raise Unbatchable(f"forward() changes {found[1]} in place, with {name}")
        result = super().__torch_function__(func, types, args, kwargs)
        if not isinstance(result, Tensor) or (rows := self.rows(result)) is result:
            return result
        if name in _VIEW_OR_COPY:
            # Which of the two it is depends on the layout, and a member's own may be another.
            if args and (name == "contiguous" or self._address(args[0]) != self._address(result)):
                self._forbid_writes([args[0], result], "a reshaped tensor")
        elif target is None and torch._C._is_any_autocast_enabled():
            args, kwargs = self._of_first((args, kwargs))
            with temporarily_clear_interpreter_stack():
                expected = func(*args, **kwargs).dtype
            if result.dtype != expected:
                raise Unbatchable(f"batched, {name} gives {result.dtype} under autocast")
        is_large = rows.nbytes > max(_CACHE_BYTES, self.size * _BUSY_BYTES)
        if is_large and func in RULES and rows.is_cpu and not self._differentiates:
            raise Unbatchable("without gradients, a loop is faster on activations this large")
        return result

    def _of_first(self, arguments: Any) -> Any:
        """Copies of the first member's."""

        def copy(tensor: Tensor) -> Tensor:
            found = self._unwrapped(tensor)
            return (found.all[0] if isinstance(found, Rows) else found).detach().clone()

        return pytree.tree_map_only(Tensor, copy, arguments)
