"""All that the host sends at a step, in one piece of memory: settings, options and addresses."""

import struct
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from .layout import Header, ModelArgs, Number, Scaling

_HEADER = struct.Struct(f"{len(Header)}d")
_SCALING = struct.Struct("dq" * len(Scaling))


class StepArgs:
    """`offsets` gives the word at which each table starts, under its name in `Launch`."""

    def __init__(self, models: int, numbers: int, positions: int, row_words: int) -> None:
        sizes = len(Header), models * len(ModelArgs), numbers * len(Number), positions * row_words
        *starts, words = accumulate(sizes, initial=0)
        self.offsets = dict(zip(("header", "model_args", "numbers", "rows"), starts, strict=True))
        self.words = np.zeros(words + 1, np.int64)
        self.host = torch.from_numpy(self.words)
        reals = self.words.view(np.float64)
        self.header = reals[: starts[1]]
        self.models = reals[starts[1] : starts[2]].reshape(models, len(ModelArgs))
        self.numbers = reals[starts[2] : starts[3]].reshape(numbers, len(Number))
        self.values = reals[starts[2] + Number.VALUE : starts[3] : len(Number)]
        self.operands = self.words[starts[2] + Number.OPERAND : starts[3] : len(Number)]
        self.rows = self.words[starts[3] : words].reshape(positions, row_words)
        self._bytes, self._numbers_at = self.words.data.cast("B"), 8 * starts[2]
        self._per_model: object = None

    def fill(
        self,
        header: Sequence[float],
        grad_scale: float,
        found_inf: float,
        weights: Sequence[float],
        limits: Sequence[float | None],
        paused: Sequence[bool],
    ) -> None:
        """Writes what the guard does not."""
        _HEADER.pack_into(self._bytes, 0, *header)
        _SCALING.pack_into(self._bytes, self._numbers_at, grad_scale, 0, found_inf, 0)
        if (weights, limits, paused) != self._per_model:
            self.models[:, ModelArgs.WEIGHT] = weights
            self.models[:, ModelArgs.MAX_NORM] = [
                -1 if limit is None else limit for limit in limits
            ]
            self.models[:, ModelArgs.PAUSED] = paused or 0
            self._per_model = weights, limits, paused
