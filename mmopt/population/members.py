"""The models of a population: modules or (name, parameter) pairs, perhaps in a Stack."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from .settings import COMMON

Named: TypeAlias = list[tuple[str, Tensor]]

WRAPPERS = frozenset(("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))
"""The parts that wrappers add to parameter names."""


class Members:
    """This rank's models by name. A Stack that holds them is kept in step."""

    def __init__(self, models: Any) -> None:
        # A Stack is known by its method, so that it is imported only by programs that use it.
        is_stack = isinstance(models, nn.ModuleDict) and hasattr(type(models), "each")
        self.stack: Any = models if is_stack else None
        if isinstance(models, list | tuple | Iterator | nn.ModuleList):
            models = {str(index): model for index, model in enumerate(models)}
        if not isinstance(models, Mapping | nn.ModuleDict):
            raise TypeError(
                "models must map names to models, as in {'a': model}, or be a list of models, "
                f"not a {type(models).__name__}"
            )
        if not len(models):
            raise ValueError("models is empty: give at least one")
        self.models = {name: rereadable(model) for name, model in models.items()}

    def check_name(self, name: str) -> None:
        if name not in self.models:
            raise ValueError(f"there is no model {name!r} here, only {list(self.models)}")

    def change_to(self, models: dict[str, Any]) -> None:
        """The user may have changed the stack already."""
        if self.stack is not None:
            stacked = dict(self.stack.items())
            for name, model in (self.models | models).items():
                if name not in self.models and stacked.get(name) is not model:
                    self.stack.add(name, model)
                elif name not in models and stacked.get(name) is model:
                    self.stack.remove(name)
        self.models = models

    def order(self) -> list[str]:
        """Of the losses in a vector."""
        return list(self.models if self.stack is None else self.stack)

    def pause(self, names: frozenset[str]) -> None:
        if self.stack is not None:
            self.stack.set_paused(names.intersection(self.stack))

    def refuse_replaced(self) -> None:
        if self.stack is None or self.stack.items() == self.models.items():
            return
        for name, member in self.stack.items():
            if self.models.get(name, member) is not member:
                raise RuntimeError(
                    f"the stack's member {name!r} was replaced, so it would never train: call the "
                    f"optimizer's remove_model({name!r}), then add_model({name!r}, the new one)"
                )


def check_same_architecture(forms: Mapping[str, Mapping[str, Any]], verb: str) -> None:
    """`forms` describes each tensor of each model."""
    (first, expected), *rest = forms.items()
    for name, found in rest:
        for key in {**expected, **found}:
            if (a := expected.get(key, "absent")) != (b := found.get(key, "absent")):
                raise ValueError(
                    f"only models of the same architecture can be {verb}: {key!r} is {a} in "
                    f"{first!r}, and {b} in {name!r}"
                )


def listed(names: Sequence[str]) -> str:
    return f"{list(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def rereadable(model: Any) -> Any:
    return list(model) if isinstance(model, Iterator) else model


def shortened(names: Iterable[str], shorten: Callable[[str], str]) -> list[str]:
    """Names that would become equal stay as they are."""
    pairs = [(name, shorten(name)) for name in names]
    uses = Counter(short for _, short in pairs)
    return [short if uses[short] == 1 else name for name, short in pairs]


def without_wrappers(names: Iterable[str]) -> list[str]:
    def strip(name: str) -> str:
        *path, leaf = name.split(".")
        return ".".join([*(part for part in path if part not in WRAPPERS), leaf])

    return shortened(names, strip)


def named_parameters(model_name: object, model: Any) -> Named:
    """Its floating-point parameters, a tied one once, under names without wrappers."""
    if not isinstance(model_name, str) or not model_name:
        raise TypeError(f"the keys of models must be names, not {model_name!r}")
    if model_name == COMMON:
        raise ValueError(f"{COMMON!r} names the tensors that several models hold: rename the model")
    if isinstance(model, nn.Module | Mapping):
        model = model.named_parameters() if isinstance(model, nn.Module) else model.items()
    unique: dict[int, tuple[str, Tensor]] = {}
    for pair in model if isinstance(model, Iterable) and not isinstance(model, Tensor) else [model]:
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
