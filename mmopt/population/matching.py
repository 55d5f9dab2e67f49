"""Parameter names, and the keys by which tensors find their peers."""

import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn

Matcher: TypeAlias = Callable[[str, str, Tensor], Hashable | None]

SELF_REMOVING = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""The parts that wrappers add to parameter names, and take out of a `state_dict` again."""
_WRAPPERS = ("module", "_orig_mod", *SELF_REMOVING)
_FAMILIES = ("bert", "gpt", "transformer")
_ROLES = {
    **dict.fromkeys(("query", "key", "value"), "attention"),
    **dict.fromkeys(("dense", "fc", "ffn"), "ffn"),
    **{role: role for role in ("embedding", "norm", "bias")},
}


@dataclass
class KeptMatcher:
    """`match`, kept for models that join later. An optimizer pickles even if it does not."""

    match: str | Matcher | None

    def __deepcopy__(self, memo: Any) -> "KeptMatcher":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self.match)
        except (pickle.PicklingError, AttributeError, TypeError):
            return KeptMatcher, (None,)
        return KeptMatcher, (self.match,)


def _shortened(names: Iterable[str], shorten: Callable[[str], str]) -> list[str]:
    """Names that would become equal stay as they are."""
    pairs = [(name, shorten(name)) for name in names]
    uses = Counter(short for _, short in pairs)
    return [short if uses[short] == 1 else name for name, short in pairs]


def without_wrappers(names: Iterable[str]) -> list[str]:
    def strip(name: str) -> str:
        *path, leaf = name.split(".")
        return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])

    return _shortened(names, strip)


def _base_prefix(model: Any) -> str:
    while isinstance(model, nn.Module):
        if prefix := getattr(model, "base_model_prefix", None):
            return f"{prefix}."
        model = next((child for name, child in model.named_children() if name in _WRAPPERS), None)
    return ""


def _role(name: str) -> Hashable:
    family = next((family for family in _FAMILIES if family in name), "unknown")
    roles = (role for mark, role in _ROLES.items() if mark in name)
    return family, next(roles, name.rpartition(".")[2])


def bucket_keys(
    match: str | Matcher, model_name: str, model: Any, named: Sequence[tuple[str, Tensor]]
) -> dict[str, Hashable]:
    """For each parameter that may have peers: its key, together with its shape."""
    names = [name for name, _ in named]
    keys: Sequence[Hashable]
    if callable(match):
        keys = [match(model_name, name, param) for name, param in named]
    elif match == "role":
        keys = [_role(name) for name in names]
    else:
        prefix = _base_prefix(model)
        keys = _shortened(names, lambda name: name.removeprefix(prefix))
    return {
        name: (key, tuple(param.shape), param.is_complex())
        for (name, param), key in zip(named, keys, strict=True)
        if key is not None
    }
