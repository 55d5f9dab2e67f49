"""Gives torch's CUDA kernels their effects.

Each operator first runs as it would on a GPU, which checks its arguments, allocates, copies and
launches. If it launched anything, the CPU's operator is then queued, on the same memory.
"""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import library

CPU = torch.device("cpu")
# These never run as on a GPU. The first need cuBLAS, and the others read back a kernel's result.
PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "vdot"}
PRODUCTS |= {"convolution", "convolution_backward"}
WAITING = {"_linalg_eigh", "_linalg_svd", "_unique2", "equal", "masked_select", "nonzero"}
INDEXING = {"_index_put_impl", "index", "index_put"}  # which waits if an index is a mask


def mapped(function, value):
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def leaves(value):
    mapped((found := []).append, value)
    return found


def alias(tensor):
    """A CPU tensor on the same memory. Like a kernel's argument, it keeps nothing alive."""
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    result = torch.empty(0, dtype=tensor.dtype, device=CPU)
    result.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def for_cpu(value, later=False):
    """An argument for the CPU's operator. `later`: a launch takes a host scalar's present value."""
    if isinstance(value, Tensor):
        if value.is_cuda or library.place_of(value.data_ptr()) == library.PINNED:
            return alias(value) if value.is_cuda or value.ndim or not later else value.clone()
        return value.clone() if later else value
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed(value.initial_seed() + value.get_offset())
    return CPU if isinstance(value, torch.device) else value


def seeding():
    """What seeds a kernel's draws. They follow CUDA's generator, and leave the CPU's as it is."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]

    def position():
        return generator.initial_seed() + generator.get_offset()

    if torch.cuda.is_current_stream_capturing():  # Each replay moves the generator on.
        return lambda salt=library.counts.kernels: position() + (salt << 20)
    fixed = position()
    return lambda: fixed


def queue_effect(stream, operator, args, kwargs, outputs):
    later = not library.is_idle(stream)
    args, kwargs = mapped(lambda value: for_cpu(value, later), (args, kwargs))
    kwargs.pop("pin_memory", None)
    targets = [] if operator._schema.is_mutable else leaves(mapped(for_cpu, outputs))

    draws = torch.Tag.nondeterministic_seeded in operator.tags
    seed = seeding() if draws else None

    def work():
        with torch.random.fork_rng([], enabled=draws):
            if draws:
                torch.default_generator.manual_seed(seed())
            values = leaves(operator(*args, **kwargs))
        for target, value in zip(targets, values, strict=False):
            # In eval mode the CPU's BatchNorm leaves the saved statistics empty.
            if isinstance(target, Tensor) and value.numel():
                target.copy_(value)

    library.submit(stream, work)


def run_on_cpu_only(operator, args, kwargs, device, waits):
    stream = torch.cuda.current_stream(device)
    if waits:
        stream.synchronize()
    with torch.cuda.device(device):
        library.launch(stream.cuda_stream)
    if operator._schema.is_mutable:
        outputs = kwargs.get("out", args[0]) if operator._schema.returns else None
    else:
        shaped = operator(*mapped(for_cpu, args), **mapped(for_cpu, kwargs))
        outputs = mapped(
            lambda t: torch.empty_like(t, device=device) if isinstance(t, Tensor) else t, shaped
        )
    queue_effect(library.launched_on(), operator, args, kwargs, outputs)
    return outputs


class Effects(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise Dynamo would capture nothing."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # Any other subclass comes back with plain tensors.
            return operator(*args, **kwargs) if FakeTensor in types else NotImplemented
        tensors = [t for t in leaves((args, kwargs)) if isinstance(t, Tensor) and t.is_cuda]
        name = operator.overloadpacket.__name__.rstrip("_")
        if tensors:
            masked = name in INDEXING and any(
                t.dtype == torch.bool for t in args[1] if t is not None
            )
            if masked or name in WAITING or name in PRODUCTS:
                if len(devices := {t.device for t in tensors}) > 1:
                    raise RuntimeError(f"{name} got tensors on different devices: {devices}")
                return run_on_cpu_only(operator, args, kwargs, *devices, name not in PRODUCTS)
        before = library.counts.kernels
        outputs = operator(*args, **kwargs)
        if library.counts.kernels != before:
            queue_effect(library.launched_on(), operator, args, kwargs, outputs)
        return outputs


def install():
    printed = Tensor.__repr__

    def print_from_the_host(tensor, **options):
        """torch prints with dispatch modes off, and would take its widths from garbage."""
        if tensor.is_cuda and type(tensor) in (Tensor, torch.nn.Parameter):
            with _disable_current_modes():
                return f"{printed(alias(tensor))} on {tensor.device}"
        return printed(tensor, **options)

    Tensor.__repr__ = print_from_the_host
    torch.cuda._sleep = lambda cycles: library.stall(torch.cuda.current_stream().cuda_stream)
    # The other kinds of attention, and cuDNN, have no counterpart on the CPU.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
    Effects().__enter__()
