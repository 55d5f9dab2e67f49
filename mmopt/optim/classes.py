"""The drop-in classes. Each takes its arguments, defaults and docstring from its rule.

Type checkers read classes.pyi in place of this file: tests/programs/write_stub.py writes it.
"""

from ..rules import a2grad, adam, aggmo, classic, layerwise, momentum, muon, prodigy, ranger, recent
from ..rules.definition import Rule
from ..rules.matrix import adafactor, projected, shampoo, swats
from .bases import (
    AdagradBase,
    AggMoBase,
    FromTorch,
    FromTorchOptimizer,
    FusedLAMBBase,
    LionBase,
    TorchAdafactorBase,
)
from .group_rules import BUILT_IN
from .schedule_free import ScheduleFreeBase
from .single import RuleOptimizer


class AdamW(FromTorch):
    rule = adam.adamw


class AdamW8bit(AdamW):
    """AdamW whose state takes about two bytes for each parameter."""

    rule = adam.adamw
    storage_defaults = {**AdamW.storage_defaults, "state_dtype": "int8"}  # noqa: RUF012


class Adam(FromTorch):
    rule = adam.adam


class RAdam(FromTorch):
    rule = adam.radam


class SGD(FromTorch):
    rule = momentum.sgd


class Adadelta(FromTorch):
    rule = classic.adadelta
    positional = "lr rho eps weight_decay foreach"


class Adagrad(AdagradBase):
    rule = classic.adagrad
    positional = "lr lr_decay weight_decay initial_accumulator_value eps foreach"


class Adamax(FromTorch):
    rule = classic.adamax
    positional = "lr betas eps weight_decay foreach"


class ASGD(FromTorch):
    rule = classic.asgd
    positional = "lr lambd alpha t0 weight_decay foreach maximize differentiable capturable"


class NAdam(FromTorch):
    rule = classic.nadam


class RMSprop(FromTorch):
    rule = classic.rmsprop
    positional = (
        "lr alpha eps weight_decay momentum centered capturable foreach maximize differentiable"
    )


class Rprop(FromTorch):
    rule = classic.rprop


class TorchAdafactor(TorchAdafactorBase):
    rule = adafactor.torchadafactor
    positional = "lr beta2_decay eps d weight_decay"


class Muon(RuleOptimizer):
    rule = muon.muon


class Lion(LionBase):
    rule = recent.lion
    positional = "lr betas weight_decay use_triton decoupled_weight_decay"


class AdEMAMix(RuleOptimizer):
    rule = recent.ademamix


class Prodigy(RuleOptimizer):
    rule = prodigy.prodigy


class AdamWScheduleFree(ScheduleFreeBase):
    rule = recent.adamwschedulefree
    positional = "lr betas eps weight_decay warmup_steps r weight_lr_power foreach"


class FusedLAMB(FusedLAMBBase):
    rule = layerwise.fusedlamb


class AggMo(AggMoBase):
    rule = aggmo.aggmo


class QHM(FromTorchOptimizer):
    rule = momentum.qhm
    GRAD, DIRECT = "grad", "direct"


# The rest of torch_optimizer's classes are nothing but their rules.
for _name, _rule in {
    "A2GradExp": a2grad.a2gradexp,
    "A2GradInc": a2grad.a2gradinc,
    "A2GradUni": a2grad.a2graduni,
    "AccSGD": momentum.accsgd,
    "AdaBelief": adam.adabelief,
    "AdaBound": adam.adabound,
    "AdaMod": adam.adamod,
    "Adafactor": adafactor.adafactor,
    "AdamP": projected.adamp,
    "Apollo": layerwise.apollo,
    "DiffGrad": adam.diffgrad,
    "Lamb": layerwise.lamb,
    "NovoGrad": layerwise.novograd,
    "PID": momentum.pid,
    "QHAdam": adam.qhadam,
    "Ranger": ranger.ranger,
    "RangerQH": ranger.rangerqh,
    "RangerVA": ranger.rangerva,
    "SGDP": projected.sgdp,
    "SGDW": momentum.sgdw,
    "SWATS": swats.swats,
    "Shampoo": shampoo.shampoo,
    "Yogi": adam.yogi,
}.items():
    globals()[_name] = type(_name, (FromTorchOptimizer,), {"rule": _rule, "__module__": __name__})

__all__ = [name for name, value in globals().items() if isinstance(getattr(value, "rule", 0), Rule)]
BUILT_IN.update({name.lower(): globals()[name] for name in __all__})
