"""Compares the live tensors with the plan, and writes their addresses into the step's arguments.

csrc/guard/guard.cpp does this ten times faster. This version serves installs with no compiler: it
compares a signature of each tensor with the last one, and leaves any change to the slow path.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_, methodcaller
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..torch_private import without_subclass_overrides
from .args import StepArgs
from .layout import FORMAT_SHIFT, Format, ModelArgs, Need, NoGrad, Rates, TensorRow, Unplaced
from .options import OptionReader, read_number, switch_value
from .storage import Entry
from .structure import Grads, StepInputs
from .tensors import FORMATS, has_memory, is_plain_type, is_sharded, local, placement

_GRAD, _WRITES_GRAD, _RULE = map(int, (Need.GRAD, Need.WRITES_GRAD, Need.RULE))
_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")
_MOVES_IDLE = Need.SYNC | Need.SLOW


class Kind(NamedTuple):
    """What the guard expects of a tensor that has a launch class."""

    fused: bool
    entries: tuple[Entry, ...]


class GuardSpec(NamedTuple):
    args: StepArgs
    option_starts: list[int]
    """The first position of each option set."""
    readers: list[OptionReader]
    kinds: list[Kind]
    kind_of: list[int]
    visits: list[int]
    """For each position: the `Need`s for which it is read even without a gradient."""


class GuardResult(NamedTuple):
    """The lists of numbers are positions. The step can run once they are all empty."""

    suspects: list[int]
    """These have changed, or look wrong, so the slow path must check them."""
    stateless: list[int]
    """These are sound and have a gradient, but no state at all."""
    overlapping: list[int]
    """These share memory that kernels would write."""
    grads: Grads
    state_tensors: list[Any]
    """This keeps them alive while kernels run, whatever another thread does to the state."""
    written: list[Tensor]
    on_device: list[tuple[int, Tensor]]
    """The options that the host must not wait for, each after the index of its Number."""
    mixed_grads: bool
    """Whether some gradient has another format than its parameter."""


def layout_of(tensor: Any) -> tuple[Any, ...] | None:
    """None if it has no plain memory, as a sparse or lazy tensor has not."""
    kind: type = type(tensor)
    if not is_plain_type(kind):
        shard = is_sharded(tensor) and layout_of(local(tensor))
        return (*shard, placement(tensor)) if shard else None
    try:
        return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.layout
    except RuntimeError:
        return None


def describe(tensor: Tensor) -> tuple[Any, ...]:
    """All that a parameter's launch class depends on."""
    return layout_of(tensor) or (type(tensor), tensor.dtype, tensor.device)


def _address(tensor: Any) -> int:
    """0 if the host cannot vouch for the memory there."""
    try:
        mine = local(tensor)
        return (
            0 if mine.is_neg() or not has_memory(mine) else mine.data_ptr() or -(not mine.numel())
        )
    except (RuntimeError, AttributeError):
        return 0


def _signature(
    params: list[Tensor], states: list[Any], values: list[Any], grads: Grads
) -> list[Any] | None:
    """Of all tensors at once, with no Python for each. None if any is out of the ordinary."""
    given = [grad for grad in grads if grad is not None]
    kept = params + values
    if not all(map(is_plain_type, set(map(type, tensors := kept + given)))):
        return None
    try:
        # Hashes, since thousands of live tuples would set off Python's garbage collector.
        return [
            list(map(hash, map(_SHAPE_AND_DTYPE, tensors))),
            list(map(hash, map(Tensor.stride, tensors))),
            list(map(Tensor.data_ptr, kept)),
            # Gradients are new at each step, so their addresses say nothing.
            list(map(Tensor.storage_offset, given)),
            list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, given))),
            list(map(hash, map(tuple, states))),
            [param.requires_grad for param in params],
            [grad is not None and grad.device for grad in grads],
        ]
    except RuntimeError:  # A sparse tensor has no address.
        return None


class Guard:
    def __init__(self, spec: GuardSpec, params: Sequence[Tensor]) -> None:
        self._spec, self._ids = spec, list(map(id, params))
        self._layouts = list(map(describe, params))
        self._signatures: list[Any] = [None] * len(params)
        self._spans: list[list[tuple[int, int, int]]] = [[] for _ in params]
        self._switches: list[list[int]] | None = None
        self._known_apart: Any = None
        self._has_kernels = any(kind.fused for kind in spec.kinds)
        self._passed: dict[int, tuple[list[Any], list[int]]] = {}
        """Without kernels, for each `needs`: a signature that passed, and its column of GRAD."""
        ends = [*spec.option_starts[1:], len(params)]
        self._option_sets = list(zip(spec.option_starts, ends, spec.readers, strict=False))
        spec.args.rows[:, TensorRow.NUMEL] = [
            local(param).numel() if kind >= 0 else 0
            for param, kind in zip(params, spec.kind_of, strict=True)
        ]

    def read(self, inputs: StepInputs, needs: int, checked: bool) -> GuardResult | None:
        """None if the plan is outdated. `checked` says that the slow path has just run."""
        params, spec = inputs.params, self._spec
        grads = inputs.unstacked().grads or [param.grad for param in params]
        on_device: list[tuple[int, Tensor]] = []
        if list(map(id, params)) != self._ids or not (moves := self._options(inputs, on_device)):
            return None
        idle_needs = 0 if needs & Need.ONLY_WITH_GRAD else needs
        found = GuardResult([], [], [], list(grads), [], [], on_device, False)
        whole = None
        if not self._has_kernels:
            states = list(map(inputs.state.get, params, repeat({})))
            values = list(chain.from_iterable(map(methodcaller("values"), states)))
            with without_subclass_overrides():
                whole = _signature(params, states, values, grads)
        if whole and (passed := self._passed.get(needs)) and whole == passed[0]:
            self._write_grads(passed[1])
            kept = [
                grad if needs & _GRAD and cell >= 0 else None
                for grad, cell in zip(grads, passed[1], strict=True)
            ]
            return found._replace(grads=kept, state_tensors=values)
        cells, visited, mixed = [int(NoGrad.IDLE)] * len(params), [], False
        for at, (param, grad, kind) in enumerate(zip(params, grads, spec.kind_of, strict=True)):
            trainable, visits = (
                grad is not None or param.requires_grad,
                spec.visits[at] & idle_needs,
            )
            if not needs & _GRAD or kind == Unplaced.REPEATED:
                grad = found.grads[at] = None
            if (grad is None and not visits) or kind == Unplaced.REPEATED:
                continue
            if describe(param) != self._layouts[at] or (kind == Unplaced.FROZEN and trainable):
                return None
            if kind < 0:
                if kind == Unplaced.UNUSABLE and (grad is not None or visits & Need.SYNC):
                    found.suspects.append(at)
                continue
            fused, entries = spec.kinds[kind]
            read, state = needs if grad is not None else needs & ~_RULE, inputs.state.get(param, {})
            values = [state.get(entry.key) if entry.serves & read else None for entry in entries]
            found.state_tensors.extend(values)
            address = 0 if grad is None else _address(grad)
            signature = [read, trainable, own := _address(param), layout_of(grad)]
            signature += [v is not None and (layout_of(v), _address(v)) for v in values]
            if signature != self._signatures[at] or (own <= 0 if grad is None else not address):
                if not checked:
                    found.suspects.append(at)
                    continue
                self._signatures[at], self._known_apart = signature, None
                if fused:
                    self._bind(at, param, entries, values)
            cells[at] = 0 if grad is not None else NoGrad.TRAINABLE if trainable else NoGrad.FROZEN
            if fused:
                visited.append(at)
                if grad is not None and grad.dtype in FORMATS:
                    cells[at] = max(address, 0) | FORMATS[grad.dtype] << FORMAT_SHIFT
                    mixed |= grad.dtype != param.dtype
                    if needs & _WRITES_GRAD:
                        found.written.extend((grad, local(grad)))
                is_moved = (grad is not None and needs & _RULE) or visits & _MOVES_IDLE
                if is_moved and trainable and (moves[at] or needs & Need.ANY_RATE):
                    found.written.extend((param, local(param)) if is_sharded(param) else (param,))
        self._write_grads(cells)
        if whole and not (checked or found.suspects):
            self._passed[needs] = whole, cells
        if needs & _WRITES_GRAD or visited != self._known_apart:
            found.overlapping.extend(self._overlapping(visited, found.grads, needs))
            self._known_apart = None if found.overlapping else visited
        return found._replace(mixed_grads=mixed)

    def _write_grads(self, cells: list[int]) -> None:
        rows, models = self._spec.args.rows, self._spec.args.models
        rows[:, TensorRow.GRAD], models[:, ModelArgs.HAS_GRAD] = cells, 0
        models[rows[rows[:, TensorRow.GRAD] >= 0, TensorRow.MODEL], ModelArgs.HAS_GRAD] = 1

    def _options(
        self, inputs: StepInputs, on_device: list[tuple[int, Tensor]]
    ) -> list[bool] | None:
        """Writes the Numbers, and says of each position whether its rate may be other than 0."""
        sets = [(inputs.options[start], reader) for start, _, reader in self._option_sets]
        switches = [[switch_value(each.get(key)) for key in r.switches] for each, r in sets]
        self._switches = self._switches or switches
        if switches != self._switches:
            return None
        numbers: list[float] = [0, 0]
        moves: list[bool] = []
        for (options, reader), (start, end, _) in zip(sets, self._option_sets, strict=True):
            if not all(map(is_, inputs.options[start:end], repeat(options))):
                return None
            first = len(numbers)
            for index, spec in enumerate(reader.numbers, first):
                if isinstance(value := read_number(options, spec), Tensor):
                    on_device.append((index, value))
                numbers.append(1.0 if isinstance(value, Tensor) else value)
            rate = numbers[first + Rates.LR] * numbers[first + Rates.LR_FACTOR]
            moves += [bool(rate)] * (end - start)
        self._spec.args.values[:], self._spec.args.operands[:] = numbers, 0
        return [*moves, False]

    def _bind(self, at: int, param: Tensor, entries: Sequence[Entry], values: list[Any]) -> None:
        row, spans = self._spec.args.rows[at], []
        arrays: list[tuple[int, Any, int]] = [(TensorRow.PARAM, param, FORMATS[param.dtype])]
        arrays += [(e.column, value, e.format) for e, value in zip(entries, values, strict=True)]
        for column, value, form in arrays:
            row[column] = 0
            if isinstance(value, Tensor):
                array, address = local(value), max(_address(value), 0)
                row[column] = (
                    address | (Format.FLOAT64 if array.itemsize == 8 else form) << FORMAT_SHIFT
                )
                spans += [(address, address + array.nbytes, at)] if address else []
        self._spans[at] = spans

    def _overlapping(self, visited: list[int], grads: Grads, needs: int) -> Iterator[int]:
        spans = [
            span for at in visited for span in self._spans[at] if needs & ~_WRITES_GRAD & ~_GRAD
        ]
        for at in visited if needs & _WRITES_GRAD else ():
            if (grad := grads[at]) is not None and (address := _address(grad)) > 0:
                spans.append((address, address + local(grad).nbytes, at))
        furthest, holder = 0, -1
        for begin, end, at in sorted(spans):
            if begin < furthest:
                yield from (at, holder)
            if end > furthest:
                furthest, holder = end, at
