"""What the policy remembers of each model, and the warnings and errors that come of it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.layout import ModelRow, Status
from ..plan.structure import StepInputs
from ..plan.workspace import CPU, is_capturing
from ..rules import spikes
from ..rules.evaluate import evaluate
from ..rules.policy import MOST_SKIPS, traced_policy

_REPORT_EVERY = 25
_PAGE = 4096
_pages: list[Tensor] = []
_page_used = _PAGE


def _pinned_for_good(size: int) -> Tensor:
    """It is never freed, since a queued kernel may write it after its optimizer is gone."""
    global _page_used
    if _page_used + size > _PAGE:
        _pages.append(torch.zeros(max(size, _PAGE), dtype=torch.float64, device=CPU).pin_memory())
        _page_used = 0
    _page_used += size
    return _pages[-1][_page_used - size : _page_used]


def _out_of_step() -> RuntimeError:
    return RuntimeError(
        "the ranks are at different updates, or have different settings, so nothing was changed: "
        "load checkpoints of one update, and make the same calls on every rank"
    )


def overflow_error(models: Sequence[str]) -> RuntimeError:
    return RuntimeError(
        f"the gradients of {', '.join(map(repr, models))} overflow at every loss scale, so the "
        "GradScaler skips the other models too: call pause_model() or remove_model(), and go on"
    )


class DeviceCounters:
    """`models` lies where the policy runs. `status` lies in host memory, so nobody waits for it."""

    ranks_are_checked = False
    """Whether the ranks have been found in step since the optimizer was made or loaded."""
    _tensor_reports = 0
    common_settings: tuple[float, ...] = ()
    """What all ranks must agree on, beside a step's schedule."""

    def __init__(self, names: Sequence[str]) -> None:
        self._warned = set[str]()
        self._set(names, torch.zeros(len(names), len(ModelRow), dtype=torch.float64, device=CPU))

    @torch.inference_mode(False)
    def _set(self, names: Sequence[str], models: Tensor, pins: bool = False) -> None:
        models = models.clone() if models.is_inference() else models  # It is written outside it.
        size = len(Status) + len(models)
        self._is_pinned = pins or models.is_cuda
        status = _pinned_for_good(size) if self._is_pinned else models.new_zeros(size)
        values: Any = status.numpy().data
        self.names, self.models, self.status = list(names), models, status
        self._values, self._flags = values, values[: len(Status)]

    def __getstate__(self) -> dict[str, Any]:
        return {"names": self.names, "warned": self._warned, "models": self.models.cpu()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._warned = state["warned"]
        self._set(state["names"], state["models"].cpu())

    def move(self, device: torch.device, pins: bool) -> None:
        """`pins` says that a GPU writes the status, wherever the policy runs."""
        if device == self.models.device and pins and not self._is_pinned:
            self._set(self.names, self.models, pins)
        elif device != self.models.device:
            source = self.models.pin_memory() if self.models.is_cpu else self.models
            self._set(self.names, source.to(device, non_blocking=device.type == "cuda"), pins)

    def rename(self, names: Sequence[str]) -> None:
        """The models that stay keep their rows."""
        if list(names) != self.names:
            rows = dict(zip(self.names, self.models, strict=True))
            fresh = self.models.new_zeros(len(ModelRow))
            fresh[ModelRow.UPDATE] = self.models[0, ModelRow.UPDATE]
            self._set(names, torch.stack([rows.get(name, fresh) for name in names]))

    def norms(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.models[:, ModelRow.NORM].to(dtype, copy=True)

    def counts(self, column: ModelRow) -> dict[str, int]:
        """This waits for the GPU."""
        return dict(zip(self.names, map(int, self.models[:, column].tolist()), strict=True))

    def restore(self, skipped: Mapping[str, int]) -> None:
        counts = [skipped.get(name, 0) for name in self.names]
        self.models[:, ModelRow.SKIPPED] = torch.tensor(counts, dtype=torch.float64, device=CPU)
        self._reset_consecutive_skips()

    def _reset_consecutive_skips(self) -> None:
        self.models[:, ModelRow.CONSECUTIVE_SKIPS].zero_()
        self._values[Status.CONSECUTIVE_SKIPS] = 0

    def all_reduce(self, totals: Tensor, group: Any) -> None:
        """Adds the policy's totals over the ranks. The first time, this waits for the GPU."""
        torch.distributed.all_reduce(totals, group=group)
        if totals.is_cpu or not self.ranks_are_checked:
            apart, sums = traced_policy().outputs["out_of_step"], totals.tolist()
            if evaluate([apart], lambda node: sums[int(node.value)] if node.op == "sum" else 1)[0]:
                raise _out_of_step()
            self.ranks_are_checked = True

    def take_skipped_tensor(self, other: "DeviceCounters") -> None:
        if other._values[Status.SKIPPED_TENSOR]:
            other._values[Status.SKIPPED_TENSOR], self._values[Status.SKIPPED_TENSOR] = 0, 1

    def has_flags(self) -> bool:
        return any(self._flags)

    def report(self, inputs: StepInputs, paused: Sequence[bool]) -> None:
        status = self._values
        if status[Status.FAULTS]:
            status[Status.FAULTS] = 0
            faults = zip(self.names, status[len(Status) :], strict=True)
            self._warn_of({name for name, count in faults if count} - self._warned)
        if status[Status.SKIPPED_TENSOR] and not is_capturing():
            status[Status.SKIPPED_TENSOR] = 0
            self._report_tensors(inputs)
        if status[Status.OUT_OF_STEP]:
            status[Status.OUT_OF_STEP] = 0
            raise _out_of_step()
        if status[Status.CONSECUTIVE_SKIPS] >= MOST_SKIPS:
            self._reset_consecutive_skips()
            raise self._stopped(paused)

    def _report_tensors(self, inputs: StepInputs) -> None:
        """For `clip_spikes`. The state is read only now and then, since that waits for the GPU."""
        self._tensor_reports += 1
        if self._tensor_reports % _REPORT_EVERY != 1:
            return
        states = [inputs.state.get(param, {}) for param in inputs.params]
        skipped = [at for at, entries in enumerate(states) if entries.get(spikes.SKIPS)]
        stuck = [at for at in skipped if states[at][spikes.FACTOR] <= -MOST_SKIPS]
        if stuck and len(self.names) == 1:
            raise RuntimeError(
                f"the gradient of {inputs.label(stuck[0])} has not been finite for {MOST_SKIPS} "
                "steps in a row. torch.autograd.detect_anomaly() finds the cause."
            )
        if skipped and self._tensor_reports == 1:
            warnings.warn(
                f"the gradient of {inputs.label(skipped[0])} is not finite, so that tensor was "
                "skipped. `skipped_steps` counts these.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _warn_of(self, names: set[str]) -> None:
        if names:
            self._warned |= names
            whose = f" of {', '.join(map(repr, sorted(names)))}" if any(names) else ""
            warnings.warn(
                f"the gradient norm{whose} is not finite, so the step was skipped. `skipped_steps` "
                "counts these; torch.autograd.detect_anomaly() finds their cause.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _stopped(self, paused: Sequence[bool]) -> RuntimeError:
        norms = self.norms(torch.float64)
        live = [at for at in range(len(norms)) if not (paused and paused[at])]
        finite, positive = norms.isfinite().tolist(), (norms > 0).tolist()
        if any(finite[at] and positive[at] for at in live):
            return overflow_error([self.names[at] for at in live if not finite[at]])
        return RuntimeError(
            f"{MOST_SKIPS} steps in a row were skipped because the gradient norm was not "
            "finite, so nothing is training. torch.autograd.detect_anomaly() finds the cause."
        )
