"""What Triton's language has no cheap name for, as csrc/cuda/instructions.cuh."""

import torch
import triton
import triton.language as tl

HAS_PTX = tl.constexpr(not torch.version.hip and not triton.knobs.runtime.interpret)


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
