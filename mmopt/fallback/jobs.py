"""Cuts large buckets into pieces that stay in cache, and stacks small ones to save calls."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from ..plan.storage import AVERAGE, COUNT
from ..plan.tensors import is_dense, is_plain, is_plain_type, same_layout
from .bundle import Bundle, Piece, piece_size, pieces
from .member import Member

_STACKED = 16
"""Tensors are stacked if this many fit in a piece. Beyond that the copies cost more than calls."""


class Job(NamedTuple):
    """The members of one bucket, or of several buckets that are alike."""

    bundles: list[Bundle]
    received: Tensor | None = None
    """The target that the ranks have pooled for it, in its shape."""

    def can_cut(self) -> bool:
        """Whether its tensors are large, and a run of memory holds the same elements in each."""
        param = self.bundles[0].param
        if param.numel() <= piece_size(param.device) or not is_dense(param):
            return False
        if any(each.first.launch_class.rule.whole or each.differentiable for each in self.bundles):
            return False
        values = [self.received, *(v for each in self.bundles for v in each.first.tensors.values())]
        arrays = (each for each in values if isinstance(each, Tensor) and each.shape == param.shape)
        return all(is_plain(array) and same_layout(param, array) for array in arrays)

    def pieces(self) -> Sequence[Piece]:
        param = self.bundles[0].param
        return pieces(0, param.numel(), param.device) if self.can_cut() else [None]


def jobs_of(buckets: Sequence[list[Member]]) -> Iterator[Job]:
    alike = defaultdict(list)
    for members in buckets:
        alike[tuple([_likeness(member, len(members) > 1) for member in members])].append(members)
    for keys, same in alike.items():
        if len(same) == len(keys) == 1:
            yield Job([Bundle(same[0])])
            continue
        peers = defaultdict(list)
        for index, key in enumerate(keys):
            peers[key].append(index)
        param = same[0][0].tensors["param"]
        # A stack is a copy, so half a piece of it fills the cache.
        most = max(1, piece_size(param.device) // 2 // max(1, len(keys) * param.numel()))
        for some in (same[start : start + most] for start in range(0, len(same), most)):
            if _overlap(some):
                yield from (Job([Bundle([member]) for member in members]) for members in some)
            else:
                stacks = ([b[index] for index in each for b in some] for each in peers.values())
                yield Job([Bundle(members, len(some)) for members in stacks])


def _likeness(member: Member, has_peers: bool) -> Hashable:
    """Equal for members that can be stacked."""
    kind, tensors, settings = member.launch_class, member.tensors, member.option_set.settings
    param, grad, rule, storage = tensors["param"], tensors["grad"], kind.rule, kind.storage
    if (
        not 0 < param.numel() * _STACKED <= piece_size(kind.device)
        or not (is_plain_type(param.__class__) and param.is_contiguous())
        or (
            storage.coded
            or storage.clips_spikes
            or rule.waits
            or member.option_set.options.get("differentiable")
        )
        or (not settings.on_host and (storage.noise or rule.whole))
    ):
        return member.position
    has = member.trainable, grad is not None and grad.dtype, storage.master_key in tensors
    count = tensors[COUNT].item() if rule.whole and COUNT in tensors else None
    # Peers have options of their own. Numbers may differ within a stack where the host has them.
    options = settings.flags if has_peers and settings.on_host and not rule.whole else id(settings)
    return id(kind), param.shape, has, AVERAGE in tensors, count, options


def _overlap(buckets: Sequence[list[Member]]) -> bool:
    """Parameters that may share memory must be updated in turn, where they lie."""
    params = [member.tensors["param"] for members in buckets for member in members]
    try:
        starts, size = sorted(map(Tensor.data_ptr, params)), max(param.nbytes for param in params)
    except RuntimeError:  # A subclass that wraps other tensors has no address.
        return True
    return any(second - first < size for first, second in pairwise(starts))
