"""Arranges the groups of a population that has changed as a new optimizer would have them.

A checkpoint then fits an optimizer that is made on the present members, and its scheduler too.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..plan.tensors import Groups, State, parameters_of
from ..rules.definition import Group, Rule
from .groups import Grouper, Options
from .schedules import Schedules, Source


def _is_extra(group: Options, position: int) -> bool:
    """Whether it came from `add_param_group`."""
    prefix = f"group{position}."
    return group["model_name"] is None and all(n.startswith(prefix) for n in group["param_names"])


class Regrouping:
    """The constructor works out the change, and `apply` makes it.

    A trunk becomes common when a second model holds it, and its last holder's own again.
    """

    def __init__(
        self,
        groups: Groups,
        grouper: Grouper,
        models: Mapping[str, Any],
        joining: Mapping[str, Any],
    ) -> None:
        """`models` are the members to be, and `joining` has the options of any that is new."""
        self._groups = groups
        self._before = [(group, group["params"]) for group in groups]
        self._extras = [at for at, group in enumerate(groups) if _is_extra(group, at)]
        position_of = {id(param): at for at, g in enumerate(groups) for param in g["params"]}
        fresh = grouper.groups({name: models[name] for name in joining}, joining)
        holders = {position_of.get(id(param)) for param in parameters_of(fresh)} - {None}
        if not holders.isdisjoint(self._extras):
            raise ValueError("the model holds a tensor that add_param_group() has already added")

        self._kept = [at for at, group in enumerate(groups) if group["model_name"] in models]
        if holders or sum(group["model_name"] is None for group in groups) > len(self._extras):
            # Tensors may change owner. Those that a model has gained since it joined stay out.
            trained = [group for at, group in enumerate(groups) if at not in self._extras]
            only = set(parameters_of(trained + fresh))
            self._kept, fresh = [], grouper.groups(models, joining, only)
        self._fresh: list[tuple[int | None, dict[str, Any]]] = []
        """Each with the position of the live group that it continues, whose options stay."""
        taken = {None}
        for group in fresh:
            positions: Any = (position_of.get(id(param)) for param in group["params"])
            owned = (at for at in positions if at not in taken)
            at = next((at for at in owned if groups[at]["model_name"] == group["model_name"]), None)
            self._fresh.append((at, group))
            taken.add(at)

    @property
    def new_groups(self) -> Groups:
        return [group for at, group in self._fresh if at is None]

    def apply(
        self, append: Callable[[dict[str, Any]], None], schedules: Schedules, default_lr: Any
    ) -> list[Source]:
        """Edits the list in place, for wrappers that hold it. `append` adds a new group to it."""
        before = [group for group, _ in self._before]
        self._groups.clear()  # A new group may take a tensor from an old one.
        arranged = [(before[at], Source(at)) for at in self._kept]
        for at, group in self._fresh:
            if at is None:
                append(group)
                arranged.append((group, schedules.join(group, default_lr)))
            else:
                before[at].update(params=group["params"], param_names=group["param_names"])
                arranged.append((before[at], Source(at)))
        for at in self._extras:
            prefix, names = f"group{len(arranged)}", before[at]["param_names"]
            before[at]["param_names"] = [re.sub(r"^group\d+", prefix, name) for name in names]
            arranged.append((before[at], Source(at)))
        self._groups[:] = [group for group, _ in arranged]
        return [source for _, source in arranged]

    def drop_stale_state(self, state: State, rule_of: Callable[[Group], Rule]) -> None:
        """A tensor that has changed owner keeps its state, if its rule is the same."""
        group_of = {id(param): group for group in self._groups for param in group["params"]}
        for old, params in self._before:
            for param in params:
                new = group_of.get(id(param))
                if new is not old and (new is None or rule_of(new) is not rule_of(old)):
                    state.pop(param, None)
