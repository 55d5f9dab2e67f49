"""Corresponding tensors of all members, stored as the rows of one."""

import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from .naming import AutogradOverride
from .stamps import Addresses

_BASE: Any = torch._C.TensorBase
_own_grad, _set_own_grad = _BASE.grad.__get__, _BASE.grad.__set__
"""A parameter's gradient, without what a batched pass may have left in its column."""


def stacked_like(example: Tensor, count: int) -> Tensor:
    """Room for `count` dense tensors in the example's memory format, one after another."""
    strides = torch.empty_like(example, device="meta").stride()
    return example.new_empty_strided((count, *example.shape), (example.numel(), *strides))


def rows_of(stacked: Tensor) -> list[Tensor]:
    """Aliases of the rows. Each has a storage of its own, so that saving it writes one row."""
    storage, shape, strides = stacked.untyped_storage(), stacked.shape[1:], stacked.stride()[1:]
    size = stacked.nbytes // len(stacked)
    return [
        stacked.new_empty(0).set_(storage[row * size : (row + 1) * size], 0, shape, strides)
        for row in range(len(stacked))
    ]


class Column:
    """`stacked` holds the members' values, and is the leaf that a batched pass differentiates.

    A member's gradient is its own plus its row of `stacked.grad`. The rows are handed out only
    when somebody looks at a member's `.grad`, so a backward pass does nothing per member.
    """

    def __init__(self, members: Sequence[Tensor]) -> None:
        self.members = tuple(members)
        self.are_parameters = isinstance(members[0], nn.Parameter)
        for member in members:
            if isinstance(member, StackedParameter):
                member.column.dissolve()
        with torch.inference_mode(False), torch.no_grad():
            self.stacked = stacked_like(members[0], len(members))
            for member, row in zip(members, rows_of(self.stacked), strict=True):
                member.data = row.copy_(member)
        self._addresses = Addresses(members)
        self.is_dissolved = self._was_intact = False
        self.needs_members = True
        """Whether autograd has to reach each member. True too while that is not known."""
        self._named: Container[int] | None = None
        self.may_have_gradients, self._has_met_ddp = True, False
        self._hooks = list(map(_hook_gradient, members)) if self._can_train() else []
        if self.are_parameters:
            for member in members:
                member.__class__ = StackedParameter
                vars(member)["column"] = self

    def _can_train(self) -> bool:
        return self.are_parameters and (
            self.stacked.is_floating_point() or self.stacked.is_complex()
        )

    def is_intact(self) -> bool:
        self._was_intact = not self.is_dissolved and self._addresses.is_unchanged()
        return self._was_intact

    def is_still_intact(self) -> bool:
        """For a step, which can rely once on the look that its forward pass took."""
        is_intact = (self._was_intact and not self.is_dissolved) or self.is_intact()
        self._was_intact = False
        return is_intact

    def has_own_gradients(self) -> bool:
        if self.may_have_gradients or self._has_met_ddp:  # which sets gradients from C++
            self.may_have_gradients = any(grad is not None for grad in map(_own_grad, self.members))
        return self.may_have_gradients

    def clear_gradients(self) -> None:
        self.stacked.grad = None
        if self.has_own_gradients():
            for member in self.members:
                _set_own_grad(member, None)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return list(map(id, tensors)) == list(map(id, self.members)) and self.is_intact()

    def trains_alike(self) -> bool:
        """Whether all members require a gradient, or none. Makes `stacked` follow them."""
        if not self.needs_members:
            return True
        trains = [member.requires_grad for member in self.members]
        self.stacked.requires_grad_(any(trains))
        self.needs_members = any(trains) and (not all(trains) or any(map(_has_hooks, self.members)))
        return all(trains) or not any(trains)

    def operand(self, reach_members: bool) -> Tensor:
        """The stacked values, joined to the autograd graph."""
        self.trains_alike()
        self._has_met_ddp |= reach_members
        if (reach_members or self.needs_members) and self.stacked.requires_grad:
            return _Gather.apply(self, *self.members)
        return self.stacked

    def expect_change(self, thaws: bool = False) -> None:
        """Before a member is frozen, thawed or given a hook, which bears on earlier graphs too."""
        if thaws and self._can_train():
            self.stacked.requires_grad_()
        if not self.needs_members and self.stacked.requires_grad:
            self._divert_gradient()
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
            return get_gradient_edge(self.stacked).node.register_prehook(self._deal_out)

    def _deal_out(self, grads: tuple[Tensor | None]) -> tuple[Tensor | None]:
        """Gives the rows to the members through autograd, unless all take theirs alike."""
        (grad,), named = grads, self._named
        takers = {
            row: member
            for row, member in enumerate(self.members)
            if member.requires_grad and (named is None or id(member) in named)
        }
        if grad is None or (len(takers) == len(grad) and not any(map(_has_hooks, self.members))):
            return grads
        if takers:
            rows = [grad[row] for row in takers]
            torch.autograd.backward([*takers.values()], rows, create_graph=torch.is_grad_enabled())
        return (None,)

    def hand_out_gradients(self) -> None:
        _hand_out(self.members, self.stacked)

    def joined_gradients(self) -> Tensor | None:
        """The members' own gradients as one tensor, if they are still the rows of one."""
        self.hand_out_gradients()
        first, row = _own_grad(self.members[0]), self.stacked.detach()[0]
        if first is None or first.layout is not torch.strided:
            return None
        start, form = first.data_ptr(), (row.dtype, row.shape, row.stride())
        for index, grad in enumerate(map(_own_grad, self.members)):
            if grad is None or grad.layout is not torch.strided or grad.is_neg():
                return None
            if _placement(grad) != (start + index * row.nbytes, *form):
                return None
        storage = first.untyped_storage()
        if start + self.stacked.nbytes > storage.data_ptr() + storage.nbytes():
            return None  # separate tensors that happen to be adjacent
        return first.detach().as_strided(self.stacked.shape, self.stacked.stride())

    def dissolve(self, moves: bool = True) -> None:
        """Makes the members ordinary again; with `moves`, each in memory of its own."""
        if self.is_dissolved:
            return
        self.is_dissolved = True
        self.hand_out_gradients()
        for hook in self._hooks:
            hook.remove()
        with torch.inference_mode(False):
            if self._can_train():
                # A graph that was built earlier may yet be differentiated.
                self.stacked.requires_grad_()
                self.stacked.register_post_accumulate_grad_hook(partial(_hand_out, self.members))
            start = self.stacked.data_ptr()
            for member in self.members:
                if isinstance(member, StackedParameter):
                    member.__class__ = nn.Parameter  # type: ignore[assignment]
                    del vars(member)["column"]
                if moves and 0 <= member.data_ptr() - start < self.stacked.nbytes:
                    member.data = member.data.clone()


def operands(columns: Sequence[Column]) -> list[Tensor]:
    # DDP waits for each member's parameter to get its gradient from autograd.
    reach_members = DistributedDataParallel._active_ddp_module is not None
    return [column.operand(reach_members) for column in columns]


def _note_gradient(param: Tensor) -> None:
    if isinstance(param, StackedParameter) and _own_grad(param) is not None:
        param.column.may_have_gradients = True


def _hook_gradient(param: Tensor) -> RemovableHandle:
    """So that a step need not ask each member whether a pass of its own has left a gradient."""
    trains = param.requires_grad
    hook = param.requires_grad_().register_post_accumulate_grad_hook(_note_gradient)
    param.requires_grad_(trains)
    return hook


def _has_hooks(param: Tensor) -> bool:
    """Other than `_note_gradient`."""
    return bool(param._backward_hooks) or len(param._post_accumulate_grad_hooks) > 1


def _hand_out(members: Sequence[Tensor], stacked: Tensor) -> None:
    if (grad := stacked.grad) is None:
        return
    stacked.grad = None
    with torch.inference_mode(False), torch.set_grad_enabled(grad.requires_grad):
        for member, row in zip(members, grad.unbind(), strict=True):
            if (own := _own_grad(member)) is None:
                _set_own_grad(member, row.to(member))
            elif row.requires_grad or own.is_sparse:
                _set_own_grad(member, row.to(member) + own)
            else:
                own.add_(row.to(member))
            _note_gradient(member)


class _Gather(torch.autograd.Function):
    """The stacked values as a function of the members."""

    @staticmethod
    def forward(ctx: Any, column: Column, *_: Tensor) -> Tensor:
        return column.stacked.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.unbind()


class StackedParameter(nn.Parameter):
    """A parameter that is a row of a column. Its copies and pickles are plain parameters."""

    column: Column
    __torch_function__ = AutogradOverride()  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "column"})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))

    def detach(self) -> Tensor:
        alias = super().detach()
        # nn.Parameter(self) insists on this class, and then marks it, which takes the class away.
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            alias.__class__ = StackedParameter
        return alias

    @property
    def grad(self) -> Tensor | None:
        self.column.hand_out_gradients()
        return _own_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.column.hand_out_gradients()
        _set_own_grad(self, value)
        _note_gradient(self)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if "column" not in vars(self):  # swap_tensors has given a member's class to another tensor
            Tensor.__setattr__(self, "__class__", nn.Parameter)
        elif name == "requires_grad":
            self.column.expect_change(thaws=bool(value))
        elif name == "__class__" or (name == "data" and _placement(value) != _placement(self)):
            self.column.dissolve(moves=name != "data")  # `value` may be another member's row
        Tensor.__setattr__(self, name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:  # type: ignore[override]
        if "column" in vars(self):
            self.column.expect_change(thaws=requires_grad)
        return super().requires_grad_(requires_grad)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        self.column.dissolve(moves=False)
        return self.set_(*args, **kwargs)

    def share_memory_(self) -> Any:
        self.column.dissolve()
        return self.share_memory_()

    def register_hook(self, hook: Any) -> Any:
        self.column.expect_change()
        return super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self.column.expect_change()
        return super().register_post_accumulate_grad_hook(hook)


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
