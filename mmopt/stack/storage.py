"""A stack's columns. This is the only place where members' memory moves."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import without_modes
from .columns import Column, is_dense
from .stamps import stamp_contents


def named_tensors(member: nn.Module) -> dict[str, Tensor]:
    return dict((*member.named_parameters(), *member.named_buffers()))


def _stackable(members: Iterable[nn.Module]) -> dict[str, list[Tensor]]:
    """By name, the tensors that are alike in all members, and that own their whole storage."""
    named = list(map(named_tensors, members))
    dense = [tensor for own in named for tensor in own.values() if is_dense(tensor)]
    holders = Counter(tensor.untyped_storage().data_ptr() for tensor in dense)

    def form(tensor: Tensor | None) -> tuple[Any, ...] | None:
        if tensor is None or not is_dense(tensor) or tensor.is_inference() or not tensor.is_leaf:
            return None
        storage, is_parameter = tensor.untyped_storage(), isinstance(tensor, nn.Parameter)
        if holders[storage.data_ptr()] > 1 or not storage.nbytes() == tensor.nbytes > 0:
            return None
        if (tensor.is_cpu and tensor.is_shared()) or 0 in tensor.stride():
            return None
        if tensor.requires_grad and not (is_parameter and tensor.grad_dtype == tensor.dtype):
            return None
        return is_parameter, tensor.shape, tensor.dtype, tensor.device

    forms = {path: {form(own.get(path)) for own in named} for path in named[0]}
    paths = [path for path, found in forms.items() if len(found) == 1 and None not in found]
    return {path: [own[path] for own in named] for path in paths}


class _Layout:
    """Where the gradients of an optimizer's parameters are, given the columns that have them."""

    def __init__(self, params: Sequence[Tensor], columns: list[Column]) -> None:
        self.params, self.columns = list(params), columns
        self.stamp = stamp_contents((self.params,))
        places = {
            id(member): (index, row)
            for index, column in enumerate(columns)
            for row, member in enumerate(column.members)
        }
        self.others = [param for param in params if id(param) not in places]
        places |= {id(param): (len(columns) + i, -1) for i, param in enumerate(self.others)}
        self.rows = [places[id(param)][1] for param in params]
        # With two more, itemgetter returns a tuple however few parameters there are.
        self.spread = itemgetter(*(places[id(param)][0] for param in params), -1, -1)
        listed = set(map(id, params))
        self.whole = [c for c in columns if listed.issuperset(map(id, c.members))]
        cleared = {id(member) for column in self.whole for member in column.members}
        self.apart = [param for param in params if id(param) not in cleared]


class Storage:
    def __init__(self) -> None:
        self._columns: list[Column] = []
        self._layouts: dict[str, _Layout] = {}

    def __del__(self, is_exiting: Any = sys.is_finalizing) -> None:
        """Members and columns refer to each other, and would wait for the cycle collector."""
        for column in () if is_exiting() else self._columns:
            with without_modes():
                column.dissolve()

    def restack(self, members: Iterable[nn.Module]) -> None:
        old = {id(column.members[0]): column for column in self._columns}
        self._columns, self._layouts = [], {}
        for tensors in _stackable(members).values():
            column = old.pop(id(tensors[0]), None)
            self._columns.append(column if column and column.holds(tensors) else Column(tensors))
        for column in old.values():
            column.dissolve()

    def release(self, member: nn.Module) -> None:
        """Gives a member that has left memory of its own, so that the others' can be freed."""
        own = set(map(id, named_tensors(member).values()))
        for column in self.columns():
            column.dissolve()
            for tensor in column.members:
                if id(tensor) in own:
                    with torch.inference_mode(False):
                        tensor.data = tensor.data.clone()

    def columns(self) -> list[Column]:
        """A column is given up for good once somebody has pointed a member elsewhere."""
        for column in self._columns:
            if not column.is_intact():
                column.dissolve()
        self._columns = [column for column in self._columns if not column.is_dissolved]
        return list(self._columns)

    def note_writes(self, _grads: Any) -> None:
        """A hook for the start of a backward pass. It keeps the columns while the graph lasts."""
        for column in self._columns:
            if not column.is_dissolved:
                column.note_writes()

    def _layout(self, use: str, params: Sequence[Tensor], columns: list[Column]) -> _Layout:
        layout, stamp = self._layouts.get(use), stamp_contents((params,))
        if layout is None or layout.columns != columns or layout.stamp != stamp:
            layout = self._layouts[use] = _Layout(params, columns)
        return layout

    def step_gradients(self, params: Sequence[Tensor]) -> tuple[list[Tensor | None], list[int]]:
        columns = [c for c in self._columns if c.are_parameters and not c.is_dissolved]
        columns = [column for column in columns if not column.has_own_gradients()]
        layout = self._layout("step", params, columns)
        grads = [column.stacked.grad for column in columns]
        grads += [param.grad for param in layout.others]
        return list(layout.spread([*grads, None])[:-2]), layout.rows

    def clear_gradients(self, params: Sequence[Tensor]) -> None:
        columns = [c for c in self._columns if c.are_parameters and not c.is_dissolved]
        layout = self._layout("clear", params, columns)
        for column in layout.whole:
            column.clear_gradients()
        for param in layout.apart:
            param.grad = None
