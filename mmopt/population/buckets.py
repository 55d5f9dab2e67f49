"""Which tensors are peers, in this process and across ranks."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..plan.survey import Coupling, Peers, Remote
from ..plan.tensors import Groups, working_dtype

Name: TypeAlias = tuple[str, str]
"""A model's name and a parameter's."""
Offer: TypeAlias = Mapping[Hashable, list[tuple[Name, bool]]]
"""One rank's buckets, by key: each member, and whether it is 64-bit."""


@dataclass
class BucketMap:
    keys: dict[str, dict[str, Hashable]]
    """By local model and parameter name, so that tensors may be swapped for others."""
    process_group: Any = None
    spanning: dict[Hashable, tuple[Remote, list[Name]]] = field(default_factory=dict)
    """The buckets with members on several ranks, in an order common to all."""

    def _members(self, groups: Groups) -> Iterator[tuple[Hashable, int, Name, Tensor]]:
        first = 0
        for group in groups:
            model = group["model_name"]
            if group["share"] and model in self.keys:
                pairs = zip(group["param_names"], group["params"], strict=True)
                for position, (name, param) in enumerate(pairs, first):
                    if name in self.keys[model]:
                        yield self.keys[model][name], position, (model, name), param
            first += len(group["params"])

    def offer(self, groups: Groups) -> Offer:
        buckets = defaultdict(list)
        for key, _, name, param in self._members(groups):
            buckets[key].append((name, working_dtype(param.dtype) == torch.float64))
        return buckets

    def join(self, ranks: list[Offer]) -> None:
        offers = defaultdict(list)
        for theirs in ranks:
            for key, members in theirs.items():
                offers[key].append(members)
        for key, by_rank in offers.items():
            if len(by_rank) > 1:
                names, wide = zip(
                    *(member for members in by_rank for member in members), strict=True
                )
                _, shape, is_complex = key  # type: ignore[misc]
                real_shape = (*shape, 2) if is_complex else shape  # type: ignore[has-type]
                dtype = torch.float64 if any(wide) else torch.float32
                self.spanning[key] = Remote(real_shape, dtype), list(names)

    def buckets(self, groups: Groups) -> list[tuple[Peers, list[Name]]]:
        """Those with two or more members, and the members' names on all ranks."""
        found: dict[Hashable, list[tuple[int, Name]]] = {key: [] for key in self.spanning}
        for key, position, name, param in self._members(groups):
            # Shapes are those of today: a layer may have been resized since the keys were made.
            live = (key[0], tuple(param.shape), param.is_complex())  # type: ignore[index]
            found.setdefault(live, []).append((position, name))
        buckets = []
        for key, members in found.items():
            remote, names = self.spanning.get(key, (None, [name for _, name in members]))
            if len(names) > 1:
                buckets.append((Peers([position for position, _ in members], remote), names))
        return buckets

    def coupling(self, groups: Groups, weights: Mapping[str, float], spans: bool) -> Coupling:
        """Tensors of no model are clipped as one more. `spans` includes the other ranks."""
        index = {model: number for number, model in enumerate(self.keys)}
        peers = [peers for peers, _ in self.buckets(groups) if spans or not peers.remote]
        return Coupling(
            weights=[*(weights[model] for model in self.keys), 0.0],
            model_of_group=[index.get(group["model_name"], len(index)) for group in groups],
            peers=peers,
            seeds=[
                zlib.crc32(f"{group['model_name']}.{name}".encode())
                for group in groups
                for name in group["param_names"]
            ],
            process_group=self.process_group,
        )
