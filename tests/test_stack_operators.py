"""Each operator that a Stack batches, on torch's own samples, against a loop."""

import operator
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import mmopt
from mmopt.stack import vetted
from mmopt.stack.rules import RULES

pytestmark = pytest.mark.filterwarnings("ignore")

LISTED = {*vetted.POINTWISE, *vetted.MAPPED, *vetted.ROW_BY_ROW, *RULES}
NAMES = {target for target in LISTED if isinstance(target, str)} | {rule.__name__ for rule in RULES}
NAMES.add("vector_norm")
QUICK = {"clamp", "conv2d", "cross_entropy", "embedding", "getitem", "linear", "matmul", "permute"}
# Python's operators are tested on the samples of torch's.
SYNONYMS = {
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "invert": "bitwise_not",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "truediv": "true_divide",
    "getitem": "__getitem__",
    "clip": "clamp",
    "concat": "cat",
}
# torch has no samples for these, or none without random draws. test_stack.py has them in modules.
IN_MODULES = {
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_weight_norm"),
    *("multi_head_attention_forward", "dropout", "setitem", "new_empty", *vetted.FILLS),
    *("detach", "type", "type_as"),
}


@cache
def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for info in op_db:
        *package, name = info.name.split(".")
        if package in ([], ["nn", "functional"]) or info.name == "linalg.vector_norm":
            found.setdefault(name, []).append(info)
    return found


def function_of(name, info):
    if name in ("einsum", "embedding", "where"):  # their samples have the operands in another order
        return info.op
    if "." in info.name:
        return getattr(functional if "functional" in info.name else torch.linalg, name)
    homes = (operator, torch) if name in SYNONYMS and name != "concat" else (torch,)
    functions = filter(callable, (getattr(home, name, None) for home in homes))
    return next(functions, lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs))


class Applies(nn.Module):
    """Holds the tensors at `own` among a sample's operands, with values of its own."""

    def __init__(self, function, sample, own, row):
        super().__init__()
        self.function, self.own = function, own
        self.operands, self.spec = sample
        for index in own:
            value = self.operands[index].detach().clone(memory_format=torch.contiguous_format)
            is_statistic = function in (functional.batch_norm, functional.instance_norm)
            if not value.is_floating_point():
                value = nn.Buffer(value.flip(-1) if row and value.dim() else value)
            elif is_statistic and index in (1, 2):
                value = nn.Buffer(value * (1 - row / 8))
            else:
                value = nn.Parameter(value * (1 - row / 8))
            setattr(self, f"operand{index}", value)

    def forward(self):
        operands = [
            getattr(self, f"operand{index}") if index in self.own else operand
            for index, operand in enumerate(self.operands)
        ]
        args, kwargs = pytree.tree_unflatten(operands, self.spec)
        return self.function(*args, **kwargs)


def outcome(members, result):
    """The results, the gradients of a random direction, and the buffers."""
    tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    torch.manual_seed(0)
    if live := [tensor for tensor in tensors if tensor.requires_grad]:
        torch.autograd.backward(live, [torch.randn(t.shape, dtype=t.dtype) for t in live])
    grads = [
        torch.zeros_like(p) if p.grad is None else p.grad for m in members for p in m.parameters()
    ]
    return tensors, grads, [buffer for member in members for buffer in member.buffers()]


def cases(name, count):
    """Some samples of each variant. All their tensors differ by member, or the first or last."""
    for info in infos()[SYNONYMS.get(name, name)]:
        dtype = (
            torch.float32 if torch.float32 in info.dtypes and name != "floordiv" else torch.int64
        )
        samples = [s for s in info.sample_inputs("cpu", dtype) if not s.kwargs.get("dropout_p")]
        for number, sample in enumerate(samples[:: -max(1, len(samples) // count)][:count]):
            flat = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
            tensors = [i for i, leaf in enumerate(flat[0]) if isinstance(leaf, torch.Tensor)]
            yield function_of(name, info), flat, (tensors, tensors[:1], tensors[-1:])[number % 3]


def check(name, count):
    reasons = []
    for function, sample, own in cases(name, count):
        looped, members = ([Applies(function, sample, own, row) for row in range(3)] for _ in "ab")
        try:
            results = [member() for member in looped]
            expected = outcome(looped, pytree.tree_map(lambda *t: torch.stack(t), *results))
        except (RuntimeError, TypeError, IndexError):
            continue  # the sample is not one for this spelling, or has no derivative
        stack = mmopt.Stack(members)
        assert_close(outcome(members, stack()), expected, atol=2e-4, rtol=1e-4, equal_nan=True)
        reasons.append(stack.fallback)
    assert None in reasons


@pytest.mark.parametrize("name", sorted(QUICK))
def test_some_samples(name):
    check(name, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NAMES - IN_MODULES))
def test_many_samples(name):
    check(name, 15)
