"""AggMo, which has a slot for each beta. Checkpoints hold them as one dict, keyed by beta."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Annotated, Any

from .definition import Group, Operands, Rule, Slot
from .language import Value, where
from .parts import penalised
from .ranges import ABSENT, DECAY, NotNegative, UpTo

BUFFERS = "momentum_buffer"


def buffer_keys(betas: Any) -> dict[float, str]:
    return {float(beta): f"{BUFFERS}_{index}" for index, beta in enumerate(betas)}


class AggMoRule(Rule):
    """Neither conversion changes the dict that it is given."""

    def to_saved(self, entries: dict[str, Any], group: Group) -> dict[str, Any]:
        saved = {key: value for key, value in entries.items() if key != BUFFERS}
        keys = buffer_keys(group["betas"])
        # A schedule may have brought two betas together, and a dict would then lose a buffer.
        if len(keys) == len(group["betas"]) and all(key in saved for key in keys.values()):
            saved[BUFFERS] = {beta: saved.pop(key) for beta, key in keys.items()}
        return saved

    def from_saved(self, saved: Mapping[str, Any], group: Group) -> dict[str, Any]:
        entries = {key: value for key, value in saved.items() if key != BUFFERS}
        for beta, key in buffer_keys(group["betas"]).items() if BUFFERS in saved else ():
            if not isinstance(saved[BUFFERS], Mapping) or beta not in saved[BUFFERS]:
                raise ValueError(f"cannot load this checkpoint: {BUFFERS} is missing beta {beta}")
            entries[key] = saved[BUFFERS][beta]
        return entries

    def __reduce__(self) -> Any:
        return aggmo_with, (len(self.slots),)


def _has_beta(index: int, most: int, group: Group) -> bool:
    if len(group["betas"]) > most:
        raise ValueError(f"this AggMo holds {most} betas: build a new one to have more")
    return index < len(group["betas"])


@cache
def aggmo_with(most: int) -> Rule:
    """AggMo for at most that many betas."""
    # A CUDA kernel has registers for the codes of three slots.
    slots = [
        Slot(f"{BUFFERS}_{i}", when=partial(_has_beta, i, most), wide=i >= 3) for i in range(most)
    ]

    def aggmo(
        x: Operands,
        lr: NotNegative = 1e-3,
        betas: Annotated[tuple[Value, ...], DECAY, UpTo(most)] = (0.0, 0.9, 0.99),
        weight_decay: NotNegative = 0,
    ) -> None:
        """Aggregated momentum (arXiv:1804.00325): the mean of one momentum for each beta."""
        grad = penalised(x.grad, x.param, weight_decay)
        rate = lr / sum(where(beta != ABSENT, 1, 0) for beta in betas)
        for slot, beta in zip(slots, betas, strict=True):
            velocity = beta * getattr(x, slot.key) + grad
            setattr(x, slot.key, velocity)
            x.param = where(beta != ABSENT, x.param - rate * velocity, x.param)

    refuses = {"betas must all differ": lambda g: len(buffer_keys(g["betas"])) < len(g["betas"])}
    return AggMoRule(aggmo, tuple(slots), counts=False, refuses=refuses)


aggmo = aggmo_with(4)
