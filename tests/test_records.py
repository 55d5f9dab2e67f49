"""The guard's short cut through torch's records, and its way without them."""

import pytest
import torch

import mmopt
from mmopt.plan import records


def test_they_are_found():
    """If a new torch fails this, steps stay right, and those on small tensors get slower."""
    assert records.find() is not None


def test_words_that_miss_a_change_are_not_used(monkeypatch):
    monkeypatch.setattr(records, "TAIL_WORDS", 1)
    assert records.find.__wrapped__() is None


@pytest.mark.skipif("cpu" not in mmopt.backends(), reason="needs the native guard")
@pytest.mark.parametrize("found", [True, False])
def test_a_view_in_place_of_a_weight_is_seen(monkeypatch, found):
    if not found:
        monkeypatch.setattr(records, "find", lambda: None)
    pair = [torch.arange(9.0).view(3, 3).requires_grad_() for _ in range(2)]
    for param, kind in zip(pair, (mmopt.SGD, torch.optim.SGD), strict=True):
        optimizer = kind([param], lr=1.0, momentum=0.5)
        for _ in range(3):
            param.grad = torch.arange(9.0).view(3, 3)
            optimizer.step()
            param.data = param.data.T
    assert torch.equal(*pair)
