"""`graphed` where there is no GPU."""

import copy

import pytest
import torch
from reference import assert_same, snapshot
from torch import nn

import mmopt


def test_on_the_cpu_it_calls_the_function():
    def run(model, decorate):
        optimizer = mmopt.AdamW(model.parameters())

        @decorate(optimizer)
        def train(x, *, scale):
            """One step."""
            optimizer.zero_grad()
            (loss := model(x).square().mean() * scale).backward()
            optimizer.step()
            return loss.item()

        assert (train.__name__, train.__doc__) == ("train", "One step.")
        return [train(batch, scale=2.0) for batch in batches], snapshot(optimizer)

    model, batches = nn.Linear(3, 2), torch.randn(5, 4, 3)
    plain = run(copy.deepcopy(model), lambda optimizer: lambda function: function)
    assert_same(run(model, mmopt.graphed), plain)


def test_it_takes_only_fused_optimizers():
    params = list(nn.Linear(3, 2).parameters())
    wrapped = mmopt.Lookahead(torch.optim.SGD(params))
    for given in ([], [print], [torch.optim.SGD(params)], [mmopt.SGD(params), wrapped]):
        with pytest.raises(TypeError, match=r"write @mmopt.graphed\(optimizer\)"):
            mmopt.graphed(*given)
