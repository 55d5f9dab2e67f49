"""A stack's columns. This is the only place where members' memory moves."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import base_of, without_modes
from .columns import Column, Columns, ids_of, is_dense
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
    """Sorts an optimizer's parameters into whole columns and others."""

    def __init__(self, params: Sequence[Tensor], columns: list[Column]) -> None:
        self.params = list(params)
        self.key = stamp_contents((self.params,)), columns
        listed = set(map(id, params))
        self.columns = [column for column in columns if listed.issuperset(map(id, column.members))]
        places = {
            id(member): (index, row)
            for index, column in enumerate(self.columns)
            for row, member in enumerate(column.members)
        }
        self.others = [param for param in params if id(param) not in places]
        places |= {id(param): (i, -1) for i, param in enumerate(self.others, len(self.columns))}
        self.sources = [places[id(param)][0] for param in params]
        """For each parameter, where its gradient is among the columns' and then the others'."""
        self.rows = [places[id(param)][1] for param in params]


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
        old = self.columns()
        self._columns, self._layouts = [], {}
        for tensors in _stackable(members).values():
            key = ids_of(tensors)
            self._columns.append(old.pop(key) if key in old else Column(tensors))
        for column in old.values():
            column.dissolve()

    def release(self, member: nn.Module) -> None:
        """Gives a member that has left memory of its own, so that the others' can be freed."""
        own = set(map(id, named_tensors(member).values()))
        for column in self.columns().values():
            column.dissolve()
            for tensor in column.members:
                if id(tensor) in own:
                    with torch.inference_mode(False):
                        tensor.data = tensor.data.clone()

    def columns(self) -> Columns:
        """A column is given up for good once somebody has pointed a member elsewhere."""
        for column in self._columns:
            if not column.is_intact():
                column.dissolve()
        self._columns = [column for column in self._columns if not column.is_dissolved]
        return {ids_of(column.members): column for column in self._columns}

    def check_before_backward(self, output: Any) -> Any:
        """Has the backward pass of this output notice writes to the members. Returns the output."""
        if isinstance(output, Tensor) and output.requires_grad:
            # A view that is changed in place gets a new node, but its base keeps the old one.
            node: Any = base_of(output).grad_fn or output.grad_fn
            node.register_prehook(
                self._note_writes
            )  # This keeps the columns while the graph lasts.
        return output

    def _note_writes(self, _grads: Any) -> None:
        for column in self._columns:
            if not column.is_dissolved:
                column.note_writes()

    def _layout(self, use: str, params: Sequence[Tensor], columns: list[Column]) -> _Layout:
        layout = self._layouts.get(use)
        if layout is None or layout.key != (stamp_contents((params,)), columns):
            layout = self._layouts[use] = _Layout(params, columns)
        return layout

    def _of_parameters(self) -> list[Column]:
        return [c for c in self._columns if c.are_parameters and not c.is_dissolved]

    def step_gradients(self, params: Sequence[Tensor]) -> tuple[list[Tensor | None], list[int]]:
        columns = [column for column in self._of_parameters() if not column.has_own_gradients()]
        layout = self._layout("step", params, columns)
        grads = [column.stacked.grad for column in layout.columns]
        grads += [param.grad for param in layout.others]
        return [grads[source] for source in layout.sources], layout.rows

    def clear_gradients(self, params: Sequence[Tensor]) -> None:
        layout = self._layout("clear", params, self._of_parameters())
        for column in layout.columns:
            column.clear_gradients()
        for param in layout.others:
            param.grad = None
