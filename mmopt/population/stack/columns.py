"""Corresponding tensors of all members, stored as the rows of one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .stamps import Addresses, any_own_grad, own_grad, set_own_grad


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
        self.was_asked_for: bool | None = None
        """Whether a backward pass named the members, as `autograd.grad` does; None before any."""
        if self.are_parameters:
            for member in members:
                member.__class__ = StackedParameter
                vars(member)["column"] = self

    def is_intact(self) -> bool:
        self._was_intact = not self.is_dissolved and self._addresses.is_unchanged()
        return self._was_intact

    def is_still_intact(self) -> bool:
        """For a step, which can rely once on the look that its forward pass took."""
        is_intact = (self._was_intact and not self.is_dissolved) or self.is_intact()
        self._was_intact = False
        return is_intact

    def has_own_gradients(self) -> bool:
        with torch._C.DisableTorchFunction():  # asking each member whether it has one is slow
            return any_own_grad(self.members)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return list(map(id, tensors)) == list(map(id, self.members)) and self.is_intact()

    def trains_alike(self) -> bool:
        """Whether all members require a gradient, or none. Makes `stacked` follow them."""
        if not self.needs_members:
            return True
        trains = [member.requires_grad for member in self.members]
        self.stacked.requires_grad_(any(trains))
        self.needs_members = any(trains) and (
            not all(trains) or bool(self.was_asked_for) or any(map(_has_hooks, self.members))
        )
        return all(trains) or not any(trains)

    def operand(self, reach_members: bool) -> Tensor:
        """The stacked values, joined to the autograd graph."""
        self.trains_alike()
        reach_members |= self.needs_members
        gathers = reach_members or self.was_asked_for is None
        if gathers and self.stacked.requires_grad and torch.is_grad_enabled():
            return _Gather.apply(self, reach_members, self.stacked, *self.members)
        return self.stacked

    def hand_out_gradients(self) -> None:
        _hand_out(self.members, self.stacked)

    def joined_gradients(self) -> Tensor | None:
        """The members' own gradients as one tensor, if they are still the rows of one."""
        self.hand_out_gradients()
        first, row = own_grad(self.members[0]), self.stacked.detach()[0]
        if first is None or first.layout is not torch.strided:
            return None
        start, form = first.data_ptr(), (row.dtype, row.shape, row.stride())
        for index, grad in enumerate(map(own_grad, self.members)):
            if grad is None or grad.layout is not torch.strided or grad.is_neg():
                return None
            if _placement(grad) != (start + index * row.nbytes, *form):
                return None
        storage = first.untyped_storage()
        if start + self.stacked.nbytes > storage.data_ptr() + storage.nbytes():
            return None  # separate tensors that happen to be adjacent
        return first.detach().as_strided(self.stacked.shape, self.stacked.stride())

    def dissolve(self) -> None:
        """Makes the members ordinary again, each in memory of its own."""
        if self.is_dissolved:
            return
        self.is_dissolved = True
        self.hand_out_gradients()
        with torch.inference_mode(False):
            if self.are_parameters and (
                self.stacked.is_floating_point() or self.stacked.is_complex()
            ):
                # A graph that was built earlier may yet be differentiated.
                self.stacked.requires_grad_()
                self.stacked.register_post_accumulate_grad_hook(partial(_hand_out, self.members))
            start = self.stacked.data_ptr()
            for member in self.members:
                if isinstance(member, StackedParameter):
                    member.__class__ = nn.Parameter  # type: ignore[assignment]
                    del vars(member)["column"]
                if 0 <= member.data_ptr() - start < self.stacked.nbytes:
                    member.data = member.data.clone()


def operands(columns: Sequence[Column]) -> list[Tensor]:
    # DDP waits for each member's parameter to get its gradient from autograd.
    reach_members = DistributedDataParallel._active_ddp_module is not None
    found = [column.operand(reach_members) for column in columns]
    if torch.is_grad_enabled():
        for index in reversed(range(len(found))):
            if found[index].requires_grad and found[index].is_leaf:
                found[index] = _Alarm.apply(columns, found[index], columns[index].members[0])
                break
    return found


def _has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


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


class _Gather(torch.autograd.Function):
    """The stacked values as a function of both the leaf and the members; one gets the gradient."""

    @staticmethod
    def forward(ctx: Any, column: Column, to_members: bool, stacked: Tensor, *_: Tensor) -> Tensor:
        ctx.column, ctx.to_members = column, to_members
        return stacked.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        column, names_inputs = ctx.column, not torch.autograd._is_checkpoint_valid()
        column.was_asked_for = column.was_asked_for or names_inputs
        column.needs_members |= names_inputs
        if names_inputs or ctx.to_members:
            return None, None, None, *grad.unbind()
        return None, None, grad, *[None] * len(column.members)


class _Alarm(torch.autograd.Function):
    """One edge to a member, without which `backward(inputs=...)` would do nothing in silence."""

    @staticmethod
    def forward(ctx: Any, columns: Sequence[Column], stacked: Tensor, _: Tensor) -> Tensor:
        ctx.columns = columns
        return stacked.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.autograd._is_checkpoint_valid():  # it names no inputs
            return None, grad, None
        for column in ctx.columns:
            column.was_asked_for = column.needs_members = True
        raise RuntimeError(
            "this backward pass names parameters of a Stack, whose graph no longer led to each "
            "member because earlier passes were plain. From now on it does: call the stack again."
        )


class StackedParameter(nn.Parameter):
    """A parameter that is a row of a column. Its copies and pickles are plain parameters."""

    column: Column

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "column"})
        return plain.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:
        return repr(nn.Parameter(self.data, self.requires_grad))

    @property
    def grad(self) -> Tensor | None:
        self.column.hand_out_gradients()
        return own_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.column.hand_out_gradients()
        set_own_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if "column" not in vars(self):  # swap_tensors has given a member's class to another tensor
            Tensor.__setattr__(self, "__class__", nn.Parameter)
        elif name == "requires_grad":
            self.column.needs_members = True
        elif name == "__class__" or (name == "data" and _placement(value) != _placement(self)):
            self.column.dissolve()
        Tensor.__setattr__(self, name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:  # type: ignore[override]
        self.requires_grad = requires_grad
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        self.column.dissolve()
        return self.set_(*args, **kwargs)

    def share_memory_(self) -> Any:
        self.column.dissolve()
        return self.share_memory_()

    def register_hook(self, hook: Any) -> Any:
        self.column.needs_members = True
        return super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self.column.needs_members = True
        return super().register_post_accumulate_grad_hook(hook)


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
