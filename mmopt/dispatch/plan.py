"""Deals a survey's buckets out to lanes."""

from typing import Any

import torch
from torch import Tensor

from ..plan import scan
from ..plan.block import Block, is_host
from ..plan.layout import ReportRow, Watch
from ..plan.state import STORAGE_DEFAULTS
from ..plan.survey import Bucket, Survey
from ..plan.tables import Tables
from ..rules.definition import Rule
from ..rules.trace import Option, trace
from . import native
from .choice import assign
from .eager.stages import EagerStages, control_device
from .lane import Lane, Stages
from .triton import TritonStages

_SWITCHES = (*STORAGE_DEFAULTS, "differentiable", "share", "model_name")


def options_of(rule: Rule, scales_rates: bool) -> tuple[Option, ...]:
    """A group's row. Only a population's groups have `lr_factor`."""
    one = Option(None, missing=1.0)
    lr = one if rule.rateless else Option("lr", missing=None if rule.options.get("lr") else 1.0)
    return lr, Option("lr_factor") if scales_rates else one, *trace(rule).options


def scanner_type() -> Any:
    return (native.load("cpu")[0] or scan).Scanner


class Plan:
    """All that can be kept from step to step, and the scanner that tells when it no longer can."""

    scanner: Any

    def __init__(self, survey: Survey, backend: str, options: tuple[Option, ...]) -> None:
        self._options = options
        weights = survey.coupling.weights
        self.positions = len(survey.params)
        self.block = Block(weights, len(survey.groups) * len(options), self.positions)
        devices = dict.fromkeys(bucket.device for bucket in survey.buckets)
        chosen = assign(backend, survey.rule, devices)

        dealt: dict[tuple[Any, ...], list[Bucket]] = {}
        self.backend_of_group: dict[int, set[str]] = {}
        for bucket in survey.buckets:
            name = chosen[bucket.device] if bucket.fusable else "torch"
            key = (name, bucket.device, bucket.sharding, bucket.remote is not None)
            dealt.setdefault(key, []).append(bucket)
            for member in bucket.members:
                self.backend_of_group.setdefault(member.group, set()).add(name)
                if name != "torch":
                    coupled = Watch.COUPLED if len(bucket.members) > 1 else 0
                    survey.watch[member.position] |= Watch.FUSED | coupled

        self.lanes: list[Lane] = []
        reports = [torch.zeros(len(weights), len(ReportRow), dtype=torch.float64, device="cpu")]
        for (name, device, *_), buckets in dealt.items():
            home = control_device(device) if name == "torch" else device
            reports.append(torch.zeros_like(reports[0], device=home))
            self.lanes.append(self._lane(name, survey, buckets, reports[-1]))
        self.report = reports[min(1, len(self.lanes))]
        self.on_host = any(is_host(lane.squares.device) for lane in self.lanes)
        self.has_seam = len(self.lanes) > 1 or any(lane.sharding for lane in self.lanes)

    def _lane(self, backend: str, survey: Survey, buckets: list[Bucket], report: Tensor) -> Lane:
        sharding = buckets[0].sharding
        if backend == "torch":
            eager = EagerStages(survey, buckets, self.block, report)
            return Lane(eager, sharding, eager.squares, eager.sums, eager.positions)
        tables = Tables(survey, buckets, self.block, report)
        stages: Stages = (
            TritonStages(survey.rule, tables)
            if backend == "triton"
            else native.NativeStages(backend, survey.rule, tables)
        )
        arrays = tables.arrays
        return Lane(stages, sharding, arrays["squares"], arrays["sums"], tables.positions)

    def watch(self, survey: Survey) -> None:
        """Records the groups and state as they now are."""
        start = self.block.host.data_ptr()
        terms = scan.Terms(
            options=self._options,
            switches=(*survey.rule.switches, *_SWITCHES),
            watch=bytes(survey.watch),
            options_address=start + 8 * self.block.options_at,
            grads_address=start + 8 * self.block.grads_at,
            writes_grad=trace(survey.rule).grad is not None,
        )
        self.scanner = scanner_type()(terms, survey.groups, survey.state)
