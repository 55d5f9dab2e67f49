"""Fused PyTorch optimizers, for one model or many."""

import importlib
from typing import TYPE_CHECKING

from . import optim as optim
from .engine.choice import backends as backends
from .optim import LBFGS as LBFGS
from .optim import Optimizer as Optimizer
from .optim import SparseAdam as SparseAdam
from .optim import lr_scheduler as lr_scheduler
from .optim import swa_utils as swa_utils
from .optim.classes import *  # noqa: F403
from .optim.clip import clip_grad_norm_ as clip_grad_norm_
from .optim.lookahead import Lookahead as Lookahead
from .optim.muon import muon_groups as muon_groups
from .optim.registry import available as available
from .optim.registry import create as create
from .optim.registry import get as get
from .optim.single import RuleOptimizer as RuleOptimizer
from .population.optimizer import MultiModelOptimizer as MultiModelOptimizer
from .population.scheduler import MultiModelScheduler as MultiModelScheduler

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .graphs.function import graphed as graphed
    from .stack.module import Stack as Stack
else:
    # Some names of torch.optim are only in some of its versions.
    globals().update(
        {name: getattr(optim, name) for name in optim.__all__ if name not in globals()}
    )
    _classes_and_functions = [name for name, value in globals().items() if callable(value)]
    _LAZY = {"Stack": ".stack.module", "graphed": ".graphs.function"}
    __all__ = sorted({*_classes_and_functions, *optim.__all__, "optim", *_LAZY})

    def __getattr__(name: str) -> object:
        """These need the stack's package, and Stack needs Dynamo, whose import takes a second."""
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)
