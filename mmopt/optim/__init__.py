"""All of `torch.optim`: `from mmopt import optim` takes the place of `from torch import optim`."""

import sys
from typing import TYPE_CHECKING

import torch
from torch.optim import LBFGS as LBFGS
from torch.optim import Optimizer as Optimizer
from torch.optim import SparseAdam as SparseAdam
from torch.optim import lr_scheduler as lr_scheduler
from torch.optim import swa_utils as swa_utils

from . import classes

Adafactor = classes.TorchAdafactor

if TYPE_CHECKING:
    from .classes import *  # type: ignore[assignment]  # noqa: F403
else:
    __all__ = sorted({*torch.optim.__all__, *classes.__all__})
    for _name in set(__all__) - {"Adafactor"}:
        globals()[_name] = getattr(classes if _name in classes.__all__ else torch.optim, _name)

# These are for `from mmopt.optim.lr_scheduler import ...`.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils
