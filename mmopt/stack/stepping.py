"""Gives an optimizer the members' gradients as rows of stacked ones, with no work for each."""

from operator import is_

from torch import Tensor

from .columns import Column


class StepGradients:
    """For one list of parameters."""

    def __init__(self, params: list[Tensor], columns: list[Column]) -> None:
        self._params, self._offered, listed = params, columns, set(map(id, params))
        self._columns = [c for c in columns if listed.issuperset(map(id, c.members))]
        places = {
            id(member): (number, row)
            for number, column in enumerate(self._columns)
            for row, member in enumerate(column.members)
        }
        self._others = [param for param in params if id(param) not in places]
        places |= {id(p): (at, -1) for at, p in enumerate(self._others, len(self._columns))}
        self._sources = [places[id(param)][0] for param in params]
        self._rows = [places[id(param)][1] for param in params]

    def is_for(self, params: list[Tensor], columns: list[Column]) -> bool:
        is_same = len(params) == len(self._params) and all(map(is_, params, self._params))
        return is_same and columns == self._offered

    def read(self) -> tuple[list[Tensor | None], list[int]]:
        if any(column.has_own_gradients() or not column.trains_alike() for column in self._columns):
            return [param.grad for param in self._params], [-1] * len(self._params)
        grads = [
            *(column.stacked.grad for column in self._columns),
            *(p.grad for p in self._others),
        ]
        return list(map(grads.__getitem__, self._sources)), self._rows

    def clear(self) -> None:
        for column in self._columns:
            column.clear_gradients()
        for param in self._others:
            param.grad = None
