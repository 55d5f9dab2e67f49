"""A Stack's whole training step on a GPU."""

import pytest
import torch
from test_stack import BATCHED, in_loop
from test_stack_training import Runs

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:sync is on")]


@pytest.mark.parametrize("kind", ["activations", "scalar"])
def test_a_whole_step_can_be_captured_in_a_graph(target, kind):
    make, inputs = BATCHED[kind]
    runs = Runs(
        lambda: make().cuda(),
        backend=target.backend,
        sharing_ratio=0.2,
        sync_frequency=2,
        warmup_steps=5,
    )
    (stack, optimizer), (looped, reference) = runs
    batch = inputs().cuda()

    def step():
        optimizer.zero_grad()
        stack(batch).square().sum().backward()
        optimizer.step()

    def step_the_loop():
        reference.zero_grad()
        in_loop(looped, batch).square().sum().backward()
        reference.step()

    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    step_the_loop()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(3):
        batch.copy_(inputs())
        graph.replay()
        step_the_loop()
    runs.check()
