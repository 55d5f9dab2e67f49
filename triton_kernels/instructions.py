"""What Triton's language has no cheap name for, as csrc/cuda/instructions.cuh."""

import torch
import triton
import triton.language as tl

HAS_PTX = tl.constexpr(not torch.version.hip and not triton.knobs.runtime.interpret)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """Costs nothing when compiled. The interpreter gives a scalar comparison its operands' type,
    broadcasts it as that, and then cannot use it as a mask."""
    return tl.full((), 1, tl.int1) & condition


@triton.jit
def rough_reciprocal(x: tl.tensor) -> tl.tensor:
    """Triton's own division takes five more instructions, to care for subnormals."""
    if HAS_PTX:
        x = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        x = 1 / x
    return x


@triton.jit
def as_high_half(x: tl.tensor, PAIRED: tl.constexpr) -> tl.tensor:
    """Where two halves came in one word, the compiler would part them before it shifts them."""
    if HAS_PTX and PAIRED:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        x = tl.inline_asm_elementwise(
            code, "=&r,=r,r", [x.to(tl.uint16)], tl.uint32, is_pure=True, pack=2
        )
    else:
        x <<= 16
    return x


@triton.jit
def top_byte(x: tl.tensor, PACKED: tl.constexpr) -> tl.tensor:
    """Where four go into one word, the compiler would shift each before it joins them."""
    if HAS_PTX and PACKED:
        code: tl.constexpr = """{
            .reg .b32 low, high;
            prmt.b32 low, $1, $2, 0x73;
            prmt.b32 high, $3, $4, 0x73;
            prmt.b32 $0, low, high, 0x5410;
        }"""
        x = tl.inline_asm_elementwise(code, "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4)
    else:
        x = (x >> 24).to(tl.uint8)
    return x


@triton.jit
def power_of_two(n: tl.tensor) -> tl.tensor:
    """Seeing a power of two, the compiler would shift and add, where a multiply-add does both."""
    x = 1 << n.to(tl.int32)
    if HAS_PTX:
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1
        )
    return x
