"""The tables that kernels read. The C++ structs are generated from this file.

A class is a row, and its members are the columns. An *operand* is one int64: an address, with a
`Format` in the bits from `FORMAT_SHIFT` up. An operand of 0 is absent.
"""

from enum import IntEnum, auto

TILE = 2048
"""Elements that one GPU block takes at a time."""
CHUNK = 32768
"""Elements per partial sum of the norm: 16 float32 additions per accumulator on a GPU."""
BLOCK = 256
"""Elements of an 8-bit slot that have one range."""
LEAST_CODED = 4096
"""Tensors with fewer elements keep wider state."""
SAMPLES = 16
"""Elements of a weight, and of its gradient, that go into the key of its rounding noise."""
FORMAT_SHIFT = 60
POOL_LIMIT = 2.0**64
"""From here up a weight's square overflows float32, and it is left out of sync."""
PRESCALE = 2.0**-100
"""Split off a gradient's factor where that would underflow float32."""


class Columns(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Bits(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return 1 << count


# The host sends these four at every step, in one copy.


class Header(Columns):
    """float64: what the policy is told of the whole step. See rules/policy.py."""

    GIVEN_UPDATE = auto()  # the number of this update; negative to count on the device
    RECORDS = auto()  # whether this is an update, which leaves a norm and counts its skips
    CLIPS = auto()  # whether norms are taken for a limit, or to find who overflows
    SKIPS = auto()  # whether a clipped model is skipped if its norm is not finite
    SHARING_RATIO = auto()
    SHARE_EVERY = auto()
    SHARE_SUM = auto()
    SYNC_RATIO = auto()
    SYNC_EVERY = auto()
    SLOW_EVERY = auto()
    WARMUP = auto()
    COSINE_LENGTH = auto()
    SALT = auto()  # added to the update's number, for the noise of tensors that keep no count
    CHECKSUM = auto()  # equal on ranks that are in step


class ModelArgs(Columns):
    """float64, one row for each set of tensors that is clipped together."""

    WEIGHT = auto()
    MAX_NORM = auto()  # negative: no clipping
    COUPLED = auto()  # whether it has a bucket
    PAUSED = auto()
    HAS_GRAD = auto()


class Number(Columns):
    """An option: a float64, unless the int64 after it is the operand of a tensor on the device."""

    VALUE = auto()
    OPERAND = auto()


class TensorRow(Columns):
    """int64, one row per position. A rule's slots follow, two operands each, then its scalars."""

    NUMEL = auto()
    OPTIONS = auto()  # the index of its group's first Number
    MODEL = auto()
    SEED = auto()
    NOISE = auto()  # 1 to round stochastically; 2 if only its 8-bit slots do; or 0
    GRAD = auto()  # an operand, or a NoGrad
    PARAM = auto()
    MASTER = auto()
    AVERAGE = auto()
    AVERAGE_WEIGHT = auto()
    SLOW = auto()
    COUNT = auto()
    SPIKE_FACTOR = auto()  # these four are the scalars of rules/spikes.py, in its order
    SPIKE_NORM = auto()
    SPIKE_RUN = auto()
    SPIKE_SKIPS = auto()


class Scaling(Columns):
    """The first Numbers of a step. Each group's follow."""

    GRAD_SCALE = auto()
    FOUND_INF = auto()


class Rates(Columns):
    """The first Numbers of a group. Its rule's options follow."""

    LR = auto()
    LR_FACTOR = auto()
    EMA_DECAY = auto()
    SLOW_ALPHA = auto()
    CLIP_SPIKES = auto()


# These stay on the device.


class ModelRow(Columns):
    """float64, one row per model: what the policy decided, and what it remembers."""

    UPDATE = auto()
    NORM = auto()  # before clipping, from the last update that clipped
    SKIPPED = auto()  # updates, for any reason
    FAULTS = auto()  # updates skipped for a norm that is not finite
    CONSECUTIVE_SKIPS = auto()  # updates in a row in which that stopped every model
    ACTIVE = auto()
    RESCALED = auto()  # active, and its gradients change
    SLOW_DUE = auto()  # active, and Lookahead pulls it back
    SCALE = auto()
    CLIPPED_NORM = auto()
    RATE = auto()
    GIVES = auto()  # whether its gradients go into the pool
    SHARE = auto()  # its ratio
    SHARE_DUE = auto()
    SYNC = auto()  # the ratio, or 0 if none is due
    OUT_OF_STEP = auto()


class Status(Columns):
    """float64, in host memory, which the policy writes. Each model's FAULTS follow."""

    FAULTS = auto()
    CONSECUTIVE_SKIPS = auto()
    OUT_OF_STEP = auto()
    SKIPPED_TENSOR = auto()  # `prepare` writes this one


class Launch(Columns):
    """int64: the arguments of every kernel. Tables are addresses."""

    DEVICE = auto()
    HEADER = auto()
    MODEL_ARGS = auto()
    NUMBERS = auto()
    ROWS = auto()
    ROW_WORDS = auto()
    MODELS = auto()
    MODEL_COUNT = auto()
    TOTALS = auto()  # the policy's sums over models
    STATUS = auto()
    MEMBERS = auto()
    FIRST_MEMBER = auto()
    MEMBER_COUNT = auto()
    TASKS = auto()
    TILES = auto()
    TILE_COUNT = auto()
    BUCKET_SIZE = auto()  # members in each of this launch's buckets
    SPAN = auto()  # elements that a tile takes from each
    ELEMENTS = auto()
    VARIANT = auto()
    PARTIALS = auto()  # sums[i] adds up partials[offsets[i] : offsets[i + 1]]
    OFFSETS = auto()
    SUMS = auto()
    SUM_COUNT = auto()
    ROLES = auto()
    GATE = auto()  # the ModelRow column that lets the rule run
    STATE_COLUMN = auto()
    OPTION_OFFSET = auto()
    SALT = auto()
    POOL = auto()  # where element 0 of the stream between ranks would lie; 0 to pool in the tile
    POOL_TOTALS = auto()  # likewise bucket 0's weight and number of members, as two float32
    POOL_PLANE = auto()  # bytes from a sum of weights to the importance that went into it


class MemberRow(Columns):
    """int64, one row for each tensor of a launch; a bucket's members are adjacent."""

    ROW = auto()
    FIRST_PARTIAL = auto()
    BUFFER = auto()  # an operand that a stage fills for the next
    STREAM_OFFSET = auto()
    STREAM_BUCKET = auto()


class TileRow(Columns):
    """int32, one row for each tile, or for each chunk of the norm."""

    INDEX = auto()  # within its tensor
    MEMBER = auto()  # the bucket's first; for a chunk, the tensor's row


class TaskRow(Columns):
    """int64, written by `prepare`: all that a block needs of one member, to read in one trip.

    Each slot's operand follows, then that of each slot's ranges, then `Factors` and the rule's
    coefficients. The row is padded to 16 bytes.
    """

    PARAM = auto()
    GRAD = auto()
    NUMEL = auto()
    FLAGS = auto()
    KEY = auto()  # of its rounding noise; the high half is a random int32 for its average
    MASTER = auto()
    AVERAGE = auto()
    OUT = auto()  # where a rule that stores its gradient does so


class Factors(Columns):
    """float32."""

    SCALE = auto()
    WEIGHT = auto()
    SHARE = auto()
    AVERAGE_RATE = auto()


class Format(Columns):
    FLOAT32 = auto()
    BFLOAT16 = auto()
    FLOAT16 = auto()
    SIGNED8 = auto()
    POSITIVE8 = auto()
    FLOAT64 = auto()


class Variant(Columns):
    """What a kernel may assume. A format that it knows costs no branch or register.

    But for the last, gradients are stored as weights are, and rounding is stochastic.
    """

    FLOAT32 = auto()
    BFLOAT16 = auto()
    BFLOAT16_MASTER = auto()
    FLOAT32_INT8 = auto()
    BFLOAT16_INT8 = auto()
    ANY = auto()


class NoGrad(IntEnum):
    TRAINABLE = -1
    FROZEN = -2
    IDLE = -3  # not looked at: the rest of its row is out of date


class Role(Bits):
    """What a launch does beside its rule."""

    COUNTS = auto()
    SHARES = auto()
    SYNCS = auto()
    AVERAGES = auto()
    FROM_BUFFER = auto()  # which holds its gradient, already scaled
    TO_BUFFER = auto()
    ANY_RATE = auto()  # writes weights even at a rate of 0
    FINDS_SPIKES = auto()
    CLIPS_SPIKES = auto()


class Phase(Bits):
    """The parts of the policy's kernel. Shards and ranks add to the sums between them."""

    SQUARES = auto()
    TOTALS = auto()
    DECIDE = auto()


class TensorFlags(Bits):
    PRESENT = auto()  # its weight counts in sync
    STEPS = auto()  # the rule runs on it
    WRITABLE = auto()
    GIVES = auto()  # its gradient counts in sharing
    AVERAGES = auto()
    STOCHASTIC = auto()
    ALIGNED = auto()  # all its arrays start on 16 bytes
    PRESCALED = auto()


class Noise(IntEnum):
    """Odd multipliers of the counter hash, and offsets that set its uses apart."""

    FIRST = 0x7FEB352D
    SECOND = 0x846CA68B
    STRIDE = 0x9E3779B9
    SYNC = 0x3C6EF372
    SALTED = 0x40000000


class Codes(IntEnum):
    """The 8-bit formats; see docs/8-bit.md. A range is an int32 for each `BLOCK` codes."""

    SPECIAL = 32  # in a range: the block has a NaN or an inf
    SHIFT = 31  # in a range: the bits of the float32 that were dropped, less DROPPED if signed
    DROPPED = 20  # the most, unless the block trades bits of mantissa for reach
    MOST_TRADED = 2
    POSITIVE_REACH = 252 << 20  # below the largest value, in bit patterns; a traded bit doubles it
    SIGNED_REACH = 14 << 23
    SPIKE = 24 << 23  # a rise of the largest second moment in one step
    TOP = 253  # the code of a positive block's largest value
    INFINITY = 254
    NAN = 255
    SIGNED_NAN = 128  # which would be -0


# What the guard is told. No kernel reads these.


class Need(Bits):
    """What a step needs of each tensor. A state entry serves one of the first four."""

    RULE = auto()
    MASTER = auto()
    AVERAGE = auto()
    SLOW = auto()
    SYNC = auto()
    GRAD = auto()
    WRITES_GRAD = auto()
    ANY_RATE = auto()
    ONLY_WITH_GRAD = auto()  # a tensor that has none is left for another call


class Size(IntEnum):
    """Of a state entry, unless it is a number of elements."""

    LIKE_PARAM = -1
    PER_BLOCK = -2


class Unplaced(IntEnum):
    """Why a tensor has no launch class."""

    FROZEN = -1  # it needs a new plan if it starts to train
    UNUSABLE = -2  # such as a lazy tensor: a step that needs it raises
    REPEATED = -3  # it is listed earlier too


def task_words(slots: int, coefs: int) -> int:
    """The length of a task's row, in int64."""
    return len(TaskRow) + 2 * slots + 2 * -(-(len(Factors) + coefs) // 4)
