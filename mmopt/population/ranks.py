"""What the ranks of a spread population tell each other. With no group there is only one rank."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def gather(value: T, process_group: Any) -> list[T]:
    if process_group is None:
        return [value]
    values = [value] * torch.distributed.get_world_size(process_group)
    torch.distributed.all_gather_object(values, value, group=process_group)
    return values


@contextmanager
def failing_together(process_group: Any) -> Iterator[None]:
    """If the block raises on one rank it raises on all, so that none waits for the others."""
    try:
        yield
    except Exception as error:
        gather(str(error), process_group)
        raise
    for rank, message in enumerate(gather(None, process_group)):
        if message is not None:
            raise ValueError(f"rank {rank} failed: {message}")


def all_names(own: list[str], process_group: Any) -> list[str]:
    owners: dict[str, int] = {}
    for rank, names in enumerate(gather(own, process_group)):
        for name in names:
            if owners.setdefault(name, rank) != rank:
                raise ValueError(
                    f"ranks {owners[name]} and {rank} both name a model {name!r}: rename one"
                )
    return list(owners)


def united(argument: str, own: Mapping[str, T], process_group: Any) -> dict[str, T]:
    """The whole of an argument that maps names to numbers, of which a rank may give any part."""
    known: dict[str, T] = {}
    for values in gather(own, process_group):
        for name, value in values.items():
            if known.setdefault(name, value) != value:
                raise ValueError(
                    f"ranks disagree on {argument}[{name!r}]: {known[name]} and {value}"
                )
    return known


def check_equal(options: Mapping[str, Any], process_group: Any) -> None:
    ranks = gather({key: _comparable(value) for key, value in options.items()}, process_group)
    for rank, theirs in enumerate(ranks):
        for option in ranks[0] | theirs:
            if (first := ranks[0].get(option)) != (other := theirs.get(option)):
                raise ValueError(
                    f"ranks disagree on {option}: {first} on rank 0, {other} on rank {rank}. Pass "
                    "the same options everywhere; overrides can set one model's apart."
                )


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    return value.item() if isinstance(value, Tensor) else value
