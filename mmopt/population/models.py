"""Reads what users pass as models: modules, or (name, parameter) pairs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..stack.module import Stack
from .matching import SELF_REMOVING, without_wrappers

Named: TypeAlias = list[tuple[str, Tensor]]


def rereadable(model: Any) -> Any:
    return list(model) if isinstance(model, Iterator) else model


def copy_of(models: Any) -> dict[str, Any]:
    """The argument `models` as a dict of our own, which later edits to the caller's leave alone."""
    if not isinstance(models, Mapping | nn.ModuleDict | Stack):
        kind = type(models).__name__
        raise TypeError(f"models must map names to models, as in {{'a': model}}, not be a {kind}")
    if not len(models):
        raise ValueError("models is empty: give at least one")
    return {name: rereadable(model) for name, model in models.items()}


def read_model(model_name: object, model: Any) -> Named:
    """Its floating-point parameters, a tied one once, under names without wrappers."""
    if not isinstance(model_name, str) or not model_name:
        raise TypeError(f"the keys of models must be names, not {model_name!r}")
    if isinstance(model, nn.Module | Mapping):
        model = model.named_parameters() if isinstance(model, nn.Module) else model.items()
    unique: dict[int, tuple[str, Tensor]] = {}
    for pair in model if isinstance(model, Iterable) else [model]:
        match pair:
            case (str() as name, Tensor() as param):
                if param.is_floating_point() or param.is_complex():
                    unique.setdefault(id(param), (name, param))
            case _:
                raise TypeError(
                    f"models[{model_name!r}] must be an nn.Module, or (name, parameter) pairs as "
                    f"from named_parameters(); it holds a {type(pair).__name__}"
                )
    if not unique:
        raise ValueError(f"models[{model_name!r}] has no floating-point parameters: leave it out")
    names, params = zip(*unique.values(), strict=True)
    if len(set(names)) < len(names):
        raise ValueError(f"models[{model_name!r}] gives two parameters one name: rename one")
    return list(zip(without_wrappers(names), params, strict=True))


def all_tensors(model: Any) -> dict[str, Tensor]:
    """Its parameters of every dtype and its buffers, under names without wrappers."""
    is_module = isinstance(model, nn.Module)
    found = dict([*model.named_parameters(), *model.named_buffers()] if is_module else model)
    return dict(zip(without_wrappers(found), found.values(), strict=True))


def unwrapped_state_dict(model: Any) -> dict[str, Any]:
    """With the keys that it would have without DDP, DataParallel and `torch.compile`."""
    if isinstance(model, nn.Module):
        found = model.state_dict(keep_vars=True)
        # Inner ones first, while the path to them is still whole.
        for path, module in reversed(list(model.named_modules(remove_duplicate=False))):
            is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
            if is_parallel or "_orig_mod" in module._modules:
                found = _lifted(found, path, "module" if is_parallel else "_orig_mod")
        return found
    # Names alone cannot tell a wrapper from a submodule called "module", unless it holds them all.
    found = {
        ".".join(part for part in key.split(".") if part not in ("_orig_mod", *SELF_REMOVING)): v
        for key, v in dict(model).items()
    }
    return _lifted(found, "", "module") if all(k.startswith("module.") for k in found) else found


def _lifted(entries: dict[str, Any], path: str, child: str) -> dict[str, Any]:
    """With what `child` holds moved up into the module at `path`."""
    outer = "".join(f"{part}." for part in path.split(".") if part not in ("", *SELF_REMOVING))
    inner = f"{outer}{child}."
    return {
        outer + key.removeprefix(inner) if key.startswith(inner) else key: value
        for key, value in entries.items()
    }
