"""Takes flat lists of tensors through a step: it keeps the plan true, and runs the launches."""

from ..plan.structure import Grads, StepInputs, Structure
from .config import Action, Schedule, StepConfig
from .engine import Engine
from .launch_list import Commit

__all__ = [
    "Action",
    "Commit",
    "Engine",
    "Grads",
    "Schedule",
    "StepConfig",
    "StepInputs",
    "Structure",
]
