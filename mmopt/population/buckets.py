"""Which tensors are peers, in this process and across ranks."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..optim.options import check_choice
from ..plan.structure import Peers, Remote
from ..plan.tensors import Groups, memory_order, real, working_dtype
from ..rules.definition import Group, Rule
from ..rules.muon import muon
from ..rules.trace import trace
from .groups import Name
from .members import WRAPPERS, listed, named_parameters, shortened
from .ranks import failing_together, gather
from .settings import Settings

Matcher: TypeAlias = Callable[[str, str, Tensor], Hashable | None]

_FAMILIES = ("bert", "gpt", "transformer")
_ROLES = {
    **dict.fromkeys(("query", "key", "value"), "attention"),
    **dict.fromkeys(("dense", "fc", "ffn"), "ffn"),
    **{role: role for role in ("embedding", "norm", "bias")},
}


class Buckets:
    """A bucket is the tensors with one key and one shape."""

    def __init__(self, match: str | Matcher, models: Mapping[str, Any]) -> None:
        if not callable(match):
            check_choice("match", match, ("name", "role"))
        self.match: str | Matcher | None = match
        self.keys = {name: self.keys_of(name, model) for name, model in models.items()}
        """By model and parameter name, since a wrapper may swap the groups' tensors for others."""
        self._spanning: dict[Hashable, tuple[Remote, list[Name]]] = {}
        """The buckets with members on several ranks, in an order common to all."""
        self._checked: frozenset[str] = frozenset()

    def __deepcopy__(self, memo: Any) -> "Buckets":
        copy = object.__new__(Buckets)
        vars(copy).update(vars(self), keys=dict(self.keys))
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """An optimizer pickles even if `match` is a lambda. Only `add_model` needs it again."""
        try:
            pickle.dumps(self.match)
        except (pickle.PicklingError, AttributeError, TypeError):
            return vars(self) | {"match": None}
        return vars(self)

    def keys_of(self, model_name: str, model: Any) -> dict[str, Hashable]:
        if self.match is None:
            raise RuntimeError("`match` was lost in pickling: define it at a module's top level")
        named = dict(named_parameters(model_name, model))
        keys: list[Any]
        if callable(self.match):
            keys = [self.match(model_name, name, param) for name, param in named.items()]
        elif self.match == "role":
            keys = list(map(_role, named))
        else:
            prefix = _base_prefix(model)
            keys = shortened(named, lambda name: name.removeprefix(prefix))
        return {name: key for name, key in zip(named, keys, strict=True) if key is not None}

    def _members(self, groups: Groups) -> Iterator[tuple[Hashable, int, Name, Tensor]]:
        first = 0
        for group in groups:
            model = group["model_name"]
            keys = self.keys.get(model, {}) if group["share"] else {}
            pairs = zip(group["param_names"], group["params"], strict=True)
            for position, (name, param) in enumerate(pairs, first):
                if name in keys:
                    key = keys[name], tuple(param.shape), param.is_complex()
                    yield key, position, (model, name), param
            first += len(group["params"])

    def join_ranks(
        self, groups: Groups, rule_of: Callable[[Group], Rule], process_group: Any
    ) -> None:
        """Finds the buckets that span ranks, and the form in which each is sent."""
        rules = [rule_of(group) for group in groups for _ in group["params"]]
        own = []
        with failing_together(process_group):
            for key, position, name, param in self._members(groups):
                rule, values = rules[position], real(param)
                whole = bool(rule.whole or rule is muon or trace(rule).sums)
                shape, dtype = tuple(values.shape), working_dtype(param.dtype)
                own.append((key, name, Remote(shape, dtype, memory_order(values), whole)))
        buckets = defaultdict(list)
        for rank, theirs in enumerate(gather(own, process_group)):
            for key, name, remote in theirs:
                buckets[key].append((rank, name, remote))
        for key, members in buckets.items():
            ranks, names, remotes = zip(*members, strict=True)
            if len(set(ranks)) > 1:
                widest = max((remote.dtype for remote in remotes), key=lambda dtype: dtype.itemsize)
                whole = any(remote.whole for remote in remotes)
                self._spanning[key] = remotes[0]._replace(dtype=widest, whole=whole), list(names)

    def _found(self, groups: Groups) -> Iterator[tuple[Peers, list[Name]]]:
        found: dict[Hashable, list[tuple[int, Name]]] = {key: [] for key in self._spanning}
        for key, position, name, _ in self._members(groups):
            found.setdefault(key, []).append((position, name))
        for key, members in found.items():
            remote, names = self._spanning.get(key, (None, [name for _, name in members]))
            if len(names) > 1:
                yield Peers([position for position, _ in members], remote), names

    def peers(self, groups: Groups) -> list[Peers]:
        """The buckets that have two or more members."""
        return [peers for peers, _ in self._found(groups)]

    def names(self, groups: Groups) -> list[list[Name]]:
        """Their members' names, on all ranks."""
        return [list(names) for _, names in self._found(groups)]

    def warn(self, groups: Groups, settings: Settings) -> None:
        """Of coupling that does nothing, or harm. Each check is made when it first applies."""
        syncs = settings.sync_frequency is not None and settings.sync_ratio > 0
        couples = (syncs or settings.sharing_ratio > 0) and len(settings.model_weights) > 1
        if couples and "loners" not in self._checked:
            self._checked |= {"loners"}
            coupled = {model for bucket in self.names(groups) for model, _ in bucket}
            if loners := [name for name in self.keys if name not in coupled]:
                warnings.warn(
                    f"the models {listed(loners)} are in no bucket, so they train as if alone: "
                    "none of their parameters has the key and shape of another. See `match`.",
                    stacklevel=3,
                )
        if syncs and self.match == "role" and "role" not in self._checked:
            self._checked |= {"role"}
            warnings.warn(
                "sync is on, and match='role' averages unlike layers, which erases what pretrained "
                "models know. Sync by name suits models that start from one checkpoint.",
                stacklevel=3,
            )


def _base_prefix(model: Any) -> str:
    """What a transformers model with a head puts before the names of its base."""
    while isinstance(model, nn.Module):
        if prefix := getattr(model, "base_model_prefix", None):
            return f"{prefix}."
        model = next((child for name, child in model.named_children() if name in WRAPPERS), None)
    return ""


def _role(name: str) -> Hashable:
    family = next((family for family in _FAMILIES if family in name), "unknown")
    roles = (role for part, role in _ROLES.items() if part in name)
    return family, next(roles, name.rpartition(".")[2])
