"""The private names of torch that mmopt uses. docs/architecture.md says what each one buys.

Each is looked up only when it is needed, so a rename in torch cannot break `import mmopt`.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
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


def step_hooks(optimizer: Any) -> list[Any]:
    """A graph holds what the hooks did when it was captured, and would miss a new one."""
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


def call_after_backward(call: Callable[[], None]) -> None:
    """Without it, code between backward() and step() would race with updates on a side stream."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def note_step(optimizer: Any) -> None:
    """Without this a scheduler that is made after a capture warns that no step was taken."""
    optimizer._opt_called = True


def chained_schedulers(scheduler: object) -> list[Any]:
    """Those inside a SequentialLR or ChainedScheduler, which would give models others' rates."""
    return list(getattr(scheduler, "_schedulers", ()))


LAST_RATES = "_last_lr"
"""What a scheduler's `get_last_lr()` returns. It would be wrong after the groups have changed."""


# The rest is for Stack.

version_of = attrgetter("_version")
"""A weight that was changed after the forward pass would give a wrong gradient in silence."""


def base_of(tensor: Any) -> Any:
    """The tensor that a view is of. The check of versions has to outlast a write to the view."""
    return tensor if tensor._base is None else tensor._base


def count_gradient_hooks(param: Any) -> int:
    """A batched pass would skip them."""
    return len(param._backward_hooks or ()) + len(param._post_accumulate_grad_hooks or ())


def has_global_module_hooks() -> bool:
    """A batched pass would skip them."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def is_in_transform() -> bool:
    """Whether torch.func or forward-mode AD is at work. A batched pass would lose its tangents."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._functorch.peek_interpreter_stack() is not None


def disabled_torch_function() -> Any:
    """What `nn.Parameter` has in place of a `__torch_function__`."""
    return torch._C._disabled_torch_function_impl


def without_subclass_overrides() -> Any:
    """Skips `__torch_function__`. With no compiler, a Stack's step takes twice as long without."""
    return getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)()


@contextmanager
def without_modes() -> Iterator[None]:
    """For a finalizer, which may run while a compiler traces. Its gradients would be lost."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def count_holders(tensor: Tensor) -> int:
    """How many tensors use this one's memory. Wide layers reuse that of a dropped gradient."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


@contextmanager
def without_validation() -> Iterator[None]:
    """Distributions check their arguments by branching on values, which no graph can do.
    torch.compile turns that off for the whole process, so this also puts it back."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(validates)


def native_functional() -> Any:
    """Dynamo's graphs call some of `torch.nn.functional` by the names in this module."""
    return torch._C._nn


def graph_switches() -> dict[Any, str]:
    """The nodes of Dynamo's graphs that compute nothing."""
    return {
        torch._C._set_grad_enabled: "grad",
        torch.amp._enter_autocast: "enter autocast",
        torch.amp._exit_autocast: "exit autocast",
        torch._C._log_api_usage_once: "log",
    }


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo has for the function, if its guards hold, and never makes one."""
    return torch._dynamo.run(function)


def strict_dynamo() -> Any:
    """A context in which Dynamo reports side effects, and takes no short cut in its guards."""
    settings: dict[str, Any] = {
        "side_effect_replay_policy": "warn",
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "use_recursive_dict_tags_for_guards": False,
        "suppress_errors": False,
        "trace_numpy": False,  # or NumPy's generator would be replaced by torch's
        "recompile_limit": 64,
    }
    if torch.__version__ >= "2.12":  # With this setting, 2.11 logs an error at each capture.
        # transformers adds this method, and calls it in the forward pass.
        settings["ignore_logging_functions"] = {getattr(logging.Logger, "warning_once", None)}
    return torch._dynamo.config.patch(settings)
