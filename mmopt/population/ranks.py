"""What the ranks of a spread population tell each other, and must agree on."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .buckets import Offer

T = TypeVar("T")


def gather(work: Callable[[], T], process_group: Any) -> list[T]:
    """Each rank's result. If `work` raises on one rank it raises on all, so that none waits."""
    if process_group is None:
        return [work()]
    mine: T | Exception
    try:
        mine = work()
    except Exception as error:
        mine = error
    results: list[Any] = [None] * torch.distributed.get_world_size(process_group)
    torch.distributed.all_gather_object(results, mine, group=process_group)
    if isinstance(mine, Exception):
        raise mine
    for rank, theirs in enumerate(results):
        if isinstance(theirs, Exception):
            raise ValueError(f"rank {rank} failed: {theirs}") from theirs
    return results


def all_names(by_rank: list[list[str]]) -> list[str]:
    owners: dict[str, int] = {}
    for rank, names in enumerate(by_rank):
        for name in names:
            if owners.setdefault(name, rank) != rank:
                raise ValueError(
                    f"ranks {owners[name]} and {rank} both name a model {name!r}: rename one"
                )
    return list(owners)


class Introduction(NamedTuple):
    """What a rank tells the others when its optimizer is made."""

    options: Mapping[str, Any]
    by_model: Mapping[str, Mapping[str, float | None]]
    """The arguments that map names to numbers. A rank may give any part of each."""
    globs: list[str]
    unmatched: set[str]
    buckets: Offer


def agree(ranks: list[Introduction]) -> dict[str, dict[str, Any]]:
    """The union of their `by_model`. Raises if the ranks do not fit together."""
    merged: dict[str, dict[str, Any]] = {}
    for rank, theirs in enumerate(ranks):
        for option in {**ranks[0].options, **theirs.options}:
            first, other = (_comparable(each.options.get(option)) for each in (ranks[0], theirs))
            if first != other:
                raise ValueError(
                    f"ranks disagree on {option}: {first} on rank 0, {other} on rank {rank}. Pass "
                    "the same options everywhere; overrides can set one model's apart."
                )
        for argument, values in theirs.by_model.items():
            known = merged.setdefault(argument, {})
            for name, value in values.items():
                if known.setdefault(name, value) != value:
                    raise ValueError(
                        f"ranks disagree on {argument}[{name!r}]: {known[name]} and {value}"
                    )
    matched = {glob for theirs in ranks for glob in theirs.globs if glob not in theirs.unmatched}
    if idle := [glob for theirs in ranks for glob in theirs.globs if glob not in matched]:
        raise ValueError(
            f"overrides: {idle[0]!r} matches no 'model.parameter' name. Case matters, and a tensor "
            "that several models hold takes only globs that fit them all, as '*.trunk.*' does"
        )
    return merged


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    return value.item() if isinstance(value, Tensor) else value
