"""The operators that a stack batches, by how it does so.

A name joins a list only by passing torch's own samples, in tests/test_stack_operators.py.
"""

import operator
from typing import Any

import torch
from torch.nn import functional

from ..torch_private import native_functional


def _spellings(names: str) -> set[Any]:
    """Each name as a method, and as a function wherever torch or Python has one."""
    homes = torch, functional, operator, native_functional()
    found = [getattr(home, name, None) for name in names.split() for home in homes]
    return {*names.split(), *filter(callable, found)}


POINTWISE = _spellings("""
    abs acos add addcmul and_ asin atan atan2 atanh bfloat16 bool ceil celu clamp clamp_max
    clamp_min clip clone contiguous cos cosh detach div double elu eq erf exp expm1 float floor
    floordiv full_like ge gelu gt half hardsigmoid hardswish hardtanh int invert isfinite isinf
    isnan le leaky_relu lerp log log10 log1p log2 logical_and logical_not logical_or logsigmoid long
    lt maximum minimum mish mod mul nan_to_num ne neg ones_like or_ pow reciprocal relu relu6 round
    rsqrt selu sigmoid sign silu sin sinh softplus softsign sqrt square sub tan tanh truediv where
    xlogy zeros_like
""")
"""These run on the members' tensors as they are, once their ranks are lined up."""

MAPPED = {torch.linalg.vector_norm} | _spellings("""
    adaptive_avg_pool1d addmm all amax amin any argmax argmin argsort avg_pool1d baddbmm
    binary_cross_entropy binary_cross_entropy_with_logits bmm broadcast_tensors cat chunk concat
    conv_transpose1d conv_transpose2d cosine_similarity cross_entropy cumprod cumsum diagonal diff
    dot einsum expand expand_as flatten flip gather getitem glu huber_loss index_select interpolate
    kl_div l1_loss log_softmax logsumexp masked_fill matmul max max_pool1d mean min mm movedim
    mse_loss mv narrow new_empty new_full new_ones new_zeros nll_loss norm normalize one_hot outer
    pad permute prelu prod repeat repeat_interleave reshape reshape_as rms_norm roll scatter
    scatter_add select smooth_l1_loss softmax sort split squeeze stack std std_mean sum t tile to
    topk transpose tril triu type type_as unbind unflatten unfold unsqueeze var var_mean view
    view_as
""")
"""These go through `torch.vmap`, one at a time."""

ROW_BY_ROW = _spellings("""
    instance_norm setitem _native_multi_head_attention _transformer_encoder_layer_fwd _weight_norm
""")
"""These run once for each member, in a pass that is otherwise batched."""

CONVERSIONS = _spellings("expand_as new_empty new_full new_ones new_zeros to type type_as")
FACTORIES = _spellings("arange empty eye full linspace ones scalar_tensor tensor zeros")
NOISE = _spellings("bernoulli dropout1d dropout2d normal rand rand_like randn randn_like")
FILLS = {"bernoulli_", "normal_", "uniform_"}
QUESTIONS = _spellings("dim numel size")
ARITHMETIC = _spellings("add mul sub truediv")
"""In these, a number that differs between members can be a tensor."""

OUT_OF_PLACE: dict[Any, Any] = {
    **{f"{name}_": name for name in ("add", "sub", "mul", "div", "relu", "clamp", "masked_fill")},
    **{getattr(operator, f"i{n}"): getattr(operator, n) for n in ("add", "sub", "mul", "truediv")},
    **{name: name for name in (*FILLS, operator.setitem)},  # these will write to a copy
}
