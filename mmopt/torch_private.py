"""The private names of torch that mmopt uses. docs/architecture.md says what each one buys.

Each is looked up only when it is needed, so a rename in torch cannot break `import mmopt`.
"""

from typing import Any

import torch
from torch import Tensor


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's part on this rank. `to_local()` takes longer than the rest of a small step."""
    return tensor._local_tensor


def fused_operator(name: str) -> Any:
    """torch's one-pass "adam", "adamw" or "sgd", or None. With no compiler it doubles the speed."""
    return getattr(torch, f"_fused_{name}_", None)


def is_fsdp1_shard(param: object) -> bool:
    """Whether FSDP1 has flattened it. Its norm or its shape would be wrong without a word."""
    return getattr(param, "_fsdp_flattened", False)
