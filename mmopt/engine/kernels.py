"""The tables and launches of the three backends that have kernels."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..codegen.traits import traits_of
from ..plan import layout
from ..plan.interface import Buckets, Launch, Stage, Wave
from ..plan.layout import BLOCK, CHUNK, FORMAT_SHIFT, TILE, MemberRow, Role, TensorRow, Variant
from ..plan.plan import Indices, LaunchClass, Plan
from ..plan.tensors import FORMATS
from ..plan.workspace import Workspace
from ..rules.definition import Rule
from ..rules.policy import traced_policy
from ..rules.stages import identity
from ..rules.tuned import TUNED

MOST_TILES = 2**31 - 1
"""A GPU grid's limit: 4.4e12 elements on one device."""
LINE = 128
"""Bytes in a line of a GPU's cache."""
_NO_FIELDS = dict.fromkeys((column.name.lower() for column in layout.Launch), 0)
_VARIANTS = {
    (torch.float32, torch.float32, False, False): Variant.FLOAT32,
    (torch.bfloat16, torch.bfloat16, False, False): Variant.BFLOAT16,
    (torch.bfloat16, torch.bfloat16, True, False): Variant.BFLOAT16_MASTER,
    (torch.float32, torch.float32, False, True): Variant.FLOAT32_INT8,
    (torch.bfloat16, torch.bfloat16, False, True): Variant.BFLOAT16_INT8,
}


class Context(NamedTuple):
    """For a backend that compiles as it goes."""

    workspace: Workspace
    classes: list[LaunchClass]
    mixed_grads: bool
    tiles: Tensor | None = None
    tasks: Tensor | None = None
    buffer_formats: int = 0
    """A bit for each format that occurs."""


MakeLauncher: TypeAlias = Callable[[Rule, dict[str, int], Context], Any]


def variant_of(launch_class: LaunchClass, rule: Rule) -> Variant:
    """The best kernel that `rule` can have for these tensors, if gradients are as their weights."""
    storage = launch_class.storage
    coded = bool(storage.coded) and rule is launch_class.rule
    key = storage.dtype, storage.state_dtype, bool(storage.master_key), coded
    variant = _VARIANTS.get(key, Variant.ANY)
    rounds_as_built = storage.stochastic or storage.dtype == torch.float32
    all_coded = len(storage.coded) == len(rule.slots)  # The 8-bit variants assume that.
    is_built = variant <= Variant.BFLOAT16 or (rule in TUNED.values() and (all_coded or not coded))
    return variant if is_built and rounds_as_built else Variant.ANY


def span_of(members: int, backend: str, needs_blocks: bool, itemsize: int) -> int:
    """Elements to take from each member at a time, if its weights have `itemsize` bytes."""
    if backend == "cpu":
        # So that sync finds them all in L2. On Zen 5 this gains a tenth at 64 members and a quarter
        # at 200; below 512 the prefetcher loses more.
        return TILE if members <= 16 else TILE // 2 if members <= 32 else TILE // 4
    # A CUDA thread holds four members, and a Triton program all of them.
    groups = -(-members // 4) if backend == "cuda" else members
    least = BLOCK if needs_blocks else 64 if backend == "cuda" else LINE // itemsize
    return max(TILE >> (groups - 1).bit_length(), least)


def _tiles(owners: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """The rows of `TileRow`, each as one word, and where each owner's begin."""
    ends = counts.cumsum()
    starts = ends - counts
    if len(ends) and ends[-1] > MOST_TILES:
        raise ValueError("there are more elements on one device than a step can launch")
    tiles = ((owners << 32) - starts).repeat(counts)
    tiles += np.arange(len(tiles))
    return tiles, starts


class KernelPartition:
    def __init__(
        self,
        backend: str,
        make_launcher: MakeLauncher,
        plan: Plan,
        workspace: Workspace,
        status: Tensor,
        mixed_grads: bool,
    ) -> None:
        self.backend, self.plan, self.workspace = backend, plan, workspace
        self.mixed_grads, self._make_launcher = mixed_grads, make_launcher
        models, args = len(workspace.models), workspace.args.data_ptr()
        self.squares = workspace.scratch(models)
        self.totals = workspace.scratch(len(traced_policy().terms))
        self._norm_fields: dict[str, int] = {}
        self._fields = _NO_FIELDS | {name: args + 8 * at for name, at in plan.args.offsets.items()}
        self._fields |= {
            "device": workspace.device.index or 0,
            "row_words": plan.args.rows.shape[1],
            "models": workspace.models.data_ptr(),
            "model_count": models,
            "totals": self.totals.data_ptr(),
            "status": status.data_ptr(),
        }

    def classes_of(self, positions: Indices) -> list[LaunchClass]:
        classes = self.plan.classes
        return (
            classes
            if len(classes) == 1
            else [classes[i] for i in np.unique(self.plan.class_of[positions])]
        )

    def launcher(
        self, rule: Rule, fields: dict[str, int], classes: list[LaunchClass], *tables: Any
    ) -> Any:
        context = Context(self.workspace, classes, self.mixed_grads, *tables)
        return self._make_launcher(rule, self._fields | fields, context)

    def sumsq(self, positions: Indices) -> list[Launch]:
        rows, space, models = self.plan.args.rows, self.workspace, len(self.squares)
        # Chunks lie model by model, so that each norm is the sum of one segment.
        positions = positions[rows[positions, TensorRow.MODEL].argsort(kind="stable")]
        sizes = rows[positions, TensorRow.NUMEL]
        chunks, starts = _tiles(positions, (sizes + CHUNK - 1) // CHUNK)
        firsts = rows[positions, TensorRow.MODEL].searchsorted(np.arange(models + 1))
        self._norm_fields = {
            "partials": space.scratch(len(chunks)).data_ptr(),
            "offsets": space.upload(np.append(starts, len(chunks))[firsts]).data_ptr(),
            "sums": self.squares.data_ptr(),
            "sum_count": models,
        }
        classes, table = self.classes_of(positions), space.upload(chunks)
        dtypes = {each.storage.dtype for each in classes}
        variant = {torch.float32: Variant.FLOAT32, torch.bfloat16: Variant.BFLOAT16}.get(
            dtypes.pop()
        )
        fields = {
            "tiles": table.data_ptr(),
            "tile_count": len(chunks),
            "elements": int(sizes.sum()),
            "variant": Variant.ANY if variant is None or dtypes or self.mixed_grads else variant,
        }
        return [self.launcher(identity, self._norm_fields | fields, classes, table).sumsq]

    def decide(self, phases: int) -> list[Launch]:
        return [partial(self.launcher(identity, self._norm_fields, []).decide, int(phases))]

    def work(self, stage: Stage, buckets: Buckets) -> "KernelWork":
        return KernelWork(self, stage, buckets)


class KernelWork:
    def __init__(self, partition: KernelPartition, stage: Stage, buckets: Buckets) -> None:
        space, size = partition.workspace, buckets.positions.shape[1]
        self._partition, self._stream = partition, buckets.stream
        self.positions = positions = buckets.positions.ravel()
        self._classes = classes = partition.classes_of(positions)
        self._rule = rule = stage.rule or classes[0].rule
        traits = traits_of(rule)
        coded = any(each.storage.coded for each in classes)
        narrow = min(each.storage.dtype.itemsize for each in classes)
        # A sum is taken over a whole block, so such rules have their members in turn.
        self._span = span = TILE if traits.sums else span_of(size, partition.backend, coded, narrow)
        sizes = partition.plan.args.rows[buckets.positions[:, 0], TensorRow.NUMEL]
        counts = (sizes + span - 1) // span
        tiles, _ = _tiles(np.arange(0, len(positions), size), counts)

        members = np.zeros((len(positions), len(MemberRow)), np.int64)
        members[:, MemberRow.ROW] = positions
        if buckets.stream is not None:
            members[:, MemberRow.STREAM_OFFSET :] = buckets.stream.repeat(size, 0)
        variants = {variant_of(each, rule) for each in classes}
        self._buffer_formats = 0
        if buckets.buffers is not None:
            forms = [FORMATS[buffer.dtype] for buffer in buckets.buffers]
            addresses = [buffer.data_ptr() for buffer in buckets.buffers]
            members[:, MemberRow.BUFFER] = np.array(forms) << FORMAT_SHIFT | addresses
            self._buffer_formats = sum({1 << form for form in forms})
            variants |= {Variant.ANY if form else Variant.FLOAT32 for form in set(forms)}
        reads_grads = traits.reads_grad or stage.roles & Role.SHARES
        mixed = len(variants) > 1 or (partition.mixed_grads and reads_grads)

        self.sums = space.scratch(len(positions) * traits.sums).view(len(positions), traits.sums)
        self._fields = {"sums": self.sums.data_ptr(), "sum_count": self.sums.numel()}
        if traits.sums:
            offsets = np.append(0, counts.repeat(size * traits.sums).cumsum())
            members[:, MemberRow.FIRST_PARTIAL] = offsets[: -1 : traits.sums]
            self._fields["partials"] = space.scratch(offsets[-1]).zero_().data_ptr()
            self._fields["offsets"] = space.upload(offsets).data_ptr()
        words = layout.task_words(traits.slots, traits.coefs)
        self._tiles, self._tasks = (
            space.upload(tiles),
            space.scratch(len(members) * words, torch.int64),
        )
        self._fields |= {
            "members": space.upload(members).data_ptr(),
            "member_count": len(members),
            "tasks": self._tasks.data_ptr(),
            "bucket_size": size,
            "span": span,
            "elements": int(sizes.sum()) * size,
            "variant": Variant.ANY if mixed else variants.pop(),
            **{name: getattr(stage, name) for name in Stage._fields[1:]},
        }
        self._counts = counts
        self._bind()

    def _bind(self) -> None:
        fields = self._fields | {"tiles": self._tiles.data_ptr(), "tile_count": len(self._tiles)}
        self._launcher = self._partition.launcher(
            self._rule, fields, self._classes, self._tiles, self._tasks, self._buffer_formats
        )

    def within(self, wave: Wave) -> "KernelWork":
        assert self._stream is not None
        offsets, size = self._stream[:, 0], self._fields["bucket_size"]
        first, end = offsets.searchsorted([wave.begin, wave.end]).tolist()
        tiles = [
            int(((edge - offsets + self._span - 1) // self._span).clip(0, self._counts).sum())
            for edge in (wave.begin, wave.end)
        ]
        part = copy(self)
        part._tiles = self._tiles[tiles[0] : tiles[1]]
        part._fields = self._fields | {
            "first_member": first * size,
            "member_count": (end - first) * size,
            "elements": (wave.end - wave.begin) * size,
            "pool": wave.sums.data_ptr() - 4 * wave.begin,
            "pool_totals": wave.totals.data_ptr() - 8 * wave.first_bucket,
            "pool_plane": 4 * wave.sums.stride(0),
        }
        part._bind()
        return part

    def _prepare(self, commit: bool) -> list[Launch]:
        return [partial(self._launcher.prepare, commit)] if self._fields["member_count"] else []

    def measure(self) -> list[Launch]:
        return [*self._prepare(False), self._launcher.measure, self._launcher.add_partials]

    def pool(self, weights: bool) -> list[Launch]:
        launches: list[Launch] = [partial(self._launcher.pool, weights)] if len(self._tiles) else []
        return self._prepare(False) + launches

    def update(self) -> list[Launch]:
        writes = len(self._tiles) and not self._fields["roles"] & Role.FINDS_SPIKES
        return self._prepare(True) + ([self._launcher.update] if writes else [])
