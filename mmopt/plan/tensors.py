"""Facts about one tensor: where its memory is, and how it is laid out and sharded."""

import sys
from collections.abc import Sequence
from functools import cache, reduce
from operator import iadd, itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Parameter

from ..torch_private import local_shard
from .layout import Format

Groups: TypeAlias = list[dict[str, Any]]
State: TypeAlias = dict[Tensor, dict[str, Any]]

FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.bfloat16: Format.BFLOAT16,
    torch.float16: Format.FLOAT16,
}
_PLAIN_TYPES = (Tensor, Parameter)
NARROW = (torch.bfloat16, torch.float16)


def parameters_of(groups: Groups) -> list[Tensor]:
    """Every parameter, in order."""
    return reduce(iadd, map(itemgetter("params"), groups), [])


def sharded_type() -> type | None:
    """DTensor, if the program has imported it; importing it here would take a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in _PLAIN_TYPES and type(tensor) is sharded_type()


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor."""
    return local_shard(tensor) if is_sharded(tensor) else tensor


def placement(tensor: Any) -> Any:
    """Equal for tensors whose local parts hold the same elements."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


class Sharding(NamedTuple):
    """The mesh dimensions over which a sum over a tensor's elements is still partial."""

    mesh: Any
    dims: tuple[int, ...]

    def all_reduce(self, values: Tensor) -> None:
        sent = values.to(self.mesh.device_type) if values.is_cpu else values  # if offloaded
        for dim in self.dims:
            torch.distributed.all_reduce(sent, group=self.mesh.get_group(dim))
        values.copy_(sent)

    def coordinates(self) -> tuple[int, ...]:
        return tuple(self.mesh.get_local_rank(dim) for dim in self.dims)


def sharding(tensor: Any) -> Sharding | None:
    if not is_sharded(tensor):
        return None
    mesh = tensor.device_mesh
    split = [dim for dim, how in enumerate(tensor.placements) if not how.is_replicate()]
    dims = tuple(dim for dim in split if mesh.size(dim) > 1)
    return Sharding(mesh, dims) if dims else None


@cache
def is_plain_type(kind: type) -> bool:
    """Whether it is a tensor that overrides no operator."""
    return kind in _PLAIN_TYPES or (
        issubclass(kind, Parameter)
        and kind.__torch_function__ == Parameter.__torch_function__  # as a Stack's members do
        and kind.__torch_dispatch__ is Parameter.__torch_dispatch__
    )


def is_plain(tensor: object) -> bool:
    """Whether its values are simply the bytes that its address, shape and strides describe."""
    return (
        isinstance(tensor, Tensor)
        and is_plain_type(type(tensor))
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg())
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order."""
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Its axes, from the outermost in memory to the innermost."""
    axes = range(tensor.ndim)
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True))


def flat(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Its elements in `order`, by default that of its memory. A view if they lie so."""
    return tensor.permute(tuple(memory_order(tensor) if order is None else order)).reshape(-1)


def unflat(values: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """The reverse, as a view."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return values.view([shape[axis] for axis in order]).permute(inverse)


def real(tensor: Any) -> Any:
    """The local part, with complex numbers as pairs of real ones, as torch's optimizers do."""
    tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor is not None and tensor.is_complex() else tensor


def same_layout(a: Tensor, b: Tensor) -> bool:
    """For tensors of one shape: whether equal indices have equal offsets."""
    if a.stride() == b.stride() or a.numel() == 0:
        return True
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def has_memory(tensor: Tensor) -> bool:
    """False for a tensor whose storage was shrunk under it, as offloading libraries do."""
    if not (reach := tensor.numel()):
        return True
    if not tensor.is_contiguous():
        reach = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + reach) * tensor.itemsize


def is_addressable(tensor: Tensor) -> bool:
    """Whether a kernel can reach its values. Autograd's efficient zeros have no address."""
    return is_plain(tensor) and has_memory(tensor) and bool(tensor.data_ptr() or not tensor.numel())


@cache
def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The real dtype in which arithmetic on such a tensor is done."""
    return torch.promote_types(dtype.to_real(), torch.float32)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def converted(
    tensor: Tensor, device: torch.device, dtype: torch.dtype, copy: bool = False
) -> Tensor:
    """Float64 is made on the side that has it: a copy that also casts goes wrong on MPS."""
    if dtype == torch.float64:
        return tensor.to(device).to(dtype, copy=copy)
    return tensor.to(dtype).to(device, copy=copy)
