"""What the policy remembers of each model, and the warnings that come of it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backend.workspace import CPU
from ..codegen.numbers import evaluate
from ..plan.layout import ModelRow, Status
from ..rules.policy import traced_policy

MOST_SKIPS = 100
"""In a row, for all models."""
_PINNED_PAGE = 4096
_pinned: list[Tensor] = []
_pinned_used = _PINNED_PAGE


def _pinned_for_good(size: int) -> Tensor:
    """Never freed, since a queued kernel may write there after its optimizer is gone."""
    global _pinned_used
    if _pinned_used + size > _PINNED_PAGE:
        _pinned.append(
            torch.zeros(max(size, _PINNED_PAGE), dtype=torch.float64, device=CPU).pin_memory()
        )
        _pinned_used = 0
    _pinned_used += size
    return _pinned[-1][_pinned_used - size : _pinned_used]


def _ranks_are_apart(totals: Sequence[float]) -> bool:
    """What the policy will make of the totals that the ranks have added up."""
    apart = traced_policy().outputs["out_of_step"]
    return bool(
        evaluate([apart], lambda node: totals[int(node.value)] if node.op == "sum" else 1)[0]
    )


def _out_of_step() -> RuntimeError:
    return RuntimeError(
        "the ranks are at different updates, or have different settings, so nothing was changed: "
        "load checkpoints of one update, and make the same calls on every rank"
    )


class Ledger:
    """`models` lies where the policy runs. `status` lies in host memory, so no one waits for it."""

    ranks_have_met = False
    """Since the optimizer was made or loaded."""
    common_settings: tuple[float, ...] = ()
    """Beyond a step's schedule, what all ranks must agree on."""

    def __init__(self, names: Sequence[str] = ("",)) -> None:
        self.names, self._warned = list(names), set[str]()
        self._settle(torch.zeros(len(names), len(ModelRow), dtype=torch.float64, device=CPU))

    def _settle(self, models: Tensor) -> None:
        size = len(Status) + len(models)
        self.models = models
        self.status = _pinned_for_good(size) if models.is_cuda else models.new_zeros(size)
        self._news: Any = self.status.numpy().data
        self._headlines = self._news[: len(Status)]

    def __getstate__(self) -> dict[str, Any]:
        return {"names": self.names, "_warned": self._warned, "models": self.models.cpu()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._settle(self.models.cpu())

    def move(self, device: torch.device) -> None:
        if device != self.models.device:
            source = self.models.pin_memory() if self.models.is_cpu else self.models
            self._settle(source.to(device, non_blocking=device.type == "cuda"))

    def rename(self, names: Sequence[str]) -> None:
        """Models that stay keep their rows."""
        if list(names) != self.names:
            old, rows = self.models, {name: row for row, name in enumerate(self.names)}
            fresh = old.new_zeros(len(ModelRow))
            fresh[ModelRow.UPDATE] = old[0, ModelRow.UPDATE]
            self.names = list(names)
            self._settle(
                torch.stack([old[rows[name]] if name in rows else fresh for name in names])
            )

    def norms(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.models[:, ModelRow.NORM].to(dtype, copy=True)

    def counts(self, column: ModelRow) -> dict[str, int]:
        """Waits for the GPU."""
        return dict(zip(self.names, map(int, self.models[:, column].tolist()), strict=True))

    def restore(self, skipped: Mapping[str, int]) -> None:
        counts = [skipped.get(name, 0) for name in self.names]
        self.models[:, ModelRow.SKIPPED] = torch.tensor(counts, dtype=torch.float64, device=CPU)
        self.models[:, ModelRow.STREAK] = self._news[Status.STREAK] = 0

    def meet(self, totals: Tensor, group: Any) -> None:
        """Adds the policy's totals over the ranks. The first time, a GPU is waited for."""
        torch.distributed.all_reduce(totals, group=group)
        if totals.is_cpu or not self.ranks_have_met:
            if _ranks_are_apart(totals.tolist()):
                raise _out_of_step()
            self.ranks_have_met = True

    def report(self) -> None:
        """Warns of what has been skipped, and raises if training has stopped."""
        if not any(self._headlines):
            return
        news = self._news
        if news[Status.FAULTS]:
            news[Status.FAULTS] = 0
            faulty = {name for name, n in zip(self.names, news[len(Status) :], strict=True) if n}
            if new := sorted(faulty - self._warned):
                self._warned |= faulty
                whose = "the gradient norm" + (f" of {', '.join(map(repr, new))}" * any(new))
                warnings.warn(
                    f"{whose} is not finite, so the step was skipped. `skipped_steps` counts "
                    "these; torch.autograd.detect_anomaly() finds their cause.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if news[Status.OUT_OF_STEP]:
            news[Status.OUT_OF_STEP] = 0
            raise _out_of_step()
        if news[Status.STREAK] >= MOST_SKIPS:
            news[Status.STREAK] = 0
            self.models[:, ModelRow.STREAK].zero_()
            raise RuntimeError(
                f"{MOST_SKIPS} steps in a row were skipped because the gradient norm was not "
                "finite, so nothing is training. torch.autograd.detect_anomaly() finds the cause."
            )
