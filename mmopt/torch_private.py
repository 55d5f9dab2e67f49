"""The private names of torch that mmopt uses. docs/architecture.md says what each one buys.

Each is looked up only when it is needed, so a rename in torch cannot break `import mmopt`.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def outside_dynamo(function: _Function) -> _Function:
    """Dynamo cannot see through the kernels, and would recompile whenever a rate changed. The
    public decorator imports it at once, which doubles the time of `import mmopt`."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's part on this rank. `to_local()` takes longer than the rest of a small step."""
    return tensor._local_tensor


def fused_operator(name: str) -> Any:
    """torch's one-pass "adam", "adamw" or "sgd", or None. With no compiler it doubles the speed."""
    return getattr(torch, f"_fused_{name}_", None)


def is_fsdp1_shard(param: object) -> bool:
    """Whether FSDP1 has flattened it. Its norm or its shape would be wrong without a word."""
    return getattr(param, "_fsdp_flattened", False)


def is_fsdp1_flat(param: object) -> bool:
    """Whether it is several parameters that FSDP1 has joined, which it does even on one rank."""
    return getattr(param, "_is_flat_param", False)


def reshard_fsdp2_modules() -> None:
    """After a forward pass with no backward one, FSDP2 would go on using what it had gathered."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in list(torch.distributed._composable_state._module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def checkpoint_hooks(optimizer: object, method: str) -> tuple[list[Any], list[Any]]:
    """The hooks registered before and after that method, which would otherwise be skipped."""
    before, after = (getattr(optimizer, f"_optimizer_{method}_{w}_hooks") for w in ("pre", "post"))
    return list(before.values()), list(after.values())


def tensor_without_memory(kind: type, like: Tensor, dtype: torch.dtype) -> Any:
    """For a subclass that computes its values. It halves the size of an 8-bit checkpoint."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, dtype=dtype, device=like.device, storage_size=like.nbytes
    )
