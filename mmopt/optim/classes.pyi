# Written by tests/programs/write_stub.py from the rules' signatures. Do not edit.
# fmt: off
# ruff: noqa
from collections.abc import Sequence
from math import inf
from typing import Literal, TypedDict, Unpack

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mmopt.optim.bases import AdagradBase
from mmopt.optim.bases import AggMoBase
from mmopt.optim.bases import FromTorch
from mmopt.optim.bases import FromTorchOptimizer
from mmopt.optim.bases import FusedLAMBBase
from mmopt.optim.bases import LionBase
from mmopt.optim.bases import TorchAdafactorBase
from mmopt.optim.schedule_free import ScheduleFreeBase
from mmopt.optim.single import RuleOptimizer

_Rate = float | Tensor
_Numbers = Sequence[float | Tensor] | ArrayLike

class _Keywords(TypedDict, total=False):
    clip_grad_norm: float | None
    backend: str
    step_in_backward: bool
    stochastic_rounding: bool
    master_weights: bool
    state_dtype: torch.dtype | str | None
    ema_decay: float | None
    clip_spikes: float | Literal["auto"] | None
    offload_state: bool

class A2GradExp(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate | None = None, beta: float = 10, lips: float = 10,
        rho: float = 0.5, **more: Unpack[_Keywords]) -> None:
        """A2Grad (arXiv:1810.00553), with the peak of a moving average of deviations."""

class A2GradInc(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate | None = None, beta: float = 10, lips: float = 10,
        **more: Unpack[_Keywords]) -> None:
        """A2Grad (arXiv:1810.00553), weighting past deviations by the square of their step."""

class A2GradUni(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate | None = None, beta: float = 10, lips: float = 10,
        **more: Unpack[_Keywords]) -> None:
        """A2Grad (arXiv:1810.00553), weighting all past deviations equally."""

class AccSGD(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, kappa: float = 1000.0, xi: float = 10.0,
        small_const: float = 0.7, weight_decay: float = 0, **more: Unpack[_Keywords]) -> None:
        """Accelerated SGD (arXiv:1803.05591): a short step, mixed with an average of long ones."""

class AdaBelief(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, amsgrad: bool = False,
        weight_decouple: bool = False, fixed_decay: bool = False, rectify: bool = False,
        **more: Unpack[_Keywords]) -> None:
        """AdaBelief (arXiv:2010.07468): Adam with the variance of g about m in place of v."""

class AdaBound(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        final_lr: float = 0.1, gamma: float = 0.001, eps: float = 1e-08, weight_decay: float = 0,
        amsbound: bool = False, *, base_lr: float | None = None, **more: Unpack[_Keywords]) -> None:
        """AdaBound (arXiv:1902.09843): Adam's rates, held in bounds that close on `final_lr`."""

class Adadelta(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 1.0, rho: float = 0.9, eps: float = 1e-06,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """Adadelta (arXiv:1212.5701), as `torch.optim.Adadelta`: g rms(past steps) / rms(g)."""

class Adafactor(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate | None = None, eps2: _Numbers = (1e-30, 0.001),
        clip_threshold: float = 1.0, decay_rate: float = -0.8, beta1: float | None = None,
        weight_decay: float = 0.0, scale_parameter: bool = True, relative_step: bool = True,
        warmup_init: bool = False, **more: Unpack[_Keywords]) -> None:
        """Adafactor (arXiv:1804.04235): a matrix's second moment is kept as row and column means."""

class Adagrad(AdagradBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, lr_decay: float = 0,
        weight_decay: float = 0, initial_accumulator_value: float = 0, eps: float = 1e-10,
        foreach: bool | None = None, *, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Adagrad (Duchi, Hazan and Singer), as `torch.optim.Adagrad`: g / sqrt(the sum of g^2)."""

class Adam(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, amsgrad: bool = False, *,
        maximize: bool = False, decoupled_weight_decay: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """Adam (Kingma and Ba), as `torch.optim.Adam`."""

class Adamax(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.002, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, foreach: bool | None = None, *,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Adamax (arXiv:1412.6980), as `torch.optim.Adamax`: Adam, over a decaying peak of |g|."""

class AdaMod(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        beta3: float = 0.999, eps: float = 1e-08, weight_decay: float = 0,
        **more: Unpack[_Keywords]) -> None:
        """AdaMod (arXiv:1910.12249): each of Adam's rates is capped by its own moving average."""

class AdamP(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, delta: float = 0.1, wd_ratio: float = 0.1,
        nesterov: bool = False, **more: Unpack[_Keywords]) -> None:
        """AdamP (arXiv:2006.08217): AdamW, less the part of a step that only lengthens a weight."""

class AdamW(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0.01, amsgrad: bool = False, *,
        maximize: bool = False, cautious_decay: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """Adam with decoupled weight decay (arXiv:1711.05101), as `torch.optim.AdamW`."""

class AdamW8bit(AdamW):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0.01, amsgrad: bool = False, *,
        maximize: bool = False, cautious_decay: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """AdamW whose state takes about two bytes for each parameter."""

class AdamWScheduleFree(ScheduleFreeBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.0025, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, warmup_steps: float = 0, r: float = 0.0,
        weight_lr_power: float = 2.0, foreach: bool = True, **more: Unpack[_Keywords]) -> None:
        """Schedule-free AdamW (arXiv:2405.15682), as `schedulefree.AdamWScheduleFree`."""

class AdEMAMix(RuleOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999, 0.9999),
        alpha: float = 5.0, beta3_warmup: float = 0, alpha_warmup: float = 0, eps: float = 1e-08,
        weight_decay: float = 0, **more: Unpack[_Keywords]) -> None:
        """AdEMAMix (arXiv:2409.03137): AdamW, with a second, very slow average of gradients."""

class AggMo(AggMoBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.0, 0.9, 0.99),
        weight_decay: float = 0, **more: Unpack[_Keywords]) -> None:
        """Aggregated momentum (arXiv:1804.00325): the mean of one momentum for each beta."""

class Apollo(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, beta: float = 0.9, eps: float = 0.0001,
        warmup: float = 0, init_lr: float = 0.01, weight_decay: float = 0, *,
        base_lr: float | None = None, **more: Unpack[_Keywords]) -> None:
        """Apollo (arXiv:2009.13586): a quasi-Newton step with a diagonal Hessian B."""

class ASGD(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, lambd: float = 0.0001,
        alpha: float = 0.75, t0: float = 1000000.0, weight_decay: float = 0,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False, *, fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Averaged SGD (Polyak and Juditsky), as `torch.optim.ASGD`. `ax` is the mean after `t0`."""

class DiffGrad(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0.0, **more: Unpack[_Keywords]) -> None:
        """diffGrad (arXiv:1909.11015): Adam, slowed by sigmoid(|change in g|)."""

class FusedLAMB(FusedLAMBBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, bias_correction: bool = True,
        betas: _Numbers = (0.9, 0.999), eps: float = 1e-06, weight_decay: float = 0.01,
        amsgrad: bool = False, adam_w_mode: bool = True, grad_averaging: bool = True,
        set_grad_none: bool = True, max_grad_norm: float = 1.0, use_nvlamb: bool = False,
        **more: Unpack[_Keywords]) -> None:
        """LAMB (arXiv:1904.00962), as `apex.optimizers.FusedLAMB`."""

class Lamb(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-06, weight_decay: float = 0, clamp_value: float = 10, adam: bool = False,
        debias: bool = False, **more: Unpack[_Keywords]) -> None:
        """LAMB (arXiv:1904.00962), as in torch_optimizer: Adam's step, scaled by |p| / |step|."""

class Lion(LionBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.0001, betas: _Numbers = (0.9, 0.99),
        weight_decay: float = 0.0, use_triton: bool = False, decoupled_weight_decay: bool = False,
        *, cautious_decay: bool = False, base_lr: float | None = None,
        **more: Unpack[_Keywords]) -> None:
        """Lion (arXiv:2302.06675), as `lion_pytorch.Lion`."""

class Muon(RuleOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, weight_decay: float = 0.1,
        momentum: float = 0.95, nesterov: bool = True,
        ns_coefficients: _Numbers = (3.4445, -4.775, 2.0315), eps: float = 1e-07, ns_steps: int = 5,
        adjust_lr_fn: Literal[None, 'original', 'match_rms_adamw', 'spectral_unclamped'] = None, *,
        split: int = 1, extra_axes: Literal[None, 'flatten', 'batch'] = None,
        cautious_decay: bool = False, **more: Unpack[_Keywords]) -> None:
        """Muon (Jordan and others, 2024), as `torch.optim.Muon`: momentum, made nearly orthogonal."""

class NAdam(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.002, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """NAdam (Dozat), as `torch.optim.NAdam`: Adam with Nesterov's momentum, which warms up."""

class NovoGrad(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.95, 0),
        eps: float = 1e-08, weight_decay: float = 0, grad_averaging: bool = False,
        amsgrad: bool = False, **more: Unpack[_Keywords]) -> None:
        """NovoGrad (arXiv:1905.11286): momentum over gradients divided by their tensor's norm."""

class PID(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, momentum: float = 0.0,
        dampening: float = 0, weight_decay: float = 0.0, integral: float = 5.0,
        derivative: float = 10.0, **more: Unpack[_Keywords]) -> None:
        """PID ("A PID Controller Approach for Stochastic Optimization of Deep Networks")."""

class Prodigy(RuleOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 1.0, betas: _Numbers = (0.9, 0.999),
        beta3: float | None = None, eps: float = 1e-08, weight_decay: float = 0,
        decouple: bool = True, use_bias_correction: bool = False, safeguard_warmup: bool = False,
        d0: float = 1e-06, d_coef: float = 1.0, growth_rate: float = inf, fsdp_in_use: bool = False,
        slice_p: float = 1, **more: Unpack[_Keywords]) -> None:
        """Prodigy (arXiv:2306.06101), as `prodigyopt.Prodigy`. Leave `lr` at 1."""

class QHAdam(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        nus: _Numbers = (1.0, 1.0), weight_decay: float = 0.0, decouple_weight_decay: bool = False,
        eps: float = 1e-08, **more: Unpack[_Keywords]) -> None:
        """Quasi-hyperbolic Adam (arXiv:1810.06801): each moment is mixed with the latest gradient."""

class QHM(FromTorchOptimizer):
    GRAD: str
    DIRECT: str
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, momentum: float = 0.0, nu: float = 0.7,
        weight_decay: float = 0.0, weight_decay_type: Literal['grad', 'direct'] = 'grad',
        **more: Unpack[_Keywords]) -> None:
        """Quasi-hyperbolic momentum (arXiv:1810.06801): a mix of the momentum and the gradient."""

class RAdam(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, decoupled_weight_decay: bool = False, *,
        maximize: bool = False, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Rectified Adam (arXiv:1908.03265), as `torch.optim.RAdam`."""

class Ranger(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, alpha: float = 0.5, k: int = 6,
        N_sma_threshhold: float = 5, betas: _Numbers = (0.95, 0.999), eps: float = 1e-05,
        weight_decay: float = 0, **more: Unpack[_Keywords]) -> None:
        """RAdam (arXiv:1908.03265) with Lookahead (arXiv:1907.08610)."""

class RangerQH(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        nus: _Numbers = (0.7, 1.0), weight_decay: float = 0.0, k: int = 6, alpha: float = 0.5,
        decouple_weight_decay: bool = False, eps: float = 1e-08, **more: Unpack[_Keywords]) -> None:
        """Quasi-hyperbolic Adam (arXiv:1810.06801) with Lookahead (arXiv:1907.08610)."""

class RangerVA(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, alpha: float = 0.5, k: int = 6,
        n_sma_threshhold: float = 5, betas: _Numbers = (0.95, 0.999), eps: float = 1e-05,
        weight_decay: float = 0, amsgrad: bool = True, transformer: str = 'softplus',
        smooth: float = 50, grad_transformer: Literal['square', 'abs'] = 'square',
        **more: Unpack[_Keywords]) -> None:
        """Adam with a softplus in place of `eps`, and Lookahead (arXiv:1907.08610)."""

class RMSprop(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, alpha: float = 0.99, eps: float = 1e-08,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False,
        capturable: bool = False, foreach: bool | None = None, maximize: bool = False,
        differentiable: bool = False, *, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """RMSprop (Hinton; centered, arXiv:1308.0850), as `torch.optim.RMSprop`: g / rms(g)."""

class Rprop(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, etas: _Numbers = (0.5, 1.2),
        step_sizes: _Numbers = (1e-06, 50), *, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **more: Unpack[_Keywords]) -> None:
        """Rprop (Riedmiller and Braun), as `torch.optim.Rprop`. `lr` is only the first step size."""

class SGD(FromTorch):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, momentum: float = 0,
        dampening: float = 0, weight_decay: float = 0, nesterov: bool = False, *,
        maximize: bool = False, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Gradient descent with heavy-ball or Nesterov momentum, as `torch.optim.SGD`."""

class SGDP(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, momentum: float = 0,
        dampening: float = 0, eps: float = 1e-08, weight_decay: float = 0, delta: float = 0.1,
        wd_ratio: float = 0.1, nesterov: bool = False, **more: Unpack[_Keywords]) -> None:
        """SGDP (arXiv:2006.08217): SGD, less the part of a step that only lengthens a weight."""

class SGDW(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, momentum: float = 0.0,
        dampening: float = 0.0, weight_decay: float = 0.0, nesterov: bool = False,
        **more: Unpack[_Keywords]) -> None:
        """SGD with decoupled weight decay (arXiv:1711.05101)."""

class Shampoo(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.1, momentum: float = 0.0,
        weight_decay: float = 0.0, epsilon: float = 0.0001, update_freq: int = 1,
        **more: Unpack[_Keywords]) -> None:
        """Shampoo (arXiv:1802.09568): a full-matrix preconditioner along each axis."""

class SWATS(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.001, betas: _Numbers = (0.9, 0.999),
        eps: float = 0.001, weight_decay: float = 0, amsgrad: bool = False, nesterov: bool = False,
        **more: Unpack[_Keywords]) -> None:
        """SWATS (arXiv:1712.07628): Adam, until the SGD rate that would match its steps settles."""

class TorchAdafactor(TorchAdafactorBase):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, beta2_decay: float = -0.8,
        eps: Sequence[float | None] = (None, 0.001), d: float = 1.0, weight_decay: float = 0.0, *,
        maximize: bool = False, foreach: bool | None = None, **more: Unpack[_Keywords]) -> None:
        """Adafactor (arXiv:1804.04235), as `torch.optim.Adafactor`: `lr` caps the relative step."""

class Yogi(FromTorchOptimizer):
    def __init__(self, params: ParamsT, lr: _Rate = 0.01, betas: _Numbers = (0.9, 0.999),
        eps: float = 0.001, initial_accumulator: float = 1e-06, weight_decay: float = 0,
        **more: Unpack[_Keywords]) -> None:
        """Yogi ("Adaptive Methods for Nonconvex Optimization"): v moves toward g^2 additively."""
