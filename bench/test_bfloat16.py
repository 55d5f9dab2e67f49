"""bfloat16: speed, memory, and whether it trains as float32 does."""

import copy

import peers
import pytest
import torch
from tensors import DEVICE, Field
from timing import ON_AVX2, Entrant
from workloads import SINGLE, mlp

import mmopt
from mmopt.cli import tiny_gpt

OPTIONS = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.0}


def peer_for(name, params):
    if name == "optimi":
        return pytest.importorskip("optimi").AdamW(params, **OPTIONS, kahan_sum=True)
    if name == "torchao":
        return pytest.importorskip("torchao.optim")._AdamW(
            params, **OPTIONS, bf16_stochastic_round=True
        )
    return torch.optim.AdamW(params, **OPTIONS, fused=True)


@pytest.mark.parametrize("peer", ["torch float32", "torch bfloat16", "optimi", "torchao"])
def test_bfloat16(race, peer):
    # torchao compiles once for each shape, so it gets a model with few.
    shapes = list((mlp(*[2048] * 16) if peer == "torchao" else SINGLE["gpt2_small"]).values())
    field = Field(shapes, torch.bfloat16)
    theirs = Field(shapes) if peer == "torch float32" else field
    optimizer = mmopt.AdamW(field.params, **OPTIONS, clip_grad_norm=1e4)
    step = peers.clipped(peer_for(peer, theirs.params), theirs.params, 1e4)
    target = {"torch float32": 2.3, "torch bfloat16": 1.25}.get(peer, 2)
    entrants = {"mmopt": Entrant(optimizer.step, field), peer: Entrant(step, theirs)}
    on_cpu = 2.1 if ON_AVX2 and peer == "torch float32" else target
    race(entrants, 16, (on_cpu, target), optimizer=optimizer, tolerance=0.05)


def test_bytes_per_parameter(note):
    wide, narrow = {"state_dtype": torch.float32}, {"state_dtype": torch.bfloat16}
    masters = {"master_weights": True}
    for dtype, choices in {
        torch.float32: [{}, narrow],
        torch.bfloat16: [{}, masters, wide, masters | wide],
        torch.float16: [{}, narrow, masters],
    }.items():
        for options in choices:
            (field := Field([(10_000,)], dtype)).reset_weights()
            field.fresh_gradients(0)
            (optimizer := mmopt.AdamW(field.params, **options)).step()
            state = sum(
                t.element_size() for t in optimizer.state[field.params[0]].values() if t.ndim
            )
            assert state >= 4
            note(f"{dtype} {options}: {2 * dtype.itemsize + state} bytes per parameter")


def test_fine_tuning_in_bfloat16(note):
    text = tiny_gpt.load_text()

    def train(model, optimizer, part, steps):
        generator = torch.Generator().manual_seed(0)
        for _ in range(steps):
            optimizer.zero_grad()
            tiny_gpt.loss_on(model, tiny_gpt.sample(part, 16, generator).to(DEVICE)).backward()
            optimizer.step()
        return tiny_gpt.held_out_loss([model], text["test"])

    torch.manual_seed(0)
    first, second = text["train"].tensor_split(2)
    base = tiny_gpt.TinyGPT().to(DEVICE)
    losses = {"before": train(base, torch.optim.AdamW(base.parameters(), 3e-3), first, 200)}
    for name, kind, dtype in [
        ("float32", torch.optim.AdamW, torch.float32),
        ("mmopt bfloat16", mmopt.AdamW, torch.bfloat16),
        ("torch bfloat16", torch.optim.AdamW, torch.bfloat16),
    ]:
        model = copy.deepcopy(base).to(dtype)
        losses[name] = train(model, kind(model.parameters(), 5e-5), second, 1500)
    assert losses["float32"] < losses["before"]
    gaps = (
        f"{name} {loss:.4f} ({loss / losses['float32'] - 1:+.2%})" for name, loss in losses.items()
    )
    note(f"held-out loss after 1,500 steps at 5e-5 (target: mmopt within 1%): {', '.join(gaps)}")
