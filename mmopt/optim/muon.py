"""Sorts a model's parameters between Muon and AdamW."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

_NO_LINEAR_MAP = re.compile(r"emb|bias|token|(^|_)pos")
"""In the name of a parameter that has several axes and multiplies nothing."""
_LAYERS = nn.Linear, _ConvNd


def _head(model: nn.Module) -> nn.Module | None:
    """What a transformers model names as its output layer; else the last layer."""
    modules = list(model.modules())
    for module in modules:
        finder = getattr(module, "get_output_embeddings", None)
        if finder and isinstance(head := finder(), nn.Module):
            return head
    return next((module for module in reversed(modules) if isinstance(module, _LAYERS)), None)


def _is_table(module: nn.Module) -> bool:
    """Whether its tensors are looked up or applied element by element, whatever their shape."""
    if "Norm" in type(module).__name__:  # which may also be a block, such as PreNorm
        return not any(isinstance(inner, _LAYERS) for inner in module.modules())
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def _refuse_if_flattened(name: str, param: Tensor) -> None:
    if getattr(param, "_fsdp_flattened", False) or hasattr(param, "ds_id"):
        raise ValueError(
            f"FSDP1 or DeepSpeed's ZeRO has flattened {name!r}, and Muon needs its shape: "
            "use fully_shard or DDP"
        )


def muon_groups(
    model: nn.Module, *, split: Mapping[str, int] | None = None, adamw: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Groups that give a model's hidden matrices to Muon, and all else to AdamW at the same rate.

    AdamW gets embeddings, vectors and the output layer, in the last group. Convolutions are
    flattened, and any other weight of more axes is a batch of matrices.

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

    head, rest, flattened, pieces = _head(model), set[Tensor](), set[Tensor](), dict[Tensor, int]()
    for prefix, module in model.named_modules(remove_duplicate=False):
        # Those of its children count, for layers whose weights a parametrization has moved there.
        if module is head or _is_table(module):
            rest.update(module.parameters())
        if isinstance(module, _ConvNd):
            flattened.update(module.parameters())
        for name, param in module.named_parameters(prefix, recurse=False):
            _refuse_if_flattened(name, param)
            is_vector = sum(size > 1 for size in param.shape) < 2 or not param.is_floating_point()
            named_apart = any(fnmatchcase(name, glob) for glob in adamw)
            is_listed = isinstance(module, nn.ParameterDict | nn.ParameterList)  # by a mere key
            own_name = "_".join(name.lower().split(".")[-1 - is_listed :])
            if is_vector or named_apart or _NO_LINEAR_MAP.search(own_name):
                rest.add(param)
            for glob, count in split.items():
                if fnmatchcase(name, glob):
                    pieces[param] = count

    hidden: dict[tuple[str, int], list[Tensor]] = {}
    for param in model.parameters():
        if param not in rest:
            axes = "flatten" if param.ndim == 2 or param in flattened else "batch"
            hidden.setdefault((axes, pieces.get(param, 1)), []).append(param)
    common = {"rule": "muon", "adjust_lr_fn": "match_rms_adamw"}
    groups = [
        {"params": params, **common, "extra_axes": axes} | ({"split": count} if count != 1 else {})
        for (axes, count), params in hidden.items()
    ]
    others = [param for param in model.parameters() if param in rest]
    return groups + [{"params": others, "rule": "adamw"}] * bool(others)
