"""The plan: a row for every parameter, and a launch class for each one that trains.

It is a cache of the optimizer's groups and state, and it keeps none of their tensors. It never
changes: when the guard finds it outdated, the engine makes another.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import accumulate, compress
from operator import is_not
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..rules.definition import Group, Rule
from ..rules.eight_bit import coded_slots
from ..rules.tuned import fastest_forms
from .args import StepArgs
from .guard import GuardSpec, Kind
from .layout import LEAST_CODED, ModelArgs, Need, Rates, Scaling, TensorRow, Unplaced
from .options import option_reader
from .problems import param_problem
from .storage import AVERAGE, COUNT, Storage, state_dtype_of
from .structure import StepInputs
from .tensors import (
    FORMATS,
    Sharding,
    is_dense,
    is_plain,
    is_plain_type,
    local,
    memory_order,
    placement,
    real,
    sharding,
)

Indices: TypeAlias = NDArray[np.int64]


class LaunchClass(NamedTuple):
    """Tensors of one class can go through one launch."""

    backend: str
    device: torch.device
    sharding: Sharding | None
    rule: Rule
    storage: Storage
    slots: tuple[bool, ...]
    """Which of a fused rule's slots these tensors have."""


class Bucket(NamedTuple):
    positions: list[int]
    remote: int | None
    """Its number among the buckets that span ranks."""


class Placing(NamedTuple):
    """What a new plan takes over from the engine and from the plan before it."""

    backend_for: Callable[[Rule, torch.device], str]
    guard_type: Any
    trained: Container[int]
    """The ids of the tensors that have had a launch class. They keep one while frozen, so that
    freezing by turns does not make a new plan each time."""
    unfused: frozenset[int]
    """The ids of the tensors that have shown that no kernel can take them."""
    buffers: dict[Any, Tensor]


class Plan:
    def __init__(self, inputs: StepInputs, placing: Placing) -> None:
        structure, count = inputs.structure(), len(inputs.params)
        self.models, self.process_group = structure.models, structure.process_group
        self.norm_group, self.unfused = structure.norm_group, placing.unfused
        self.remotes = [peers.remote for peers in structure.peers if peers.remote]
        numbers = iter(range(len(self.remotes)))
        self.buckets = [Bucket(at, remote and next(numbers)) for at, remote in structure.peers]
        self.first_device = local(inputs.params[0]).device if count else torch.device("cpu")
        self.cache: dict[Any, Any] = {}
        """The lists of launches that have been built on this plan."""
        self.buffers = placing.buffers

        every = inputs.options
        is_start = list(map(is_not, every, [None, *every]))
        starts = list(compress(range(count), is_start))
        option_sets = [every[at] for at in starts]
        self.option_set_of: Indices = np.array(is_start, np.int64).cumsum() - 1
        self.declared_rules = list(map(structure.rule_of, option_sets))
        forms = fastest_forms(self.declared_rules, option_sets)
        self.rules = [forms[rule] for rule in self.declared_rules]
        """For each option set, in the form that the kernels have."""
        readers = [
            option_reader(rule, forms[rule], structure.lr_factor, structure.slow_alpha)
            for rule in self.declared_rules
        ]
        sizes = (len(reader.numbers) for reader in readers)
        *self.first_number, number_count = accumulate(sizes, initial=len(Scaling))
        words = max((2 * len(rule.slots) + len(rule.scalars) for rule in forms), default=0)
        self.args = StepArgs(len(self.models), number_count, count, len(TensorRow) + words)

        rows, model_numbers = self.args.rows, {name: at for at, name in enumerate(self.models)}
        models = [model_numbers[structure.model_of(options)] for options in option_sets]
        visits = [Need.SLOW | Need.AVERAGE * _averages(options) for options in option_sets]
        by_position = np.array([self.first_number, models, visits], np.int64)[:, self.option_set_of]
        rows[:, TensorRow.OPTIONS], rows[:, TensorRow.MODEL], visits_of = by_position
        rows[:, TensorRow.SEED] = np.arange(count) if structure.seeds is None else structure.seeds
        if coupled := [at for bucket in self.buckets for at in bucket.positions]:
            visits_of[coupled] |= Need.SYNC
            self.args.models[rows[coupled, TensorRow.MODEL], ModelArgs.COUPLED] = 1

        self.classes: list[LaunchClass] = []
        self._kinds: dict[tuple[int, Kind], int] = {}
        self.kind_of = kind_of = self._place(inputs, placing)
        """By position: the number of its `Kind`, or an `Unplaced`."""
        # The negative numbers of `Unplaced` index the ends of these lists.
        self.class_of: Indices = np.array([at for at, _ in self._kinds] + [-1] * 3)[kind_of]
        noise = np.array([each.storage.noise for each in self.classes] + [0])
        rows[:, TensorRow.NOISE] = noise[self.class_of]
        self.trained = set(map(id, compress(inputs.params, (self.class_of >= 0).tolist())))
        kinds = [kind for _, kind in self._kinds]
        spec = GuardSpec(self.args, starts, readers, kinds, kind_of, visits_of.tolist())
        self.guard = placing.guard_type(spec, inputs.params)

        self._coded = {
            start: coded_slots(self.rules[number], option_sets[number])
            for number, start in enumerate(starts)
            if state_dtype_of(self.rules[number], option_sets[number]) is torch.int8
        }
        self._watched = [
            self.first_number[number] + index
            for number in self.option_set_of[list(self._coded)].tolist()
            for index in range(len(Rates), len(readers[number].numbers))
        ]
        self._watched_values = b""

    def storage_holds(self, options: Sequence[Group]) -> bool:
        """Which slots have 8 bits depends on numbers too, such as a momentum."""
        if (
            self._coded
            and (now := self.args.values[self._watched].tobytes()) != self._watched_values
        ):
            for start, coded in self._coded.items():
                if coded_slots(self.rules[self.option_set_of[start]], options[start]) != coded:
                    return False
            self._watched_values = now
        return True

    def backends(self, models: Iterable[str] | None = None) -> set[str]:
        """The backends that take the tensors of these models, or of all."""
        numbers = [self.models.index(name) for name in (self.models if models is None else models)]
        used = self.class_of[np.isin(self.args.rows[:, TensorRow.MODEL], numbers)]
        return {self.classes[number].backend for number in set(used.tolist()) if number >= 0}

    def _place(self, inputs: StepInputs, placing: Placing) -> list[int]:
        """Tensors with equal keys are placed alike, so only one of them is classified."""
        params, ids = inputs.params, list(map(id, inputs.params))
        frozen = {
            at
            for at, param in enumerate(params)
            if not (param.requires_grad or ids[at] in placing.trained or _is_in_use(inputs, at))
        }
        unfused = set(compress(range(len(ids)), map(placing.unfused.__contains__, ids)))
        for bucket in self.buckets:
            # A frozen member counts in sync, and other ranks may train their members.
            if bucket.remote is not None or not frozen.issuperset(bucket.positions):
                frozen.difference_update(bucket.positions)
                if not (unfused.isdisjoint(bucket.positions) and self._is_fusable(bucket, inputs)):
                    unfused.update(bucket.positions)

        option_sets = self.option_set_of.tolist()
        keys: list[Any] = [
            (option_set, param.dtype, param.device, param.numel() < LEAST_CODED)
            if is_plain_type(type(param))
            and param.layout is torch.strided
            and param.is_contiguous()
            else at
            for at, param, option_set in zip(range(len(ids)), params, option_sets, strict=True)
        ]
        if any(rule.whole for rule in self.rules):  # The state of such a rule depends on the shape.
            unfused.update(at for at, number in enumerate(option_sets) if self.rules[number].whole)
        for at in unfused:
            keys[at] = at
        for at in frozen:
            keys[at] = "frozen"
        if len(set(ids)) < len(ids):
            first = {identity: at for at, identity in reversed(list(enumerate(ids)))}
            keys = [key if first[ids[at]] == at else "repeated" for at, key in enumerate(keys)]
        examples: dict[Any, int] = {}
        example_of = list(map(examples.setdefault, keys, range(len(keys))))
        unplaced = {"frozen": Unplaced.FROZEN, "repeated": Unplaced.REPEATED}
        kinds = {
            at: unplaced.get(key) or self._classify(inputs, at, at not in unfused, placing)
            for key, at in examples.items()
        }
        return list(map(kinds.__getitem__, example_of))

    def _classify(self, inputs: StepInputs, position: int, fusable: bool, placing: Placing) -> int:
        param, options = inputs.params[position], inputs.options[position]
        rule, device = self.rules[self.option_set_of[position]], local(param).device
        if param_problem(rule, param):
            return Unplaced.UNUSABLE
        if split := sharding(param):
            seed = hash((int(self.args.rows[position, TensorRow.SEED]), *split.coordinates()))
            self.args.rows[position, TensorRow.SEED] = seed % 2**32
        backend = placing.backend_for(rule, device)
        if not (fusable and _suits_kernels(rule, options, param)):
            backend = "torch"
        storage, slots = Storage.of(rule, param, options), (s.exists(options) for s in rule.slots)
        found = LaunchClass(backend, device, split, rule, storage, tuple(slots))
        if found not in self.classes:
            self.classes.append(found)
        kind = Kind(backend != "torch", storage.entries(rule, tuple(param.shape), options))
        return self._kinds.setdefault((self.classes.index(found), kind), len(self._kinds))

    def _is_fusable(self, bucket: Bucket, inputs: StepInputs) -> bool:
        """Whether one kernel can take all of its members."""
        if not bucket.positions:
            return False
        rules = [self.rules[number] for number in self.option_set_of[bucket.positions].tolist()]
        forms: set[tuple[Any, ...]] = set()
        first = placement(inputs.params[bucket.positions[0]])
        if bucket.remote is not None:
            remote, first = self.remotes[bucket.remote], None
            if remote.dtype != torch.float32:
                return False
            forms.add((self.first_device, remote.order, rules[0]))
        for at, rule in zip(bucket.positions, rules, strict=True):
            if param_problem(rule, param := inputs.params[at]):
                return False
            if placement(param) != first:
                raise ValueError(
                    f"{inputs.label(at)} is not sharded as its peers are: "
                    "shard the models alike, or give it the option share=False"
                )
            if not _suits_kernels(rule, inputs.options[at], param):
                return False
            forms.add((local(param).device, memory_order(real(param)), rule))
        return len(forms) == 1


def _averages(options: Group) -> bool:
    return options.get("ema_decay") is not None


def _is_in_use(inputs: StepInputs, position: int) -> bool:
    """For a frozen tensor. One that has trained is averaged. Adagrad has state before that."""
    param = inputs.params[position]
    if (param.grad if inputs.grads is None else inputs.grads[position]) is not None:
        return True
    entries: Any = _averages(inputs.options[position]) and inputs.state.get(param)
    return bool(entries and (AVERAGE in entries or entries.get(COUNT, 1)))


def _suits_kernels(rule: Rule, options: Group, param: Tensor) -> bool:
    if rule.whole or options.get("differentiable"):
        return False
    return param.dtype in FORMATS and is_plain(local(param)) and is_dense(local(param))
