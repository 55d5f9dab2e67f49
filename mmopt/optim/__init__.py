"""All of `torch.optim`: `from mmopt import optim` takes the place of `from torch import optim`."""

import sys
from typing import TYPE_CHECKING

import torch.optim as _torch_optim
from torch.optim import LBFGS, Optimizer, SparseAdam, lr_scheduler, swa_utils

from .classes import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AdamW8bit,
    AdamWScheduleFree,
    AdEMAMix,
    Lion,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from .classes import TorchAdafactor as Adafactor

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamW8bit",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
]

if not TYPE_CHECKING:  # what only some versions of torch have
    globals().update(
        {n: getattr(_torch_optim, n) for n in _torch_optim.__all__ if n not in __all__}
    )
    __all__ = sorted({*__all__, *_torch_optim.__all__})

# For `from mmopt.optim.lr_scheduler import ...`.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils
