"""A fused `clip_grad_norm_`."""

import threading
import warnings
from collections.abc import Iterable
from itertools import count
from types import GeneratorType

import torch
from torch import Tensor

from ..backend.workspace import is_capturing
from ..plan.structure import Structure
from ..plan.tensors import working_dtype
from ..rules.stages import rewrite_grad
from ..step.request import Action, Request
from ..step.stepper import Stepper, Subject
from . import shards

_PLANS_KEPT = 1024
_MOST_SEATS_EACH = 4
"""For each tensor that is there. Beyond this, the empty seats cost more than a plan of its own."""
_STRUCTURE = Structure([rewrite_grad])


class _Seating:
    """A plan with a seat for each tensor of some overlapping lists, such as the active experts'.

    It knows tensors by their ids and keeps none alive. The plan checks whoever takes a seat.
    """

    def __init__(self, ids: list[int], backend: str) -> None:
        self.stepper, self.ids = Stepper(backend), ids
        self._seats: dict[int, int] = {}
        self._empty: list[Tensor] = []

    def seated(self, params: list[Tensor], ids: list[int]) -> list[Tensor] | None:
        """With a stand-in, which has no gradient, in each empty seat; None if they do not suit."""
        if ids == self.ids:
            return params
        self._seats = self._seats or {identity: seat for seat, identity in enumerate(self.ids)}
        new = [identity for identity in dict.fromkeys(ids) if identity not in self._seats]
        is_sparse = len(self.ids) + len(new) > _MOST_SEATS_EACH * len(ids)
        if is_sparse or 2 * len(new) > len(ids) or not self._is_on_one_device(params[0].device):
            return None
        if new:
            shards.check_clipped(params)
            self._seats.update(zip(new, count(len(self.ids))))
            self.ids = self.ids + new
        self._empty += [torch.empty(0, device="cpu") for _ in self.ids[len(self._empty) :]]
        seated = self._empty.copy()
        for identity, param in zip(ids, params, strict=True):
            seated[self._seats[identity]] = param
        return seated

    def _is_on_one_device(self, device: torch.device) -> bool:
        """Or an absent tensor could cost a wait, or a collective."""
        homes = self.stepper.plan.homes if self.stepper.plan else ()
        return all((home.device, home.sharding) == (device, None) for home in homes)


class _Seatings(threading.local):
    def __init__(self) -> None:
        self._recent: dict[tuple[int, int, str], _Seating] = {}
        """By a guess at the list."""
        self._last: dict[str, _Seating] = {}
        self._captured: set[Stepper] = set()
        """A CUDA graph's replays read their tables."""

    def find(self, params: list[Tensor], backend: str) -> tuple[Stepper, list[Tensor]]:
        ids = list(map(id, params))
        key = (len(ids), ids[0], backend)
        known = self._recent.get(key)
        seating = known or self._last.get(backend)
        if not (seating and (seated := seating.seated(params, ids))):
            shards.check_clipped(params)
            seating, seated = _Seating(ids, backend), params
            if known and len(known.ids) == len(ids):  # fresh tensors can take over a plan
                seating.stepper = known.stepper
        if seating is not known:
            if len(self._recent) >= _PLANS_KEPT:
                self._recent.clear()
            self._recent[key] = self._last[backend] = seating
        if is_capturing():
            self._captured.add(seating.stepper)
        return seating.stepper, seated


_seatings = _Seatings()


@torch._disable_dynamo
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Scales gradients in place to a total norm of at most `max_norm`; returns the norm before.

    It replaces `torch.nn.utils.clip_grad_norm_`, which it calls for norms other than the 2-norm.
    Gradients that are within the limit are read once, and not written.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if float(norm_type) != 2 and params:
        shards.check_clipped(params)
        return torch.nn.utils.clip_grad_norm_(
            params, max_norm, norm_type, error_if_nonfinite, foreach
        )
    if not (max_norm := float(max_norm)) >= 0:
        raise ValueError(f"max_norm must not be negative or NaN, and is {max_norm}")
    if not params:
        if isinstance(parameters, GeneratorType):
            warnings.warn("`parameters` is an empty generator, so nothing is clipped", stacklevel=3)
        return torch.tensor(0.0)
    stepper, seated = _seatings.find(params, backend)
    request = Request(Action.CLIP, (max_norm,), skips=error_if_nonfinite)
    stepper.run(Subject([{"params": seated}], {}, lambda: _STRUCTURE), request)
    norm = stepper.ledger.norms(working_dtype(params[0].dtype))[0]
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the total norm of the gradients is non-finite ({norm.item()}), so they cannot be "
            "clipped; error_if_nonfinite=False scales them by it anyway"
        )
    return norm
