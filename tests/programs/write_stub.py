"""Writes mmopt/optim/classes.pyi, which shows type checkers the arguments of each class."""

import inspect
import textwrap
from pathlib import Path
from typing import Literal, get_origin

import mmopt
from mmopt.optim import classes
from mmopt.rules.ranges import ANY, Range

PATH = Path(classes.__file__).with_suffix(".pyi")
HEADER = """\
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
"""
ALIASES = """
_Rate = float | Tensor
_Numbers = Sequence[float | Tensor] | ArrayLike
"""
WHEN_NOT_NONE = {"foreach": "bool", "fused": "bool", "state_dtype": "torch.dtype | str"}


def type_of(rule, parameter):
    name, default = parameter.name, parameter.default
    declared = next((p.annotation for p in rule.parameters if p.name == name), None)
    if get_origin(declared) is Literal:
        return str(declared).removeprefix("typing.")
    if name == "clip_spikes":
        return 'float | Literal["auto"] | None'
    if isinstance(default, bool | str):
        return type(default).__name__
    if isinstance(default, tuple):
        return "Sequence[float | None]" if None in default else "_Numbers"
    kind = WHEN_NOT_NONE.get(name, "_Rate" if name == "lr" else "float")
    if declared and (rule.annotation(name, Range) or ANY).integer:
        kind = "int"
    return kind + " | None" * (default is None)


def stub():
    kinds = [mmopt.get(name) for name in mmopt.available() if name != "lookahead"]
    shared = [
        parameter
        for name, parameter in kinds[0].signature.parameters.items()
        if name not in ("params", *kinds[0].rule.options, *kinds[0].accepts)
    ]
    bases = {(base.__module__, base.__name__) for kind in kinds for base in kind.__bases__}
    bases = {base for base in bases if base[0] != classes.__name__}
    lines = [HEADER, *(f"from {module} import {name}" for module, name in sorted(bases))]
    lines += [ALIASES, "class _Keywords(TypedDict, total=False):"]
    lines += [f"    {parameter.name}: {type_of(kinds[0].rule, parameter)}" for parameter in shared]
    for kind in kinds:
        arguments = ["self", "params: ParamsT"]
        for parameter in list(kind.signature.parameters.values())[1 : -len(shared)]:
            if parameter.kind == inspect.Parameter.KEYWORD_ONLY and "*" not in arguments:
                arguments.append("*")
            annotated = f"{parameter.name}: {type_of(kind.rule, parameter)}"
            arguments.append(f"{annotated} = {parameter.default!r}")
        lines += ["", f"class {kind.__name__}({kind.__base__.__name__}):"]
        lines += [f"    {name}: str" for name in vars(kind) if name.isupper()]
        unbroken = (argument.replace(" ", "~") for argument in arguments)
        definition = f"def __init__({', '.join(unbroken)}, **more:~Unpack[_Keywords])~->~None:"
        wrapped = textwrap.wrap(definition, 96, subsequent_indent=" " * 4, break_on_hyphens=False)
        lines += [f"    {line}".replace("~", " ") for line in wrapped]
        lines.append(f'        """{inspect.getdoc(kind).splitlines()[0]}"""')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(stub())
