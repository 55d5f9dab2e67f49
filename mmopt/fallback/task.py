"""What a stage does to one bundle: the rule, sync and the moving average."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..codegen.torch_ops import apply, run_elements
from ..codegen.traits import traits_of
from ..plan.interface import Stage
from ..plan.layout import Header, ModelRow, Noise, Rates, Role, TensorRow
from ..plan.plan import Plan
from ..plan.storage import AVERAGE, AVERAGE_WEIGHT, COUNT
from ..plan.tensors import real
from ..plan.workspace import Workspace
from ..rules import spikes
from ..rules.definition import Operands
from ..rules.evaluate import NUMBERS, evaluate
from ..rules.trace import Program, trace
from . import operators
from .bundle import Bundle, Piece, both
from .member import Number, Numbers
from .norm import stable_sum
from .pool import blend
from .rounding import add_with_dither, dither_of, draws, noise_key

_GATES = {column.value: column.name.lower() for column in ModelRow}
BUFFER = "(buffer)"
"""In `Member.tensors`: what Muon's first stage fills for its second."""


def _per_tensor(program: Program, like: Any, **inputs: Sequence[Number]) -> list[Number]:
    """A rule's coefficients, then its new scalars."""
    roots = program.coefs + program.scalars
    return evaluate(roots, lambda node: inputs[node.op][int(node.value)], partial(apply, like))


_per_tensor_of_numbers = lru_cache(64)(_per_tensor)


class Task:
    def __init__(self, plan: Plan, space: Workspace, stage: Stage, bundle: Bundle) -> None:
        self._args, self._models, self._stage, self.bundle = plan.args, space.models, stage, bundle
        settings = [member.option_set.settings for member in bundle.members]
        self.flags, self.numbers, self._given, self._on_host = settings[0]
        if any(each is not settings[0] for each in settings):  # Their flags are still the same.
            numbers = zip(*(each.numbers for each in settings), strict=True)
            self.numbers = Numbers(*map(bundle.per_member, numbers))
            given = zip(*(each.given for each in settings), strict=True)
            self._given = list(map(bundle.per_member, given))

        flags, roles, member = self.flags, stage.roles, bundle.first
        self._rule = stage.rule or member.launch_class.rule
        self._program, self.traits = trace(self._rule), traits_of(self._rule)
        applies = bundle.has("grad") if self.traits.reads_grad else member.trainable
        self.steps = self.traits.does_anything and applies and getattr(flags, _GATES[stage.gate])
        moves = bool(roles & Role.ANY_RATE) or flags.moves
        self.writes = member.trainable and both(flags.active, moves)
        self.gives = bundle.has("grad") and flags.gives
        if roles & Role.CLIPS_SPIKES and bundle.storage.clips_spikes and bundle.has("grad"):
            factor = bundle.load_number(spikes.FACTOR, self._on_host)
            self.steps, self.gives = both(self.steps, factor >= 0), both(self.gives, factor >= 0)
            self.numbers = self.numbers._replace(scale=self.numbers.scale * factor)
        self.shares = roles & Role.SHARES and flags.share_due is not False
        self.syncs = roles & Role.SYNCS and flags.sync is not False
        self._count: Number = None
        self._coefs: list[Number] = []
        self._noise_key: Tensor | None = None
        self._average_rate: Number = None
        self._dither: Number = None
        self._stacked_grad: Tensor | None = None

    def prepare(self, sums_of: Mapping[int, Tensor], commit: bool) -> None:
        """Computes all that is the same for a tensor's elements, as csrc/core/prepare.h does.

        A rule with sums is prepared twice: before they are taken, and after that with `commit`.
        """
        bundle, roles, storage = self.bundle, self._stage.roles, self.bundle.storage
        # Muon's second stage reads the count too, for its noise.
        if self.steps is not False and storage.counts and roles & (Role.COUNTS | Role.FROM_BUFFER):
            self._count = bundle.load_number(COUNT, self._on_host) + 1
            if commit and roles & Role.COUNTS:
                bundle.store_number(COUNT, self._count, self.steps)
        if self.steps is not False and not self._rule.whole:
            self._prepare_rule(sums_of, commit)
        if commit and storage.averages and roles & Role.AVERAGES and bundle.has(AVERAGE):
            old = bundle.load_number(AVERAGE_WEIGHT, self._on_host)
            weight = 1 + self._given[Rates.EMA_DECAY] * old
            # Its bits seed the average's rounding, so it must never stand still.
            nudged = weight - weight * (weight == old) * 2**-30
            bundle.store_number(AVERAGE_WEIGHT, nudged, self.flags.active)
            self._average_rate = bundle.cast(1 / weight)
            self._dither = bundle.cast(dither_of(weight))
        rounds = self._rule.slots or not self._rule.stores_grad
        if commit and storage.noise and rounds and bundle.param.numel():
            self._prepare_noise()

    def _prepare_rule(self, sums_of: Mapping[int, Tensor], commit: bool) -> None:
        bundle, program, on_host, members = (
            self.bundle,
            self._program,
            self._on_host,
            self.bundle.members,
        )
        has_scalars = self._stage.roles & (Role.COUNTS | Role.FINDS_SPIKES)
        keys = [
            s.key if has_scalars and s.exists(bundle.options) else None for s in self._rule.scalars
        ]
        sums = [
            bundle.numbers([sums_of[m.position][i] for m in members], on_host)
            for i in range(len(program.sums))
        ]
        # The engine replaces this column after the policy has run, if gradients are shared.
        models = (member.option_set.model for member in members if self.traits.reads_norm)
        norms = [self._models[model, ModelRow.CLIPPED_NORM] for model in models]
        inputs = {
            "lr": (self.numbers.lr,),
            "step": (1.0 if self._count is None else self._count,),
            "norm": (bundle.numbers(norms, on_host),) if norms else (),
            "option": tuple(self._given[self._stage.option_offset :]),
            "sum": tuple(sums),
            "scalar": tuple(bundle.load_number(key, on_host) if key else 0.0 for key in keys),
        }
        if NUMBERS.issuperset(map(type, chain(*inputs.values()))):
            results = _per_tensor_of_numbers(program, None, **inputs)
        else:
            results = _per_tensor(program, self._models, **inputs)
        self._coefs = list(map(bundle.cast, results[: len(program.coefs)]))
        for key, value in zip(keys, results[len(program.coefs) :], strict=True):
            if commit and key:
                bundle.store_number(key, value, self.steps)

    def _prepare_noise(self) -> None:
        """It samples the weights, so it comes before any store."""
        bundle, counter = self.bundle, self._count

        def integers(value: Number) -> Any:
            if not isinstance(value, Tensor):
                return int(value)
            return value.long().to(bundle.param.device).view(*bundle.lead, 1)

        if counter is None:
            counter = Noise.SALTED + self._args.header.item(Header.SALT) + self.numbers.update
        seed = bundle.per_member(
            [self._args.rows.item(m.position, TensorRow.SEED) for m in bundle.members]
        )
        sampled = (bundle.view(key, None).detach() for key in ("param", "grad") if bundle.has(key))
        key = noise_key(integers(counter), integers(seed), *map(bundle.flat, sampled))
        self._noise_key = key + self._stage.salt * int(Noise.STRIDE)

    def _noise(self, piece: Piece, count: int, offset: int = 0) -> Sequence[Tensor | None]:
        if self._noise_key is None:
            return [None] * count
        return draws(piece or slice(0, self.bundle.param.numel()), self._noise_key + offset, count)

    def load_grad(self, piece: Piece) -> Tensor:
        """Unscaled and clipped. Sharing loads it twice, so that of a stack is kept."""
        if self._stage.roles & Role.FROM_BUFFER:
            return self.bundle.load(BUFFER, piece)
        if (grad := self._stacked_grad) is None:
            grad = self.bundle.load("grad", piece)
            for factor in (self.numbers.prescale, self.numbers.scale):
                if isinstance(factor, Tensor) or factor != 1:
                    grad = grad * self.bundle.cast(factor)
            self._stacked_grad = grad if self.bundle.lead else None
        return grad

    def _shared_grad(self, piece: Piece, target: Tensor | None) -> Tensor:
        grad, ratio = self.load_grad(piece), self.numbers.share
        if target is None or not (isinstance(ratio, Tensor) or ratio):
            return grad
        return blend(grad, target, self.bundle.cast(ratio))

    def _load(self, piece: Piece, target: Tensor | None) -> list[Any]:
        """The weight, the gradient and each slot; or None, for one that the rule has no use for."""
        reads_param = self.traits.update_reads & 1 or self.traits.sums
        return [
            self.bundle.load_param(piece) if reads_param else None,
            self._shared_grad(piece, target) if self.traits.reads_grad else None,
            *(self.bundle.load_slot(slot, piece) for slot in self._rule.slots),
        ]

    def measure(self, piece: Piece, target: Tensor | None, sums_of: Mapping[int, Tensor]) -> None:
        """Adds this piece's part to the rule's sums."""
        loaded, members = self._load(piece, target), self.bundle.members
        terms = run_elements(self._program, loaded, self._coefs, measures=True)
        like, rows = loaded[0], (len(members), loaded[0].numel() // len(members))
        terms = [
            t.expand_as(like) if isinstance(t, Tensor) else torch.full_like(like, t) for t in terms
        ]
        sums = torch.stack([stable_sum(term.reshape(rows)) for term in terms], 1)
        totals = [sums_of[member.position][: len(terms)] for member in members]
        torch._foreach_add_(totals, sums.to(totals[0].device).double().unbind())

    def step(self, piece: Piece, target: Tensor | None) -> None:
        """Blends the gradient toward `target`, applies the rule, and stores what it leaves."""
        if self.steps is False:
            return
        if self._rule.whole:
            self._step_whole(self._shared_grad(piece, target))
            return
        program, loaded, lr = self._program, self._load(piece, target), self.numbers.lr
        in_place = self.steps is True and (self.writes is True or program.param is None)
        numbers = lr, self._count, *self._given
        if in_place and operators.step_arrays(self._rule, self.bundle.options, numbers, loaded):
            results = loaded
        else:
            results = run_elements(program, loaded, self._coefs, in_place=in_place)
        if program.grad is not None:
            key = BUFFER if self._stage.roles & Role.TO_BUFFER else "grad"
            self.bundle.store(key, piece, results[1], self.steps)
        slots = zip(self._rule.slots, results[2:], loaded[2:], strict=True)
        stored = [(slot, None if old is None else new) for slot, new, old in slots]
        self._store(piece, None if program.param is None else results[0], stored, loaded[1])

    def _store(
        self, piece: Piece, param: Number, slots: Sequence[tuple[Any, Number]], grad: Any = None
    ) -> None:
        noise, coded = self._noise(piece, 1 + len(slots)), []
        if param is not None:
            self.bundle.store_param(piece, param, both(self.steps, self.writes), noise[0])
        for (slot, value), bits in zip(slots, noise[1:], strict=True):
            if value is not None and slot.key in self.bundle.storage.coded:
                coded.append((slot, value, bits))
            elif value is not None:
                self.bundle.store(slot.key, piece, value, self.steps, bits)
        if coded:
            self.bundle.store_codes(coded, piece, grad, self.steps)

    def _step_whole(self, grad: Any) -> None:
        """The formula works in place, so it gets copies wherever its stores may be unwanted."""
        bundle, rule, member = self.bundle, self._rule, self.bundle.first
        slots = rule.slots_for(tuple(member.owner.shape), bundle.options)
        loaded = {slot.key: bundle.load_slot(slot, None) for slot in slots}
        if self.steps is not True or torch.is_grad_enabled():
            loaded = {key: None if old is None else old.clone() for key, old in loaded.items()}
        param = bundle.load_param(None)
        loaded |= {"param": param if self.writes is True else param.clone(), "grad": grad}
        rate, count = self.numbers.rate, 1.0 if self._count is None else self._count
        if not self._on_host:
            rate, count = (grad.new_zeros((), dtype=torch.float64) + n for n in (rate, count))
        x = Operands(
            **loaded, step=count, rate=rate, group=bundle.options, batched=bool(bundle.lead)
        )
        lr, *options = map(bundle.options.__getitem__, rule.options)
        rule.formula(x, None if lr is None else lr * rate, *options)

        results = vars(x)
        for slot in slots:
            if slot.deferred and results[slot.key] is not None and not bundle.has(slot.key):
                made = torch.empty_like(member.owner, dtype=bundle.storage.state_dtype)
                member.entries[slot.key], member.tensors[slot.key] = made, real(made)
        if any(results[key] is not member.tensors.get(key) for key in loaded if key != "grad"):
            self._store(None, results["param"], [(slot, results[slot.key]) for slot in slots])
        for scalar in rule.scalars:
            bundle.store_number(scalar.key, results[scalar.key], self.steps)

    def sync(self, piece: Piece, target: Tensor | None) -> None:
        if target is None or self.writes is False:
            return
        value = blend(self.bundle.load_param(piece), target, self.bundle.cast(self.numbers.sync))
        self.bundle.store_param(piece, value, self.writes, *self._noise(piece, 1, Noise.SYNC))

    def average(self, piece: Piece) -> None:
        if self._average_rate is not None:
            with torch.no_grad():
                mean = self.bundle.view(AVERAGE, piece)
                change = self._average_rate * (self.bundle.load_param(piece) - mean)
                moved = add_with_dither(mean, change, self._dither)
                self.bundle.store(AVERAGE, piece, moved, self.flags.active)
