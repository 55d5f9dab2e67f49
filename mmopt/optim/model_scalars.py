"""The numbers that a rule keeps for a whole model, such as Prodigy's `d`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..plan.interface import control_device
from ..plan.tensors import Groups, local
from ..rules.definition import Group, Rule
from ..rules.language import in_order
from ..rules.trace import trace


@cache
def _common_options(rule: Rule) -> list[str]:
    """Those on which the numbers depend."""
    program = trace(rule)
    leaves = (node for node in in_order(program.scalars) if node.op == "option")
    read = {program.options[int(leaf.value)].key for leaf in leaves}
    return [key for key in rule.options if key in read]


class ModelScalars:
    """All of a model's groups hold the same 0-d tensors, which the engine updates in place."""

    def __init__(self) -> None:
        self.tensors: dict[str, dict[str, Tensor]] = {}
        """By model. It is empty unless some group's rule has such numbers."""

    def for_new_group(self, group: Group, rule: Rule, model: str) -> dict[str, Any]:
        starts = {s.key: group.get(s.key, group.get(s.start, s.start)) for s in rule.model_scalars}  # type: ignore[arg-type]
        return starts and starts | self.tensors.setdefault(model, {})

    def share(
        self, groups: Groups, rule_of: Callable[[Group], Rule], model_of: Callable[[Group], str]
    ) -> list[tuple[Rule, Groups]]:
        """Takes up what a load or an edit has put in a model's first group. Returns the groups."""
        models: dict[str, tuple[Rule, Groups]] = {}
        for group in groups:
            if (rule := rule_of(group)).model_scalars:
                models.setdefault(model_of(group), (rule, []))[1].append(group)
        for name, (rule, own) in models.items():
            params = (local(param) for group in own for param in group["params"])
            device = control_device(next((p.device for p in params), torch.device("cpu")))
            tensors = self.tensors.setdefault(name, {})
            for key in (scalar.key for scalar in rule.model_scalars):
                if key not in tensors or tensors[key].device != device:
                    with torch.inference_mode(False):
                        tensors[key] = torch.zeros((), dtype=torch.float64, device=device)
                if own[0][key] is not tensors[key]:
                    tensors[key].fill_(own[0][key])
            for group in own:
                group.update(tensors)
        return list(models.values())


def check_agreement(rule: Rule, groups: Groups) -> None:
    first, *others = groups
    for key in _common_options(rule):
        if any(group[key] is not first[key] and group[key] != first[key] for group in others):
            raise ValueError(
                f"{rule.name} makes one estimate for a whole model, so its groups cannot differ "
                f"in {key}: give them one value, or use an optimizer for each"
            )
