"""Corresponding tensors of all members, stored as the rows of one."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version
from torch.utils.hooks import RemovableHandle

from ..torch_private import count_gradient_hooks, version_of
from .naming import plainly
from .parameter import StackedParameter, own_grad, set_own_grad
from .stamps import stamp_addresses

requires_grad = attrgetter("requires_grad")


def is_dense(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter, StackedParameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    )


def ids_of(tensors: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(id, tensors))


def _stacked_like(example: Tensor, count: int) -> Tensor:
    """Room for `count` dense tensors in the example's memory format, one after another."""
    strides = torch.empty_like(example, device="meta").stride()
    return example.new_empty_strided((count, *example.shape), (example.numel(), *strides))


def _rows_of(stacked: Tensor) -> Iterator[Tensor]:
    """Aliases of the rows. Each has a storage of its own, so that saving it writes one row."""
    storage, shape, strides = stacked.untyped_storage(), stacked.shape[1:], stacked.stride()[1:]
    size = stacked.nbytes // len(stacked)
    for start in range(0, stacked.nbytes, size):
        yield stacked.new_empty(0).set_(storage[start : start + size], 0, shape, strides)


class Column:
    """`stacked` holds the members' values, and is the leaf that a batched pass differentiates.

    A member's gradient is its own plus its row of `stacked.grad`. The rows are handed out only
    when somebody looks at a member's `.grad`, so a backward pass does nothing per member.
    """

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = tuple(members)
        for member in members:
            if isinstance(member, StackedParameter):
                member._column.dissolve()
        with torch.inference_mode(False), torch.no_grad():
            self.stacked = _stacked_like(members[0], len(members))
            for member, row in zip(members, _rows_of(self.stacked), strict=True):
                member.data = row.copy_(member)
            # These share the members' version counters, and are read faster than a subclass.
            self._aliases = [member.detach() for member in members]
        self._addresses, self._writes = stamp_addresses(self.members), 0
        self.is_dissolved = self.has_bypassed_members = False
        self.are_parameters = isinstance(members[0], nn.Parameter)
        is_inexact = self.stacked.is_floating_point() or self.stacked.is_complex()
        self._can_train = self.are_parameters and is_inexact
        self.needs_members = True
        """Whether autograd has to reach each member. True too while that is not known."""
        self.may_have_gradients = True
        """False while it is known that no member has a gradient of its own."""
        self._named: Container[int] | None = None
        self._diversion: RemovableHandle | None = None
        self._hooks = list(map(_hook_gradient, members)) if self._can_train else []
        if self.are_parameters:
            for member in members:
                member.__class__ = StackedParameter
                vars(member)["_column"] = self

    def is_intact(self) -> bool:
        return not self.is_dissolved and stamp_addresses(self.members) == self._addresses

    def note_writes(self) -> None:
        """Autograd looks at the version of `stacked`, which a write to a member leaves alone."""
        if (writes := sum(map(version_of, self._aliases))) != self._writes:
            self._writes = writes
            increment_version(self.stacked)

    def has_own_gradients(self) -> bool:
        if self.may_have_gradients or _is_distributed():  # DDP sets gradients from C++
            grads = map(own_grad, self.members)
            self.may_have_gradients = plainly(any, (grad is not None for grad in grads))
        return self.may_have_gradients

    def clear_gradients(self) -> None:
        self.stacked.grad = None
        if self.has_own_gradients():
            for member in self.members:
                plainly(set_own_grad, member, None)
            self.may_have_gradients = False

    def hand_out_gradients(self) -> None:
        if self.stacked.grad is not None:
            self.may_have_gradients = True
            plainly(_hand_out, self.members, self.stacked)

    def operand(self) -> Tensor:
        """The stacked values, joined to the autograd graph."""
        self.note_writes()
        if self.needs_members:
            plainly(self._follow_members)
        if not (self.stacked.requires_grad and torch.is_grad_enabled()):
            return self.stacked
        # DDP waits for each member's parameter to get its gradient from autograd.
        if self.needs_members or _is_distributed():
            return plainly(_Gather.apply, self.stacked.detach, *self.members)
        self.has_bypassed_members = True
        return self.stacked

    def _follow_members(self) -> None:
        trains = list(map(requires_grad, self.members))
        self.stacked.requires_grad_(any(trains))
        self.needs_members = any(trains) and (not all(trains) or self._has_hooks())

    def _has_hooks(self) -> bool:
        return max(map(count_gradient_hooks, self.members)) > 1  # one is `_note_gradient`

    def expect_change(self, thaws: bool = False) -> None:
        """Before a member is frozen, thawed or given a hook, which bears on earlier graphs too."""
        if thaws and self._can_train:
            self.stacked.requires_grad_()
        if not self.needs_members and self.stacked.requires_grad:
            if self._diversion is not None:
                self._diversion.remove()
            self._diversion = self._divert_gradient()
        self.needs_members = True

    @contextmanager
    def giving_only_to(self, named: Container[int]) -> Iterator[None]:
        """For a backward pass that names the tensors with these ids."""
        hook, self._named = self._divert_gradient(), named
        try:
            yield
        finally:
            self._named = None
            hook.remove()

    def _divert_gradient(self) -> RemovableHandle:
        """The hook lasts as long as the graphs that now lead to `stacked`."""
        with torch.inference_mode(False):
            node = get_gradient_edge(self.stacked).node
        return node.register_prehook(partial(plainly, self._deal_out))

    def _deal_out(self, grads: tuple[Tensor | None]) -> tuple[Tensor | None]:
        """Gives the rows to the members through autograd, unless all take theirs alike."""
        (grad,), named = grads, self._named
        takers = {
            row: member
            for row, member in enumerate(self.members)
            if member.requires_grad and (named is None or id(member) in named)
        }
        if grad is None or (len(takers) == len(grad) and not self._has_hooks()):
            return grads
        if takers:
            rows = [grad[row] for row in takers]
            torch.autograd.backward([*takers.values()], rows, create_graph=torch.is_grad_enabled())
        return (None,)

    def dissolve(self) -> None:
        """Makes the members ordinary parameters again. Their memory stays where it is."""
        if self.is_dissolved:
            return
        self.is_dissolved = True
        self.hand_out_gradients()
        for hook in self._hooks:
            hook.remove()
        for member in self.members:
            if getattr(member, "_column", None) is self:
                Tensor.__setattr__(member, "__class__", nn.Parameter)
                del vars(member)["_column"]
        if self.has_bypassed_members:  # by a graph that may yet be differentiated
            with torch.inference_mode(False):
                hand_out = partial(plainly, _hand_out, self.members)
                self.stacked.requires_grad_().register_post_accumulate_grad_hook(hand_out)


Columns = dict[tuple[int, ...], Column]
"""Each by the ids of its members."""


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _note_gradient(param: Tensor) -> None:
    if isinstance(param, StackedParameter):
        param._column.may_have_gradients = True


def _hook_gradient(param: Tensor) -> RemovableHandle:
    """So that a step need not ask each member whether a pass of its own has left a gradient."""
    trains = param.requires_grad
    hook = param.requires_grad_().register_post_accumulate_grad_hook(_note_gradient)
    param.requires_grad_(trains)
    return hook


def _hand_out(members: Sequence[Tensor], stacked: Tensor) -> None:
    if (grad := stacked.grad) is None:
        return
    stacked.grad = None
    with torch.inference_mode(False), torch.set_grad_enabled(grad.requires_grad):
        for member, row in zip(members, grad.unbind(), strict=True):
            if (own := own_grad(member)) is None:
                set_own_grad(member, row.to(member))
            elif row.requires_grad or own.is_sparse:
                set_own_grad(member, row.to(member) + own)
            else:
                own.add_(row.to(member))
            _note_gradient(member)


class _Gather(torch.autograd.Function):
    """The stacked values as a function of the members."""

    @staticmethod
    def forward(ctx: Any, values: Any, *_: Tensor) -> Tensor:
        return values()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.unbind()
