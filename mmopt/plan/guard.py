"""Compares the live tensors with the plan, and writes their addresses into the step's arguments.

csrc/guard/guard.cpp does this four times faster. This version serves installs with no compiler: it
compares a signature of each tensor with the last one, and leaves any change to the slow path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
_IN_STATE = Need.RULE | Need.MASTER | Need.AVERAGE | Need.SLOW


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


def _data_ptr(grad: Tensor) -> int:
    """A sparse gradient has none. The slow path takes it away from the kernels."""
    return 0 if grad.is_sparse else local(grad).data_ptr()


def _signature(params: list[Tensor], values: list[Any], grads: Grads) -> list[Any] | None:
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
            list(map(Tensor.is_neg, params + given)),
            list(map(Tensor.data_ptr, kept)),
            [param.requires_grad for param in params],
            # Gradients are new at each step, so it only matters that they have enough memory.
            [None if grad is None else grad.data_ptr() != 0 and grad.device for grad in grads],
            list(map(Tensor.storage_offset, given)),
            list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, given))),
        ]
    except RuntimeError:  # A sparse tensor has no address.
        return None


@dataclass
class _Walk:
    """What a look at each tensor has found. It holds for as long as their signature does."""

    cells: list[int]
    """The column `TensorRow.GRAD`, without the addresses."""
    suspects: list[int] = field(default_factory=list)
    fused: list[int] = field(default_factory=list)
    moved: list[int] = field(default_factory=list)
    """The positions that kernels take, and those of them whose weights they write."""
    mixed_grads: bool = False


class Guard:
    def __init__(self, spec: GuardSpec, params: Sequence[Tensor]) -> None:
        self._spec, self._ids = spec, list(map(id, params))
        self._layouts = list(map(describe, params))
        self._checked: list[Any] = [None] * len(params)
        """By position: its tensors as the slow path last found them."""
        self._passed: dict[int, tuple[Any, _Walk]] = {}
        """For each `needs`: a signature, and its walk, which found no suspect."""
        self._spans: list[list[tuple[int, int, int]]] = [[] for _ in params]
        self._switches: list[list[int]] | None = None
        self._known_apart: Any = None
        ends = [*spec.option_starts[1:], len(params)]
        self._option_sets = list(zip(spec.option_starts, ends, spec.readers, strict=False))
        spec.args.rows[:, TensorRow.NUMEL] = [
            local(param).numel() if kind >= 0 else 0
            for param, kind in zip(params, spec.kind_of, strict=True)
        ]

    def read(self, inputs: StepInputs, needs: int, checked: bool) -> GuardResult | None:
        """None if the plan is outdated. `checked` says that the slow path has just run."""
        params, on_device = inputs.params, list[tuple[int, Tensor]]()
        grads = inputs.unstacked().grads or [param.grad for param in params]
        if list(map(id, params)) != self._ids or not (moves := self._options(inputs, on_device)):
            return None
        states = list(map(inputs.state.get, params, repeat({})))
        values = list(chain.from_iterable(map(methodcaller("values"), states)))
        with without_subclass_overrides():
            tensors = _signature(params, values, grads)
        signature = tensors, list(map(hash, map(tuple, states))), moves
        passed, walk = self._passed.get(needs, (None, None))
        if walk is None or signature != passed:
            if (walk := self._walk(params, grads, states, moves, needs, checked)) is None:
                return None
            if tensors and not (checked or walk.suspects):
                self._passed[needs] = signature, walk

        grads = [grad if cell >= 0 else None for grad, cell in zip(grads, walk.cells, strict=True)]
        fused_grads = {at: grad for at in walk.fused if (grad := grads[at]) is not None}
        self._write_grads(walk.cells, fused_grads)
        written_grads = fused_grads if needs & _WRITES_GRAD else {}
        written = [*map(params.__getitem__, walk.moved), *written_grads.values()]
        written += [local(tensor) for tensor in written if is_sharded(tensor)]
        overlapping = self._overlapping(walk.fused if needs & _IN_STATE else [], written_grads)
        return GuardResult(
            walk.suspects, [], overlapping, grads, values, written, on_device, walk.mixed_grads
        )

    def _walk(
        self,
        params: list[Tensor],
        grads: Grads,
        states: list[Any],
        moves: list[bool],
        needs: int,
        checked: bool,
    ) -> _Walk | None:
        spec, walk = self._spec, _Walk([int(NoGrad.IDLE)] * len(params))
        idle_needs = 0 if needs & Need.ONLY_WITH_GRAD else needs
        for at, (param, grad, kind) in enumerate(zip(params, grads, spec.kind_of, strict=True)):
            trainable = grad is not None or param.requires_grad
            grad, visits = grad if needs & _GRAD else None, spec.visits[at] & idle_needs
            if (grad is None and not visits) or kind == Unplaced.REPEATED:
                continue
            if describe(param) != self._layouts[at] or (kind == Unplaced.FROZEN and trainable):
                return None
            walk.cells[at] = walk.cells[at] if grad is None else 0
            if kind < 0:
                if kind == Unplaced.UNUSABLE and (grad is not None or visits & Need.SYNC):
                    walk.suspects.append(at)
                continue
            fused, entries = spec.kinds[kind]
            read = needs if grad is not None else needs & ~_RULE
            values = [states[at].get(e.key) if e.serves & read else None for e in entries]
            found = [read, trainable, own := _address(param), layout_of(grad)]
            found += [value is not None and (layout_of(value), _address(value)) for value in values]
            if found != self._checked[at] or (own <= 0 if grad is None else not _address(grad)):
                if not checked:
                    walk.suspects.append(at)
                    continue
                self._checked[at] = found
                if fused:
                    self._bind(at, param, entries, values)
            if grad is None:
                walk.cells[at] = NoGrad.TRAINABLE if trainable else NoGrad.FROZEN
            if fused:
                walk.fused.append(at)
                if grad is not None:
                    walk.cells[at] = FORMATS.get(grad.dtype, 0) << FORMAT_SHIFT
                    walk.mixed_grads |= grad.dtype != param.dtype
                is_moved = read & _RULE or visits & _MOVES_IDLE
                if is_moved and trainable and (moves[at] or needs & Need.ANY_RATE):
                    walk.moved.append(at)
        return walk

    def _write_grads(self, cells: list[int], fused: dict[int, Tensor]) -> None:
        rows, models = self._spec.args.rows, self._spec.args.models
        column = rows[:, TensorRow.GRAD]
        column[:], models[:, ModelArgs.HAS_GRAD] = cells, 0
        if fused:
            column[list(fused)] |= [_data_ptr(grad) for grad in fused.values()]
        models[rows[column >= 0, TensorRow.MODEL], ModelArgs.HAS_GRAD] = 1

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
        self._spans[at], self._known_apart = spans, None
        self._passed.clear()  # They hold only with the rows that their walks left.

    def _overlapping(self, positions: list[int], grads: dict[int, Tensor]) -> list[int]:
        """Among the weights and state at these positions, and these gradients."""
        if not grads and positions == self._known_apart:
            return []
        spans = [span for at in positions for span in self._spans[at]]
        for at, grad in grads.items():
            if address := _data_ptr(grad):
                spans.append((address, address + local(grad).nbytes, at))
        found, furthest, holder = [], 0, -1
        for begin, end, at in sorted(spans):
            if begin < furthest:
                found += [at, holder]
            if end > furthest:
                furthest, holder = end, at
        self._known_apart = None if found else positions
        return found
