"""Fused PyTorch optimizers, for one model or many."""

from typing import TYPE_CHECKING

from . import optim
from .engine.choice import backends
from .graphs.function import graphed
from .optim import LBFGS, Optimizer, SparseAdam, lr_scheduler, swa_utils
from .optim.classes import (
    ASGD,
    PID,
    QHM,
    SGD,
    SGDP,
    SGDW,
    SWATS,
    A2GradExp,
    A2GradInc,
    A2GradUni,
    AccSGD,
    AdaBelief,
    AdaBound,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdaMod,
    AdamP,
    AdamW,
    AdamW8bit,
    AdamWScheduleFree,
    AdEMAMix,
    AggMo,
    Apollo,
    DiffGrad,
    FusedLAMB,
    Lamb,
    Lion,
    Muon,
    NAdam,
    NovoGrad,
    QHAdam,
    RAdam,
    Ranger,
    RangerQH,
    RangerVA,
    RMSprop,
    Rprop,
    Shampoo,
    Yogi,
)
from .optim.clip import clip_grad_norm_
from .optim.lookahead import Lookahead
from .optim.muon import muon_groups
from .optim.registry import available, create, get
from .optim.single import RuleOptimizer
from .population.optimizer import MultiModelOptimizer
from .population.scheduler import MultiModelScheduler

if TYPE_CHECKING:
    from .stack.module import Stack

__version__ = "0.2.0"

__all__ = [
    "ASGD",
    "LBFGS",
    "PID",
    "QHM",
    "SGD",
    "SGDP",
    "SGDW",
    "SWATS",
    "A2GradExp",
    "A2GradInc",
    "A2GradUni",
    "AccSGD",
    "AdEMAMix",
    "AdaBelief",
    "AdaBound",
    "AdaMod",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamP",
    "AdamW",
    "AdamW8bit",
    "AdamWScheduleFree",
    "Adamax",
    "AggMo",
    "Apollo",
    "DiffGrad",
    "FusedLAMB",
    "Lamb",
    "Lion",
    "Lookahead",
    "MultiModelOptimizer",
    "MultiModelScheduler",
    "Muon",
    "NAdam",
    "NovoGrad",
    "Optimizer",
    "QHAdam",
    "RAdam",
    "RMSprop",
    "Ranger",
    "RangerQH",
    "RangerVA",
    "Rprop",
    "RuleOptimizer",
    "Shampoo",
    "SparseAdam",
    "Stack",
    "Yogi",
    "available",
    "backends",
    "clip_grad_norm_",
    "create",
    "get",
    "graphed",
    "lr_scheduler",
    "muon_groups",
    "optim",
    "swa_utils",
]

if not TYPE_CHECKING:  # what only some versions of torch.optim have
    globals().update({name: getattr(optim, name) for name in optim.__all__ if name not in __all__})

    def __getattr__(name: str) -> type:
        """Stack needs Dynamo, whose import takes a second."""
        if name != "Stack":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .stack.module import Stack

        return Stack
