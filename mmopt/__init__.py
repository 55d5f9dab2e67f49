"""Fused PyTorch optimizers, for one model or many."""

from .dispatch.choice import backends
from .optim.classes import (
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
    Adafactor,
    Adam,
    AdaMod,
    AdamP,
    AdamW,
    AggMo,
    Apollo,
    DiffGrad,
    FusedLAMB,
    Lamb,
    NovoGrad,
    QHAdam,
    RAdam,
    Ranger,
    RangerQH,
    RangerVA,
    Shampoo,
    Yogi,
)
from .optim.clip import clip_grad_norm_
from .optim.lookahead import Lookahead
from .optim.registry import available, create, get
from .optim.single import RuleOptimizer
from .population.optimizer import MultiModelOptimizer
from .population.scheduler import MultiModelScheduler
from .population.stack.module import Stack

__version__ = "0.1.0"

__all__ = [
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
    "AdaBelief",
    "AdaBound",
    "AdaMod",
    "Adafactor",
    "Adam",
    "AdamP",
    "AdamW",
    "AggMo",
    "Apollo",
    "DiffGrad",
    "FusedLAMB",
    "Lamb",
    "Lookahead",
    "MultiModelOptimizer",
    "MultiModelScheduler",
    "NovoGrad",
    "QHAdam",
    "RAdam",
    "Ranger",
    "RangerQH",
    "RangerVA",
    "RuleOptimizer",
    "Shampoo",
    "Stack",
    "Yogi",
    "available",
    "backends",
    "clip_grad_norm_",
    "create",
    "get",
]
