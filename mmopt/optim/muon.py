"""Sorts a model's parameters between Muon and AdamW."""

import re
import sys
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from .. import torch_private

_NO_LINEAR_MAP = re.compile(r"emb|bias|token|(^|_)(pos|(a_logs?|log_a|a_imag|decay|time)(_|$))")
"""In the name of a parameter that has several axes, but is looked up or acts on each channel."""
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LAYERS = (nn.Linear, *_CONVOLUTIONS)


def _head(model: nn.Module) -> nn.Module | None:
    """What a transformers model names as its output layer, or else the last layer."""
    modules = list(model.modules())
    for module in modules:
        finder = getattr(module, "get_output_embeddings", None)
        if finder and isinstance(head := finder(), nn.Module):
            return head
    return next((module for module in reversed(modules) if isinstance(module, _LAYERS)), None)


def _heads(model: nn.Module) -> list[nn.Module | None]:
    """If the output layer lies in a `Stack`, every member has one."""
    head = _head(model)
    # The package is imported only when it is first used, and until then there is no stack.
    stack_type = getattr(sys.modules.get("mmopt.stack.module"), "Stack", ())
    for module in model.modules():
        if isinstance(module, stack_type) and head in module.modules():
            return [found for member in module.children() for found in _heads(member)]
    return [head]


def _mixes_no_channels(module: nn.Module) -> bool:
    """Whether its tensors are looked up or act on each channel alone, whatever their shape."""
    if "Norm" in type(module).__name__:  # This may also be a block, such as PreNorm.
        return not any(isinstance(inner, _LAYERS) for inner in module.modules())
    if isinstance(module, _CONVOLUTIONS):
        return module.groups == module.in_channels > 1
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def muon_groups(
    model: nn.Module, *, split: Mapping[str, int] | None = None, adamw: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Groups that give a model's hidden matrices to Muon, and all else to AdamW at the same rate.

    AdamW gets embeddings, vectors, depthwise filters and the output layer, in the last group.
    Other convolutions are flattened, and any other weight of more axes is a batch of matrices.

    Args:
        split: glob over parameter names -> how many matrices the rows hold, as 3 for a fused QKV.
        adamw: globs of further parameters for AdamW, such as an output layer that is not the last.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("muon_groups takes the model itself, since it looks at the kinds of layers")
    split, adamw = split or {}, [adamw] if isinstance(adamw, str) else adamw
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for glob in (*split, *adamw):
        if not any(fnmatchcase(name, glob) for name in names):
            raise ValueError(f"{glob!r} matches no parameter; their names are like {names[:3]}")

    heads = set(_heads(model))
    for_adamw, flattened, pieces = set[Tensor](), set[Tensor](), dict[Tensor, int]()
    for prefix, module in model.named_modules(remove_duplicate=False):
        # Those of its children count, for layers whose weights a parametrization has moved there.
        if module in heads or _mixes_no_channels(module):
            for_adamw.update(module.parameters())
        if isinstance(module, _CONVOLUTIONS):
            flattened.update(module.parameters())
        for name, param in module.named_parameters(prefix, recurse=False):
            if torch_private.is_fsdp1_shard(param) or hasattr(param, "ds_id"):
                raise ValueError(
                    f"FSDP1 or DeepSpeed's ZeRO has flattened {name!r}, and Muon needs its shape: "
                    "use fully_shard or DDP"
                )
            is_vector = sum(size > 1 for size in param.shape) < 2 or not param.is_floating_point()
            is_named = any(fnmatchcase(name, glob) for glob in adamw)
            # In these containers a parameter's own name is a mere key, so the container's counts.
            is_listed = isinstance(module, nn.ParameterDict | nn.ParameterList)
            own_name = "_".join(name.lower().split(".")[-2 if is_listed else -1 :])
            if is_vector or is_named or _NO_LINEAR_MAP.search(own_name):
                for_adamw.add(param)
            for glob, count in split.items():
                if fnmatchcase(name, glob):
                    pieces[param] = count

    hidden: dict[tuple[str, int], list[Tensor]] = {}
    for param in model.parameters():
        if param not in for_adamw:
            axes = "flatten" if param.ndim == 2 or param in flattened else "batch"
            hidden.setdefault((axes, pieces.get(param, 1)), []).append(param)
    common = {"rule": "muon", "adjust_lr_fn": "match_rms_adamw"}
    groups = [
        {"params": params, **common, "extra_axes": axes} | ({"split": count} if count != 1 else {})
        for (axes, count), params in hidden.items()
    ]
    if others := [param for param in model.parameters() if param in for_adamw]:
        groups.append({"params": others, "rule": "adamw"})
    return groups
