"""Members that are alike, and the pass that runs the first one's code on the tensors of all."""

import pickle
import random
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .batching import Batching
from .columns import Column, operands
from .likeness import Member
from .linear import Perceptron
from .operators import Unbatchable
from .results import unbatched
from .stamps import Addresses
from .trial import Trial
from .watch import Parts, Snapshot, Watch

_MOST_SIGNATURES = 256


class KeepsState(Unbatchable):
    """The forward pass changed its module, which each member has to do for itself."""


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_rows: bool
    """Whether each tensor has a row for each member."""

    def tensors(self) -> list[Tensor]:
        leaves = self.args if self._is_flat() else pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def _is_flat(self) -> bool:
        return not self.kwargs and all(type(arg) is Tensor for arg in self.args)

    def is_one_batch_of_vectors(self) -> bool:
        return self._is_flat() and self.args[0].dim() == 2 + self.has_rows

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Call":
        if self._is_flat():
            return Call(tuple(tensors), {}, False)
        rest = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(rest), (self.args, self.kwargs))
        return Call(args, kwargs, False)

    def signature(self) -> tuple[Any, ...]:
        """Calls that agree in this nearly always take one path through a module."""
        values = (*self.args, *self.kwargs.values())
        return (
            self.has_rows,
            torch.is_grad_enabled(),
            torch._C._is_any_autocast_enabled(),
            *self.kwargs,
            *[value if isinstance(value, bool | str) else type(value) for value in values],
            *[tensor.shape for tensor in self.tensors()],
        )


class Batch:
    def __init__(
        self,
        members: Sequence[Member],
        columns: dict[str, Column],
        aliases: list[Tensor],
        parts: Parts,
    ) -> None:
        """`aliases` are frozen tensors that count as common because they share their memory."""
        first = members[0]
        self.size, self.columns, self._module = len(members), list(columns.values()), first.module
        self._places = [
            [place for path, place in first.places.items() if first.tensors[path] is tensor]
            for tensor in (column.members[0] for column in self.columns)
        ]
        # Buffers of modules that all members hold are here too.
        self._buffers = {
            path: columns[path].stacked if path in columns else tensor
            for path, tensor in first.tensors.items()
            if not isinstance(tensor, nn.Parameter) and first.paths[id(tensor)] == path
        }
        self._common_parameters = [
            tensor for tensor in first.module.parameters() if first.paths[id(tensor)] not in columns
        ]
        self._common_buffers = self._buffers.keys() - columns.keys()
        is_perceptron = Perceptron.suits(first.module, columns)
        self._perceptron = Perceptron(first.module, columns) if is_perceptron else None
        self._aliases = Addresses(aliases)
        _keep_freed_memory()
        # Apart, because every pass writes to the first member's dicts.
        self._first = Snapshot(first.parts)
        self._rest = Watch(parts.update(*(member.parts for member in members[1:])))
        self._proven: dict[tuple[Any, ...], list[str]] = {}
        """The kinds of call that have been batched, and the buffers that each writes."""

    def is_intact(self) -> bool:
        return all(map(Column.is_intact, self.columns))

    def is_current(self) -> bool:
        return (
            self._first.is_unchanged()
            and self._rest.is_unchanged()
            and self.is_intact()
            and self._aliases.is_unchanged()
            and not any(alias.requires_grad for alias in self._aliases.tensors)
        )

    def clear_gradients(self) -> None:
        for column in self.columns:
            column.clear_gradients()
        for tensor in (*self._common_parameters, *self._aliases.tensors):
            tensor.grad = None

    def run(self, call: Call, signature: tuple[Any, ...]) -> Any:
        """Raises Unbatchable, with nothing changed, where a loop has to do it."""
        written = self._proven.get(signature)
        if written is not None and self._perceptron and call.is_one_batch_of_vectors():
            return self._perceptron(operands(self.columns), call.args[0])
        paths = self._buffers if written is None else written
        before = {path: self._buffers[path].clone() for path in paths}
        try:
            if written is None:
                return self._try(call, signature, before)
            return self._pass(call, Batching(self.size))
        except Unbatchable:
            self._proven.pop(signature, None)
            for path in self._changed(before):
                self._buffers[path].data.copy_(before[path])
            raise

    def _try(self, call: Call, signature: tuple[Any, ...], before: dict[str, Tensor]) -> Any:
        """The first pass of its kind, which is checked more closely."""
        if self.size == 1 and not self._perceptron:
            raise Unbatchable("one member runs faster by itself")
        weights = [column.stacked for column in self.columns if column.are_parameters]
        generators = _host_generators()
        result = self._pass(call, Trial(self.size, [*weights, *call.tensors()]))
        if _host_generators() != generators:
            raise Unbatchable("forward() draws random numbers from Python or NumPy")
        written = self._changed(before)
        if common := self._common_buffers.intersection(written):
            raise Unbatchable(f"each member updates {min(common)!r}, which all of them hold")
        if len(self._proven) >= _MOST_SIGNATURES:
            self._proven.clear()
        self._proven[signature] = written
        return result

    def _changed(self, before: dict[str, Tensor]) -> list[str]:
        """By value, since BatchNorm leaves the version counters of its statistics as they are."""
        return [
            path
            for path, old in before.items()
            if ((self._buffers[path] != old) & (old == old)).any()
        ]

    def _pass(self, call: Call, batching: Batching) -> Any:
        stacked = operands(self.columns)
        try:
            with batching.level():
                if call.has_rows:
                    call = call.with_tensors(map(batching.wrap, call.tensors()))
                weights = list(map(batching.wrap, stacked))
                for column, weight in zip(self.columns, weights, strict=True):
                    weight._is_param = column.are_parameters  # type: ignore[attr-defined]
                self._put(weights)
                with batching:
                    result = self._module(*call.args, **call.kwargs)
                for (registry, key), weight in self._holders(weights):
                    if registry.get(key) is not weight:
                        raise KeepsState(f"forward() assigns {key!r}")
                result = unbatched(result, batching.result)
        except Unbatchable:
            raise
        except Exception as error:
            text = str(error).strip().partition("\n")[0]
            raise Unbatchable(f"batching failed with {type(error).__name__}: {text}") from error
        finally:
            self._put([column.members[0] for column in self.columns])
            if keeps_state := not self._first.is_unchanged():
                self._first.restore()
        if keeps_state:
            raise KeepsState("forward() changes an attribute of its module")
        return result

    def _holders(self, tensors: list[Tensor]) -> list[tuple[tuple[dict[str, Any], str], Tensor]]:
        pairs = zip(self._places, tensors, strict=True)
        return [(place, tensor) for places, tensor in pairs for place in places]

    def _put(self, tensors: list[Tensor]) -> None:
        for (registry, key), tensor in self._holders(tensors):
            registry[key] = tensor


def _host_generators() -> bytes:
    """Their state. One pass would give all members the same draws from them."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


@cache
def _keep_freed_memory() -> None:
    """Allocates a block, and frees it untouched.

    glibc returns free memory to the system beyond twice the largest block that it has seen freed,
    up to 32 MiB. A stack's activations would then be faulted in anew at every step, which takes
    longer than the pass.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
