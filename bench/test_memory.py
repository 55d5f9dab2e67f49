"""A step during the backward pass and offloaded state: memory, time, and what is learned."""

import copy
import importlib
import inspect
import os
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import mean, median

import pytest
import torch
from tensors import DEVICE
from test_8_bit import SEEDS, listed
from timing import in_turn, peak_bytes
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import mmopt
from mmopt.cli import tiny_gpt
from mmopt.cli.stopwatch import seconds

MODELS = {
    "100M": lambda: tiny_gpt.TinyGPT(1024, 8, 16),
    "400_small": lambda: tiny_gpt.TinyGPT(32, 33, 2),
}
ROWS = 64 if DEVICE == "cuda" else 8
"""Of 48 tokens each."""
on_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="offloading needs a GPU")


def training_step(start, make_update):
    """A step of a bfloat16 copy of `start`. `make_update` gives the call that ends it."""
    model = copy.deepcopy(start).to(DEVICE, torch.bfloat16)
    update = make_update(model)
    batch = tiny_gpt.sample(tiny_gpt.load_text()["train"], ROWS, torch.Generator()).to(DEVICE)

    def step():
        (loss := tiny_gpt.loss_on(model, batch)).backward()
        update()
        return loss

    return step


def ours(model, **options):
    optimizer = mmopt.AdamW8bit(model.parameters(), 1e-4, **options)

    def update():
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.backends_used == {DEVICE}

    return update


def torch_from_hooks(model):
    """torch's own recipe, with its fastest AdamW."""

    def step(optimizer, param):
        optimizer.step()
        param.grad = None

    for param in model.parameters():
        optimizer = torch.optim.AdamW([param], 1e-4, fused=True)
        param.register_post_accumulate_grad_hook(partial(step, optimizer))
    return lambda: None


def no_optimizer(model):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    return lambda: None


def checked_times(steps, rounds):
    for name, step in steps.items():
        first, *_, last = (step().item() for _ in range(3))
        assert last < first, f"{name} does not train"
    return in_turn(steps, rounds)


@pytest.mark.parametrize(("size", "most"), [("100M", 1.05), ("400_small", 1.3)])
def test_step_in_backward(record, size, most):
    torch.manual_seed(0)
    start, ways = MODELS[size](), {"mmopt": partial(ours, step_in_backward=True)}
    ways |= {"ordinary": partial(ours, clip_grad_norm=1.0), "torch from hooks": torch_from_hooks}
    steps = {name: training_step(start, way) for name, way in ways.items()}
    times = checked_times(steps, 7 if size == "100M" else 31)
    record(times, (1 / most, 1 / most), "ordinary", " against a clipped step")
    record(times, (2, 2), "torch from hooks", " against hooks")


def test_bytes_for_each_parameter(note):
    """A run with no optimizer holds the weights, the activations and one gradient."""
    start = MODELS["100M"]()
    count = sum(param.numel() for param in start.parameters())

    def peak(way):
        return peak_bytes(lambda: [step() for step in [training_step(start, way)] * 2]) / count

    start, ways = start.bfloat16(), {"ordinary (6.03)": {"clip_grad_norm": 1.0}}
    ways["step_in_backward (target 4.3)"] = {"step_in_backward": True}
    if DEVICE == "cuda":
        ways["with offload_state (target 2.3)"] = {"step_in_backward": True, "offload_state": True}
    floor = peak(no_optimizer)
    for name, options in ways.items():
        total = peak(partial(ours, **options))
        note(f"bytes a parameter, {name}: {total - floor + 2:.2f}; {total:.2f} with activations")


@on_a_gpu
def test_offloaded_state_against_the_bus(note):
    params = [torch.randn(1 << 25, device=DEVICE).bfloat16() for _ in range(8)]
    for param in params:
        param.grad = torch.randn_like(param)
    (optimizer := mmopt.AdamW8bit(params, offload_state=True)).step()
    size = sum(t.nbytes for entries in optimizer.state.values() for t in entries.values())
    hosts = [torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    gpus, side = [host.to(DEVICE) for host in hosts], torch.cuda.Stream()

    def both_ways():
        gpus[0].copy_(hosts[0], non_blocking=True)
        with torch.cuda.stream(side):
            hosts[1].copy_(gpus[1], non_blocking=True)

    bus = (1 << 28) / median(seconds(both_ways) for _ in range(7))
    rate = size / median(seconds(optimizer.step) for _ in range(7))
    assert optimizer.state[params[0]]["step"] == 8
    note(f"offloaded state: {rate / bus:.0%} of the bus's {bus / 1e9:.1f} GB/s (target 80%)")


@on_a_gpu
def test_offloaded_step_against_torchao(record):
    offloading = pytest.importorskip("torchao.optim").CPUOffloadOptimizer

    def torchao(model):
        options = {"offload_gradients": True, "fused": True, "lr": 1e-4}
        optimizer = offloading(model.parameters(), torch.optim.AdamW, **options)
        return lambda: (optimizer.step(), optimizer.zero_grad())

    start = tiny_gpt.TinyGPT(2048, 12, 16)
    ways = {"mmopt": partial(ours, step_in_backward=True, offload_state=True), "torchao": torchao}
    record(checked_times({n: training_step(start, way) for n, way in ways.items()}, 7), (None, 3))


CLIPS = {
    "no clip": {},
    "global clip": {"clip_grad_norm": 1.0},
    "in backward": {"step_in_backward": True},
}


def train(model, losses, steps, lr, spikes=False, **options):
    """With `spikes`, the loss is 100 times as large at ten places."""
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = mmopt.AdamW8bit(params, lr, **options)
    schedule = LambdaLR(optimizer, lambda t: min((t + 1) / (0.1 * steps), (1 - t / steps) / 0.9))
    for step, loss in enumerate(islice(losses, steps)):
        (loss * (100 if spikes and step % (steps // 10) == steps // 20 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def on_text(model, text, seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield tiny_gpt.loss_on(model, tiny_gpt.sample(text, 8, generator).to(DEVICE))


def pre_training(seed, **options):
    model, text = tiny_gpt.TinyGPT(64).to(DEVICE, torch.bfloat16), tiny_gpt.load_text()
    train(model, on_text(model, text["train"], seed), 400, 5e-3, **options)
    return tiny_gpt.held_out_loss([model], text["test"])


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@cache
def pre_trained():
    torch.manual_seed(0)
    model = tiny_gpt.TinyGPT(64).to(DEVICE)
    train(model, on_text(model, tiny_gpt.load_text()["train"], 0), 400, 5e-3)
    return model


def lora(seed, **options):
    """Adapts a model of Python's manual to Python's source."""
    model = copy.deepcopy(pre_trained()).requires_grad_(False)
    torch.manual_seed(seed)
    for block in model.blocks:
        for name in ("attend", "project", "widen", "narrow"):
            setattr(block, name, LoRA(getattr(block, name)))
    source = torch.tensor(list(inspect.getsource(inspect).encode("ascii", "replace")))
    model.to(DEVICE, torch.bfloat16)
    train(model, on_text(model, source[:-10000], seed), 200, 5e-3, **options)
    return tiny_gpt.held_out_loss([model], source[-10000:])


def sst2(seed, **options):
    if not (folder := os.environ.get("MMOPT_SST2")):
        pytest.skip("set MMOPT_SST2 to a folder with SST-2's train.tsv and dev.tsv")
    data = importlib.import_module("sst2")
    rows, held_out = (data.load_split(split, Path(folder)) for split in ("train", "dev"))
    model, tokenizer = data.load_classifier("sentence-transformers/all-MiniLM-L6-v2")
    batches = (data.encode(tokenizer, batch) for batch in data.batches(rows, 16, str(seed)))
    model.bfloat16().train()
    train(model, (model(**batch).loss for batch in batches), 100, 1e-4, **options)
    predicted = data.probabilities(model, tokenizer, held_out, False)
    labels = torch.tensor([float(label) for _, label in held_out])
    return nn.functional.binary_cross_entropy(predicted, labels).item()


@pytest.mark.parametrize("spikes", [False, True], ids=["steady", "spikes"])
@pytest.mark.parametrize("task", [pre_training, lora, sst2])
def test_clipping_quality(note, monkeypatch, task, spikes):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    losses = {name: [] for name in CLIPS if spikes or name != "no clip"}
    for name, scores in losses.items():
        for seed in SEEDS:
            torch.manual_seed(seed)
            scores.append(task(seed, spikes=spikes, **CLIPS[name]))
    gap = mean(losses["in backward"]) / mean(losses["global clip"]) - 1
    cells = "; ".join(f"{name} {listed(scores, 3)}" for name, scores in losses.items())
    note(f"held-out loss, {task.__name__}, {spikes=}: {cells}: {gap:+.1%} (target +1.5%)")
