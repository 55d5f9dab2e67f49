"""The table layouts as plain integers, which is how a Triton kernel can read them."""

from enum import IntEnum
from types import SimpleNamespace

from mmopt.plan import layout


def _plain(row: type[IntEnum]) -> SimpleNamespace:
    return SimpleNamespace(WIDTH=len(row), **{column.name: column.value for column in row})


HEADER = _plain(layout.Header)
MODEL_ARGS = _plain(layout.ModelArgs)
NUMBER = _plain(layout.Number)
TENSOR = _plain(layout.TensorRow)
SCALING = _plain(layout.Scaling)
RATES = _plain(layout.Rates)
MODEL = _plain(layout.ModelRow)
STATUS = _plain(layout.Status)
LAUNCH = _plain(layout.Launch)
MEMBER = _plain(layout.MemberRow)
TASK = _plain(layout.TaskRow)
FACTORS = _plain(layout.Factors)
FORMAT = _plain(layout.Format)
NO_GRAD = _plain(layout.NoGrad)
ROLE = _plain(layout.Role)
PHASE = _plain(layout.Phase)
FLAGS = _plain(layout.TensorFlags)
NOISE = _plain(layout.Noise)
CODES = _plain(layout.Codes)
CHUNK, BLOCK, SAMPLES, FORMAT_SHIFT = (
    layout.CHUNK,
    layout.BLOCK,
    layout.SAMPLES,
    layout.FORMAT_SHIFT,
)
POOL_LIMIT, PRESCALE = layout.POOL_LIMIT, layout.PRESCALE
POSITIVE = 1 << FORMAT.POSITIVE8
CODED = 1 << FORMAT.SIGNED8 | POSITIVE
