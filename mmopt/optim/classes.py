"""The drop-in classes. Each takes its arguments, defaults and docstring from its rule.

Type checkers read classes.pyi in place of this file: tests/programs/write_stub.py writes it.
"""

from ..rules import a2grad, adam, aggmo, classic, layerwise, momentum, muon, ranger, recent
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


class A2GradExp(FromTorchOptimizer):
    rule = a2grad.a2gradexp


class A2GradInc(FromTorchOptimizer):
    rule = a2grad.a2gradinc


class A2GradUni(FromTorchOptimizer):
    rule = a2grad.a2graduni


class AccSGD(FromTorchOptimizer):
    rule = momentum.accsgd


class AdaBelief(FromTorchOptimizer):
    rule = adam.adabelief


class AdaBound(FromTorchOptimizer):
    rule = adam.adabound


class AdaMod(FromTorchOptimizer):
    rule = adam.adamod


class Adafactor(FromTorchOptimizer):
    rule = adafactor.adafactor


class AdamP(FromTorchOptimizer):
    rule = projected.adamp


class Apollo(FromTorchOptimizer):
    rule = layerwise.apollo


class DiffGrad(FromTorchOptimizer):
    rule = adam.diffgrad


class Lamb(FromTorchOptimizer):
    rule = layerwise.lamb


class NovoGrad(FromTorchOptimizer):
    rule = layerwise.novograd


class PID(FromTorchOptimizer):
    rule = momentum.pid


class QHAdam(FromTorchOptimizer):
    rule = adam.qhadam


class Ranger(FromTorchOptimizer):
    rule = ranger.ranger


class RangerQH(FromTorchOptimizer):
    rule = ranger.rangerqh


class RangerVA(FromTorchOptimizer):
    rule = ranger.rangerva


class SGDP(FromTorchOptimizer):
    rule = projected.sgdp


class SGDW(FromTorchOptimizer):
    rule = momentum.sgdw


class SWATS(FromTorchOptimizer):
    rule = swats.swats


class Shampoo(FromTorchOptimizer):
    rule = shampoo.shampoo


class Yogi(FromTorchOptimizer):
    rule = adam.yogi
