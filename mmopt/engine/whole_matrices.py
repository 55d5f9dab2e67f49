"""Puts sharded matrices together for the length of a call, and deals the result out again."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..plan.tensors import Sharding, sharding

InPlace = Callable[[Tensor], None]


class Shards(NamedTuple):
    """How tensors of one shape lie across ranks."""

    sharding: Sharding
    placements: tuple[Any, ...]
    shape: tuple[int, ...]

    @staticmethod
    def of(param: Any) -> "Shards | None":
        split = sharding(param)
        return split and Shards(split, param.placements, tuple(param.shape))

    @property
    def axis(self) -> int | None:
        """The one axis that is cut, if it is cut once and plainly, as FSDP2 does."""
        how = self.placements[self.sharding.dims[0]]
        is_plain = len(self.sharding.dims) == 1 and type(how).__name__ == "Shard"
        return how.dim % len(self.shape) if is_plain else None

    @property
    def owners(self) -> int:
        """How many ranks share out the work."""
        return 1 if self.axis is None else self.sharding.mesh.size(self.sharding.dims[0])

    def apply(self, call: InPlace, parts: Tensor, first_owner: int) -> None:
        """Runs `call` on whole tensors. `parts` stacks this rank's part of each."""
        moved = parts.to(self.sharding.mesh.device_type) if parts.is_cpu else parts  # if offloaded
        if self.axis is None:
            for part in moved:
                self._on_every_rank(call, part)
        else:
            self._on_owners(call, moved, self.axis, first_owner)
        if moved is not parts:
            parts.copy_(moved)

    def _on_owners(self, call: InPlace, parts: Tensor, axis: int, first_owner: int) -> None:
        group, ranks = self.sharding.mesh.get_group(self.sharding.dims[0]), range(self.owners)
        each, more = divmod(len(parts), len(ranks))
        counts = [each + ((rank - first_owner) % len(ranks) < more) for rank in ranks]
        mine, length = counts[group.rank()], self.shape[axis]
        longest = -(-length // len(ranks))
        lengths = [max(0, min(longest, length - rank * longest)) for rank in ranks]
        shapes = [(mine, *self.shape[:axis], n, *self.shape[axis + 1 :]) for n in lengths]
        held = [count * math.prod(parts.shape[1:]) for count in counts]
        owned = list(map(math.prod, shapes))

        message = parts.new_empty(sum(owned))
        dist.all_to_all_single(message, parts.view(-1), owned, held, group=group)
        pieces = list(map(Tensor.view, message.split(owned), shapes))
        call(whole := torch.cat(pieces, axis + 1))
        for piece, result in zip(pieces, whole.split(lengths, axis + 1), strict=True):
            piece.copy_(result)
        dist.all_to_all_single(parts.view(-1), message, held, owned, group=group)

    def _on_every_rank(self, call: InPlace, part: Tensor) -> None:
        """Only DTensor knows where each element lies under a mesh of several dimensions."""
        from torch.distributed.tensor import DTensor, distribute_tensor

        mesh, strides = self.sharding.mesh, torch.empty(self.shape, device="meta").stride()
        sharded = DTensor.from_local(
            part, mesh, self.placements, shape=torch.Size(self.shape), stride=strides
        )
        call(whole := sharded.full_tensor().contiguous())
        part.copy_(distribute_tensor(whole, mesh, self.placements, src_data_rank=None).to_local())
