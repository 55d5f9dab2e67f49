"""Stack."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batch import Batch, Call, KeepsState
from .columns import Column
from .likeness import Member, is_common, unlike_behaviour, unlike_tensors, unstackable
from .operators import Unbatchable
from .results import merged
from .stepping import StepGradients
from .watch import Parts, Watch

_MOST_REFUSALS = 256


class Refusal(NamedTuple):
    """Why the members run in a loop."""

    reason: str
    holds: Callable[[], bool]


@dataclass
class _Cache:
    """What a stack has worked out from its members, which remain the truth."""

    verdicts: list[Batch | Refusal] = field(default_factory=list)
    """The last two, newest first, so that going between train() and eval() costs nothing."""
    refusals: dict[tuple[Any, ...], Refusal] = field(default_factory=dict)
    """By the signature of the call."""
    columns: dict[str, Column] = field(default_factory=dict)
    last_reason: str | None = None
    """Why the last call ran in a loop, if the cause was not in the members alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class Stack(nn.ModuleDict):
    """Runs modules of one architecture in one batched forward and backward pass.

    `stack(x)` gives all members the same inputs, and `stack.each(xs)` a row of the inputs each.
    Every tensor in the result gains a leading axis, with a row for each member. The members stay
    ordinary modules: their parameters and buffers become views of stacked tensors.

    Args:
        models: name -> module, an `nn.ModuleDict`, or a list, which is named "0", "1", ...
    """

    def __init__(self, models: Mapping[str, nn.Module] | Iterable[nn.Module]) -> None:
        super().__init__()
        self._cache = _Cache()
        if not isinstance(models, Iterable) or isinstance(models, nn.Sequential):
            raise TypeError(f"models must be a list or dict of modules, not a {type(models)}")
        if not isinstance(models, Mapping | nn.ModuleDict):
            models = {str(index): model for index, model in enumerate(models)}
        if not models:
            raise ValueError("models is empty: give at least one")
        for name, model in models.items():
            self.add(name, model)
        self._verdict()

    def add(self, name: str, model: nn.Module) -> None:
        """Adds a member as the last row. To train it too, call the optimizer's `add_model`."""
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
            first = Member(*next(iter(self.items())))
            if difference := unlike_tensors(first, Member(name, model)):
                raise ValueError(f"the members of a Stack must be of one shape, but {difference}")
        self[name] = model

    def remove(self, name: str) -> nn.Module:
        """Takes a member out, and returns it with memory of its own."""
        if name not in self:
            raise KeyError(f"the stack has no member {name!r}, only {list(self)}")
        if len(self) == 1:
            raise ValueError(f"{name!r} is the last member: add another before removing it")
        self._dissolve()
        return self.pop(name)

    @property
    def fallback(self) -> str | None:
        """Why the members run in a loop, or None. Some reasons show only after a call."""
        if self._cache.last_reason is not None:
            return self._cache.last_reason
        verdict = self._verdict()
        return verdict.reason if isinstance(verdict, Refusal) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs every member on the same inputs."""
        return self._run(Call(args, kwargs, has_rows=False))

    def each(self, *args: Any, **kwargs: Any) -> Any:
        """Runs each member on its own row of every tensor argument."""
        return self._run(Call(args, kwargs, has_rows=True))

    def _step_gradients(self, params: list[Tensor]) -> StepGradients:
        known, columns = vars(self._cache).get("gradients"), self._columns()
        if known is None or not known.is_for(params, columns):
            known = vars(self._cache)["gradients"] = StepGradients(params, columns)
        return known

    def step_gradients(self, params: list[Tensor]) -> tuple[list[Tensor | None], list[int]]:
        """For an optimizer: each parameter's gradient, and its row in that tensor or -1."""
        return self._step_gradients(params).read()

    def clear_gradients(self, params: list[Tensor]) -> None:
        self._step_gradients(params).clear()

    def _columns(self) -> list[Column]:
        return [column for column in self._cache.columns.values() if not column.is_dissolved]

    def zero_grad(self, set_to_none: bool = True) -> None:
        batch = next(iter(self._cache.verdicts), None)
        if set_to_none and isinstance(batch, Batch) and batch.is_current():
            batch.clear_gradients()
        else:
            super().zero_grad(set_to_none)

    # Dynamo would guard on every attribute of every member, and cannot trace the undoing of a pass.
    @torch._disable_dynamo
    def _run(self, call: Call) -> Any:
        if call.has_rows:
            for tensor in call.tensors():
                if tensor.shape[:1] != (len(self),):
                    raise ValueError(
                        f"each() needs a row for each of {len(self)} members in every tensor, but "
                        f"got the shape {tuple(tensor.shape)}. Expand a tensor that all are to get."
                    )
        cache = self._cache
        cache.last_reason = _unbatchable_context()
        if cache.last_reason is None:
            signature = (self.training, *call.signature())
            refusal = cache.refusals.get(signature)
            if refusal and refusal.holds():
                cache.last_reason = refusal.reason
            elif isinstance(batch := self._verdict(), Batch):
                try:
                    return batch.run(call, signature)
                except Unbatchable as error:
                    refusal = self._refusal(error)
                result = self._loop(call)  # bad input raises here, and is no reason to loop again
                if len(cache.refusals) >= _MOST_REFUSALS:
                    cache.refusals.clear()
                cache.refusals[signature], cache.last_reason = refusal, refusal.reason
                return result
        return self._loop(call)

    def _refusal(self, error: Unbatchable) -> Refusal:
        first = Member(*next(iter(self.items())))
        unlike_behaviour(first, Member(*next(reversed(self._modules.items()))))  # finds its parts
        watch = Watch(first.parts)

        def keeps_changing() -> bool:
            """A module that only fills a cache on its first call gets another try."""
            nonlocal watch
            changed, watch = not watch.is_unchanged(), Watch(first.parts)
            return changed

        holds = keeps_changing if isinstance(error, KeepsState) else watch.is_unchanged
        return Refusal(str(error), holds)

    def _loop(self, call: Call) -> Any:
        calls = [call] * len(self)
        if call.has_rows and (tensors := call.tensors()):
            # Unlike those of unbind(), rows taken by index may be changed in place.
            calls = [call.with_tensors(t[row] for t in tensors) for row in range(len(self))]
        pairs = zip(self.values(), calls, strict=True)
        return merged([model(*own.args, **own.kwargs) for model, own in pairs])

    def _verdict(self) -> Batch | Refusal:
        verdicts = self._cache.verdicts
        for age, verdict in enumerate(verdicts):
            if verdict.is_current() if isinstance(verdict, Batch) else verdict.holds():
                if age:
                    verdicts.reverse()
                return verdict
        verdict = self._examine()
        kept = [old for old in verdicts[:1] if isinstance(old, Refusal) or old.is_intact()]
        verdicts[:] = [verdict, *kept]
        return verdicts[0]

    def _examine(self) -> Batch | Refusal:
        """Compares the members, and stacks their tensors if they are alike."""
        parts = Parts(containers={0: self._modules})
        if not self._modules:
            raise ValueError("the stack is empty: add a member")
        first, *others = members = [Member(*pair) for pair in self.items()]
        for member in others:
            if reason := unlike_tensors(first, member):
                return Refusal(reason, partial(self._still_unlike, first, member, reason))
        for member in others or members:
            if reason := unlike_behaviour(first, member):
                # While these two stay as they are, the others do not matter.
                return Refusal(reason, Watch(parts.update(first.parts, member.parts)).is_unchanged)

        paths = [path for path, tensor in first.tensors.items() if first.paths[id(tensor)] == path]
        found = {path: [member.tensors[path] for member in members] for path in paths}
        common = [found.pop(path) for path in paths if is_common(found[path])]
        if reason := unstackable(found, [tensors[0] for tensors in common]):
            return Refusal(reason, Watch(parts.update(*(m.parts for m in members))).is_unchanged)
        old, self._cache.columns = self._cache.columns, {}
        for path, tensors in found.items():
            column = old.pop(path, None)
            if column is None or not column.holds(tensors):
                if column:
                    column.dissolve()
                column = Column(tensors)
            self._cache.columns[path] = column
        for column in old.values():
            column.dissolve()
        aliases = [t for tensors in common if len(set(tensors)) > 1 for t in tensors]
        return Batch(members, self._cache.columns, aliases, parts)

    def _still_unlike(self, first: Member, other: Member, reason: str) -> bool:
        names = first.name, other.name
        return all(name in self for name in names) and reason == unlike_tensors(
            *(Member(name, self[name]) for name in names)
        )

    def _dissolve(self) -> None:
        for column in self._cache.columns.values():
            column.dissolve()
        self._cache = _Cache()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The cache would hold on to tensors that move, on the device that they leave.
        self._cache.verdicts.clear()
        self._cache.refusals.clear()
        super()._apply(fn, recurse)
        for path, column in list(self._cache.columns.items()):
            if not column.is_intact():
                self._cache.columns.pop(path).dissolve()
        self._verdict()
        return self


def _unbatchable_context() -> str | None:
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "the stack is inside a torch.func transform"
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return "the stack is under activation checkpointing, or other hooks on saved tensors"
    if nn.modules.module._has_any_global_hook():
        return "there is a hook on all modules"
    return None
