"""8-bit state and the moving average: speed, and whether 8 bits train as float32 does."""

import importlib
import os
from itertools import islice
from pathlib import Path
from statistics import mean

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import ON_AVX2, Entrant
from torch import nn
from torch.optim import swa_utils
from torch.optim.lr_scheduler import LambdaLR
from workloads import SINGLE, mlp

import mmopt
from mmopt.cli import tiny_gpt

OPTIONS = {"lr": peers.LR, "betas": peers.BETAS, "eps": peers.EPS, "weight_decay": 0.0}
CLIP, DECAY = 1e4, 0.999
LIBRARIES = ["bitsandbytes", "torchao"]
SEEDS = (0, 1, 2)


def adamw_of(name):
    if name in LIBRARIES:
        return pytest.importorskip(f"{name}.optim").AdamW8bit
    return {"float32": mmopt.AdamW, "mmopt": mmopt.AdamW8bit}[name]


def fused(field):
    return peers.clipped(torch.optim.AdamW(field.params, **OPTIONS, fused=True), field.params, CLIP)


def assert_is_8_bit(optimizer):
    largest = max(optimizer.param_groups[0]["params"], key=torch.numel)
    assert optimizer.state[largest]["exp_avg"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("weights", "peer", "targets"),
    [
        ("bfloat16", "torch fused", (1.7 if ON_AVX2 else 2.5, 3)),
        ("bfloat16", "torch.compile", (2, 2)),
        ("float32", "torch fused", (1.4 if ON_AVX2 else 1.7, 1.7)),
    ],
)
def test_8_bit_against_float32(race, pytestconfig, weights, peer, targets):
    if peer == "torch.compile" and pytestconfig.getoption("--compile") == "none":
        pytest.skip("--compile none")
    shapes, dtype = list(SINGLE["gpt2_small"].values()), getattr(torch, weights)
    ours = Field(shapes, dtype)
    theirs = ours if weights == "float32" else Field(shapes)
    optimizer = mmopt.AdamW8bit(ours.params, **OPTIONS, clip_grad_norm=CLIP)
    entrants = {
        "mmopt": Entrant(optimizer.step, ours),
        peer: Entrant(fused(theirs), theirs)
        if peer == "torch fused"
        else peers.compiled(theirs, [theirs.params], [], CLIP),
    }
    race(entrants, 4 * dtype.itemsize + 4, targets, tolerance=0.1)
    assert_is_8_bit(optimizer)


def test_8_bit_against_other_libraries(race):
    field = Field(list(mlp(*[2048] * 17).values()))  # torchao compiles once for each shape
    optimizer = mmopt.AdamW8bit(field.params, **OPTIONS, clip_grad_norm=CLIP)
    entrants = {"mmopt": Entrant(optimizer.step, field)}
    for name in LIBRARIES:
        theirs = adamw_of(name)(field.params, **OPTIONS)
        entrants[name] = Entrant(peers.clipped(theirs, field.params, CLIP), field)
    race(entrants, 20, (30, None), tolerance=0.1)
    assert_is_8_bit(optimizer)


def test_moving_average(race):
    field = Field(list(SINGLE["gpt2_small"].values()))
    optimizer = mmopt.AdamW(field.params, **OPTIONS, clip_grad_norm=CLIP, ema_decay=DECAY)
    step, update = fused(field), swa_utils.get_ema_multi_avg_fn(DECAY)
    averages = [torch.zeros_like(param) for param in field.params]
    entrants = {
        "mmopt": Entrant(optimizer.step, field),
        "torch fused": Entrant(lambda: (step(), update(averages, field.params, None)), field),
    }
    race(entrants, 40, (1.3, 1.3))
    assert all(optimizer.state[param]["ema_weight"] > 2 for param in field.params)


def train(name, model, losses, steps, lr):
    """With a clip at 1, and a rate that rises for a tenth of the steps and then falls to 0."""
    optimizer = adamw_of(name)(model.parameters(), lr=lr, weight_decay=0.01)
    scheduler = LambdaLR(optimizer, lambda t: min((t + 1) / (0.1 * steps), (1 - t / steps) / 0.9))
    for loss in islice(losses, steps):
        optimizer.zero_grad()
        loss.backward()
        mmopt.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    if name == "mmopt":
        assert_is_8_bit(optimizer)


def listed(scores, digits):
    return f"{mean(scores):.{digits}f} ({', '.join(f'{score:.{digits}f}' for score in scores)})"


@pytest.mark.parametrize("name", ["float32", "mmopt", *LIBRARIES])
def test_pre_training_quality(note, name):
    # Every 32nd token is used, so that blocks mix rows that have gradients with rows that do not.
    vocabulary, steps = 32 * tiny_gpt.VOCABULARY, 600
    text, scores = {part: 32 * tokens for part, tokens in tiny_gpt.load_text().items()}, []
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, generator = tiny_gpt.TinyGPT(64), torch.Generator().manual_seed(seed)
        model.tokens, model.head = nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary)
        nn.init.normal_(model.to(DEVICE).tokens.weight, std=0.1)
        batches = [tiny_gpt.sample(text["train"], 8, generator).to(DEVICE) for _ in range(steps)]
        losses = map(tiny_gpt.loss_on, [model] * steps, batches)
        train(name, model, losses, steps, 5e-3)
        scores.append(tiny_gpt.held_out_loss([model], text["test"]))
    assert name in LIBRARIES or max(scores) < 2.5
    note(f"held-out loss, {name} (target: mmopt within 0.5% of float32): {listed(scores, 4)}")


def classifier_losses(model, batches):
    return (model(**batch).loss for batch in batches)


@pytest.mark.parametrize("name", ["float32", "mmopt", *LIBRARIES])
def test_fine_tuning_quality(note, monkeypatch, name):
    if not (folder := os.environ.get("MMOPT_SST2")):
        pytest.skip("set MMOPT_SST2 to a folder with SST-2's train.tsv and dev.tsv")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    sst2, scores = importlib.import_module("sst2"), []
    rows, held_out = (sst2.load_split(split, Path(folder)) for split in ("train", "dev"))
    for seed in SEEDS[:1] if name in LIBRARIES and DEVICE == "cpu" else SEEDS:
        torch.manual_seed(seed)
        model, tokenizer = sst2.load_classifier("sentence-transformers/all-MiniLM-L6-v2")
        batches = (sst2.encode(tokenizer, batch) for batch in sst2.batches(rows, 16, str(seed)))
        train(name, model.train(), classifier_losses(model, batches), 60, 2e-4)
        scores.append(
            sst2.accuracy([sst2.probabilities(model, tokenizer, held_out, False)], held_out)
        )
    assert name in LIBRARIES or min(scores) > 70
    note(f"SST-2 accuracy, {name} (target: mmopt within float32's spread): {listed(scores, 1)}")
