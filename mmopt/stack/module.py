"""Stack."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .batcher import Batcher, Pass
from .calls import Call
from .capture import is_being_captured
from .naming import plainly


class Stack(nn.ModuleDict):
    """Runs modules of one architecture in one batched forward and backward pass.

    `stack(x)` gives all members the same inputs, and `stack.each(xs)` a row of the inputs each.
    Every tensor in the result gains a leading axis, with a row for each member. The members stay
    ordinary modules: their parameters and buffers become rows of stacked tensors.

    Args:
        models: name -> module, an `nn.ModuleDict`, or a list, which is named "0", "1", ...
    """

    _modules: dict[str, Any]

    def __init__(self, models: Mapping[str, nn.Module] | Iterable[nn.Module]) -> None:
        super().__init__()
        self._batcher, self._paused = Batcher(), set[str]()
        if not isinstance(models, Iterable) or isinstance(models, nn.Sequential):
            raise TypeError(f"models must be a list or dict of modules, not a {type(models)}")
        if not isinstance(models, Mapping | nn.ModuleDict):
            models = {str(index): model for index, model in enumerate(models)}
        if not models:
            raise ValueError("models is empty: give at least one")
        for name, model in models.items():
            self._admit(name, model)
        self._restack()

    def __getitem__(self, key: str | int) -> nn.Module:
        """A member, by its name or by its row."""
        return self._modules[key] if isinstance(key, str) else list(self.values())[key]

    def add(self, name: str, model: nn.Module) -> None:
        """Adds a member as the last row. To train it too, call the optimizer's `add_model`."""
        self._admit(name, model)
        self._restack()

    def _admit(self, name: str, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the member {name!r} must be an nn.Module, not a {type(model)}")
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, not {name!r}")
        if not name or "." in name or hasattr(self, name):
            raise ValueError(
                f"a member cannot be named {name!r}: choose a name that has no dot, and is not "
                "that of another member or of an attribute of the stack"
            )
        if self._modules:
            first = next(iter(self))
            ours, theirs = _described(self[first]), _described(model)
            for path in ours | theirs:
                one, other = ours.get(path, "missing"), theirs.get(path, "missing")
                if one != other and "lazy" not in (one, other):
                    raise ValueError(
                        f"the members of a Stack must be of one shape, but {path!r} is {one} in "
                        f"{first!r} and {other} in {name!r}"
                    )
        self[name] = model

    def remove(self, name: str) -> nn.Module:
        """Takes a member out, and returns it with memory of its own."""
        if name not in self:
            raise KeyError(f"the stack has no member {name!r}, only {list(self)}")
        if len(self) == 1:
            raise ValueError(f"{name!r} is the last member: add another before removing it")
        self._batcher.storage.release(removed := self.pop(name))
        self._restack()
        return removed

    def set_paused(self, names: Iterable[str]) -> None:
        """From now on, calls leave the buffers of these members, and no others, as they are."""
        paused = frozenset(names)
        if unknown := paused - self._modules.keys():
            raise KeyError(f"the stack has no member {min(unknown)!r}, only {list(self)}")
        self._paused.clear()  # In place, since `graphed` takes a new attribute for a new model.
        self._paused.update(paused)
        self._batcher.pauses.set({name: name in paused for name in self}, self.values())

    @property
    def fallback(self) -> str | None:
        """Why the last call ran in a loop, or None."""
        return self._batcher.reason

    def step_gradients(self, params: Sequence[Tensor]) -> tuple[list[Tensor | None], list[int]]:
        """For an optimizer: each parameter's gradient, and its row in that tensor or else -1."""
        return self._batcher.storage.step_gradients(params)

    def clear_gradients(self, params: Sequence[Tensor]) -> None:
        """For an optimizer: sets the gradients to None, with no work for each member."""
        self._batcher.storage.clear_gradients(params)

    plainly = staticmethod(plainly)
    """For an optimizer: calls a function, in which the parameters are as fast as plain ones."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self.clear_gradients(self._batcher.parameters(self))
        else:
            super().zero_grad(set_to_none)

    def each(self, *args: Any, **kwargs: Any) -> Any:
        """Runs each member on its own row of every tensor argument."""
        return self(*args, _has_rows=True, **kwargs)  # so that hooks and wrappers see this call too

    def forward(self, *args: Any, _has_rows: bool = False, **kwargs: Any) -> Any:
        """Runs every member on the same inputs."""
        if torch.compiler.is_dynamo_compiling() and is_being_captured():  # by a stack of stacks
            return self._batcher.loop(self._modules, Call(args, kwargs, _has_rows))
        return self._run(args, kwargs, _has_rows)

    # Under torch.compile, the program is the one call in here that is compiled.
    @torch.compiler.disable(recursive=False)
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_rows: bool) -> Any:
        program, inputs, finish = self._prepare(args, kwargs, has_rows)
        return _eagerly(finish, program(*inputs))

    @torch.compiler.disable
    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], has_rows: bool) -> Pass:
        if not self._modules:
            raise ValueError("the stack is empty: add a member")
        call = Call(args, kwargs, has_rows)
        if has_rows:
            call.check_rows(len(self))
        return self._batcher.prepare(self._modules, call, self.training)

    def _restack(self) -> None:
        # Dropped first, since what was worked out holds on to the memory that is about to move.
        self._batcher.forget()
        plainly(self._batcher.storage.restack, self.values())
        self.set_paused(self._paused & self._modules.keys())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._batcher.forget()
        super()._apply(fn, recurse)
        self._restack()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._restack()


@torch.compiler.disable
def _eagerly(function: Callable[[Any], Any], argument: Any) -> Any:
    return function(argument)


def _described(member: nn.Module) -> dict[str, str]:
    kinds = {"parameter": member.named_parameters, "buffer": member.named_buffers}
    return {
        path: "lazy"
        if is_lazy(t)
        else f"a {kind} of shape {tuple(t.shape)}, {t.dtype} on {t.device}"
        for kind, named in kinds.items()
        for path, t in named(remove_duplicate=False)
    }
