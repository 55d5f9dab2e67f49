"""State in pinned host memory, which torch and the kernels see as a tensor on the GPU.

A GPU reaches pinned memory at the same address as the host does. So offloaded state needs no code
of its own in a step, and whatever reads it is ordered on the stream like any other CUDA operation.
"""

import mmap
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .tensors import flat, memory_order, unflat

_MOST_WASTE = 0.05
"""Memory is pinned by whole pages. A tensor that would waste more than this stays on the GPU."""
_buffers: weakref.WeakValueDictionary[int, "_Pinned"] = weakref.WeakValueDictionary()
"""By address."""
_unused: list[tuple[Tensor, torch.device]] = []


class _Pinned:
    """torch's own pinned allocator would round the size up to a power of two, and never free it."""

    def __init__(self, size: int, device: torch.device) -> None:
        # A fork, as of a DataLoader's worker, copies private memory that is pinned. This is shared.
        self.host = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        address = self.host.data_ptr()
        with torch.cuda.device(device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))
        data = address, False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }
        _buffers[address] = self
        weakref.finalize(self, _unpin, self.host, device).atexit = False


def _unpin(host: Tensor, device: torch.device) -> None:
    """Queued kernels may still use the memory, and a capture must not wait for them."""
    _unused.append((host, device))
    while _unused and not torch.cuda.is_current_stream_capturing():
        host, device = _unused.pop()
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def is_offloaded(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and tensor.data_ptr() in _buffers


def _viewed_like(memory: Tensor, tensor: Tensor) -> Tensor:
    return unflat(memory.view(tensor.dtype), tensor.shape, memory_order(tensor))


def placed(tensor: Tensor, offloads: bool) -> Tensor:
    """The dense `tensor` if it lies where it should, and otherwise a copy that does."""
    size = tensor.nbytes
    offloads = offloads and tensor.is_cuda and -size % mmap.PAGESIZE < _MOST_WASTE * size
    if offloads == is_offloaded(tensor):
        return tensor
    if not offloads:
        return tensor.clone()
    memory = torch.as_tensor(_Pinned(size, tensor.device), device=tensor.device)
    memory.view(tensor.dtype).copy_(flat(tensor))
    return _viewed_like(memory, tensor)


def for_saving(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """Shows offloaded entries as CPU tensors, or a copy or a load would put them on the GPU."""
    offloaded = {key: value for key, value in entries.items() if is_offloaded(value)}
    for key, tensor in offloaded.items():
        torch.cuda.synchronize(tensor.device)
        offloaded[key] = _viewed_like(_buffers[tensor.data_ptr()].host, tensor)
    return {**entries, **offloaded}
