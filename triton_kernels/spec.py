"""What a kernel may assume at compile time."""

from typing import NamedTuple


class Spec(NamedTuple):
    digest: str
    """Of the rule, the policy and the tables, which Triton's cache would not otherwise notice."""
    options: int = 0
    coefs: int = 0
    slots: int = 0
    stored_slots: int = 0
    scalars: int = 0
    sums: int = 0
    task_words: int = 0
    writes_param: bool = False
    stores_grad: bool = False
    reads_grad: bool = False
    does_anything: bool = False
    param_formats: int = 0
    """A bit for each format that occurs. The others cost nothing."""
    grad_formats: int = 0
    out_formats: int = 0
    slot_formats: tuple[int, ...] = ()
    """None at all for a slot that no tensor has, which then takes no registers."""
    has_codes: bool = False
    deciding_format: int = 0
    """The bit of the 8-bit format whose slots decide how far a block reaches."""
    has_masters: bool = False
    always_masters: bool = False
    has_noise: bool = False
    always_stochastic: bool = False
    rough: bool = False
    """Arithmetic may be approximate, since its results are about to lose 16 bits or more."""
    averages: bool = False
    shares: bool = False
    syncs: bool = False
    streamed: bool = False
    """The pool comes from other ranks."""
    side_by_side: int = 1
    """Members that a program takes at a time."""
    all_at_once: bool = True
    span: int = 0
    width: int = 0
    """Of the last axis: a block of codes, or a line of cache so that a warp has four members."""
    grain: int = 8
    """Vectors move only tiles that are a multiple of this: of a pack, or of a block of codes."""
    piece: int = 0
    """Elements to take at a time where they cannot be moved as vectors."""
