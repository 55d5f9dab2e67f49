"""Arranges the groups of a population that has changed as a new optimizer would have them.

A checkpoint then fits an optimizer that is made on the present members, and its scheduler too.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..plan.tensors import Groups, State, parameters_of
from ..rules.definition import Group, Rule
from .groups import Grouper, Options


def _is_extra(group: Group, position: int) -> bool:
    """Whether it came from `add_param_group`."""
    prefix = f"group{position}."
    return group["model_name"] is None and all(n.startswith(prefix) for n in group["param_names"])


class Regrouping:
    """The constructor works out the change, and `apply` makes it.

    A trunk becomes common when a second model holds it, and its last holder's own again.
    """

    def __init__(
        self, groups: Groups, grouper: Grouper, models: Mapping[str, Any], joining: Groups
    ) -> None:
        """`models` are the members to be, and `joining` the groups of any that is new."""
        self._groups = groups
        self._group_of = {id(param): group for group in groups for param in group["params"]}
        self._arranged: dict[int, tuple[dict[str, Any], Options]] = {}
        """By id, in their new order: the groups, each with the entries that change in it."""
        self.new_groups: Groups = []

        extras = [group for at, group in enumerate(groups) if _is_extra(group, at)]
        extra, joined = (set(map(id, parameters_of(each))) for each in (extras, joining))
        if joined & extra:
            raise ValueError("the model holds a tensor that add_param_group() has already added")
        has_common = sum(group["model_name"] is None for group in groups) > len(extras)
        if has_common or joined & self._group_of.keys():
            # Tensors may change owner. Those that a model has gained since it joined stay out.
            fresh = grouper.groups(models, only=(self._group_of.keys() - extra) | joined)
        else:
            fresh = joining
            self._arranged = {id(g): (g, {}) for g in groups if g["model_name"] in models}
        for group in fresh:
            self._place(group)
        for group in extras:
            prefix = f"group{len(self._arranged)}"
            names = [re.sub(r"^group\d+", prefix, name) for name in group["param_names"]]
            self._arranged[id(group)] = group, {"param_names": names}

    def _place(self, group: dict[str, Any]) -> None:
        """A live group that has the same owner and one of its tensors goes on, with its options."""
        for live in filter(None, map(self._group_of.get, map(id, group["params"]))):
            if live["model_name"] == group["model_name"] and id(live) not in self._arranged:
                self._arranged[id(live)] = live, {k: group[k] for k in ("params", "param_names")}
                return
        self._arranged[id(group)] = group, {}
        self.new_groups.append(group)

    def apply(self, state: State, rule_of: Callable[[Group], Rule]) -> None:
        """A tensor that has changed owner keeps its state, if its rule is the same."""
        for group, entries in self._arranged.values():
            group.update(entries)
        # The list is edited in place, for wrappers that hold it.
        self._groups[:] = [group for group, _ in self._arranged.values()]
        group_of = {id(param): group for group in self._groups for param in group["params"]}
        for param in list(state):
            old, new = self._group_of.get(id(param)), group_of.get(id(param))
            if old and new is not old and (new is None or rule_of(new) is not rule_of(old)):
                del state[param]
