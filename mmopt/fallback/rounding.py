"""From float32 to 16 bits and back, with the same bits as csrc/core/rounding.h."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..plan.layout import SAMPLES, Noise

_WORD = 0xFFFFFFFF


def scramble(counter: Any, key: Any) -> Any:
    """The hash of a counter's low 32 bits, on Python ints or int64 tensors."""
    x = counter & _WORD
    x = ((x ^ (x >> 16)) * int(Noise.FIRST) ^ key) & _WORD
    x = (x ^ (x >> 15)) * int(Noise.SECOND) & _WORD
    return x ^ (x >> 16)


def _sampled_bits(values: Tensor) -> Tensor:
    bits = values.float().view(torch.int32).long()
    if values.dtype == torch.float16:  # whose subnormals keep their own mantissa
        bits = values.view(torch.int16).long() << 13
    return (bits >> 24 & 0x80) | (bits >> 16 & 0x7F)


def noise_key(counter: Any, seed: Any, param: Tensor, grad: Tensor | None = None) -> Tensor:
    """As in csrc/core/prepare.h. Elements lie along the last axis, which has length 1 in a key."""
    key, turns = scramble(counter, seed), torch.arange(SAMPLES, device=param.device)
    elements = ((key + turns * int(Noise.STRIDE)) & _WORD) * min(param.shape[-1], 2**31 - 1) >> 32
    elements = elements.expand(*param.shape[:-1], SAMPLES)
    bits = _sampled_bits(param.gather(-1, elements)) << 8
    if grad is not None:
        bits |= _sampled_bits(grad.gather(-1, elements))
    return scramble((bits * (scramble(turns, int(Noise.SYNC)) | 1)).sum(-1, keepdim=True), key)


def draws(elements: slice, key: Tensor, count: int) -> list[Tensor]:
    """`count` flat tensors of 16 random bits, for elements that start at a multiple of 8."""
    eighths = torch.arange(elements.start // 8, -(-elements.stop // 8), device=key.device)
    hashes = scramble(eighths, key + (eighths >> 32)).int().unsqueeze(-1)
    places = torch.arange(8 * -(-count // 2), device=key.device)
    taken = []
    for odd in (scramble(places, int(Noise.STRIDE)) | 1).int().split(8):
        product = (hashes * odd).flatten(-2)[..., : elements.stop - elements.start]
        taken += [product >> 16 & 0xFFFF, product & 0xFFFF]
    return taken[:count]


def _add_and_cut(x: Tensor, addend: Tensor | int, bits: int) -> Tensor:
    return ((x.view(torch.int32) + addend) & -(1 << bits)).view(torch.float32)


def round_stochastically(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    size = x.abs()
    in_range = size < torch.finfo(dtype).max  # noise alone must not make a value infinite
    if dtype == torch.bfloat16:
        return torch.where(x.isnan(), x, _add_and_cut(x, noise * in_range, 16)).to(dtype)
    # Subnormals are first moved into the lowest normal binade, whose spacing they share.
    shift = (size < 2**-14).float() * 2**-14
    rounded = (_add_and_cut(size + shift, noise >> 3, 13) - shift).copysign(x)
    return torch.where(in_range, rounded, x).to(dtype)


def dither_of(seed: Tensor | float) -> Any:
    """A number between -2^-24 and 2^-24, from the bits of a float64."""
    if isinstance(seed, Tensor):
        bits: Any = seed.detach().double().view(torch.int64)
    else:
        bits = int(np.float64(seed).view(np.int64))
    return ((scramble(bits, int(Noise.SYNC)) ^ 2**31) - 2**31) * 2**-55


def add_with_dither(x: Tensor, change: Tensor, dither: Any) -> Tensor:
    """In float32 a change below half the last bit would be lost, so up to that much is added."""
    if x.dtype == torch.float32:
        binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
        change = change + (binade * dither).where(change != 0, 0)
    return x + change


def split_master(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The visible parameter, and what its master keeps."""
    if dtype == torch.float16:
        return x.to(dtype), x
    visible = torch.where(x.isnan(), x, _add_and_cut(x, 0x8000, 16))
    return visible.to(dtype), x.view(torch.int32).to(torch.int16)
