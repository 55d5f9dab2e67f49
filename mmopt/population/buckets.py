"""Which tensors are peers, in this process and across ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

from ..plan.structure import Peers, Remote
from ..plan.tensors import Groups, memory_order, real, working_dtype
from ..rules.definition import Group, Rule
from ..rules.trace import trace

Name: TypeAlias = tuple[str, str]
"""A model's name and a parameter's."""
Offer: TypeAlias = Mapping[Hashable, list[tuple[Name, Remote]]]
"""One rank's buckets, by key: each member, and how it would travel by itself."""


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

    def offer(self, groups: Groups, rule_of: Callable[[Group], Rule]) -> Offer:
        rules = [rule_of(group) for group in groups for _ in group["params"]]
        buckets = defaultdict(list)
        for key, position, name, param in self._members(groups):
            rule = rules[position]
            whole = bool(rule.whole or rule.applied_by or trace(rule).sums)
            pairs, dtype = real(param), working_dtype(param.dtype)
            buckets[key].append(
                (name, Remote(tuple(pairs.shape), dtype, memory_order(pairs), whole))
            )
        return buckets

    def join(self, ranks: list[Offer]) -> None:
        offers = defaultdict(list)
        for theirs in ranks:
            for key, members in theirs.items():
                offers[key].append(members)
        for key, by_rank in offers.items():
            if len(by_rank) > 1:
                names, remotes = zip(*(member for each in by_rank for member in each), strict=True)
                widest = max((remote.dtype for remote in remotes), key=lambda dtype: dtype.itemsize)
                whole = any(remote.whole for remote in remotes)
                self.spanning[key] = remotes[0]._replace(dtype=widest, whole=whole), list(names)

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
