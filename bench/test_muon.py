"""Muon against torch's, in speed and in what it learns."""

import copy
from unittest import mock

import pytest
import torch
from tensors import DEVICE, Field
from timing import Entrant
from workloads import POPULATIONS, gpt2, lora_8b

import mmopt
from mmopt.cli import tiny_gpt
from mmopt.rules.matrix.orthogonal import product_dtype

EMULATES = product_dtype(torch.device(DEVICE), 1024) == torch.float32
"""torch's bfloat16 products then take minutes for a GPT, and would make any target easy."""


def hidden(shapes):
    tables = "wte.weight", "wpe.weight"
    return [
        shape for name, shape in shapes.items() if len(shape) == 2 and not name.endswith(tables)
    ]


WORKLOADS = {
    "gpt_768": (hidden(gpt2(768, 12 if DEVICE == "cuda" else 4)), 1.3),
    "gpt_256": (hidden(gpt2(256)), 2),
    "lora": (hidden(lora_8b())[:224], 8),
    "small_mlps": ([shape for model in POPULATIONS["small_mlps"] for shape in hidden(model)], 6),
}


def in_float32(step):
    """torch's step, with its one cast to bfloat16 made a copy."""
    to = torch.Tensor.to

    def widened(tensor, *arguments, **options):
        if options.get("dtype") == torch.bfloat16:
            options["dtype"] = torch.float32
        return to(tensor, *arguments, **options)

    def run():
        with mock.patch.multiple(torch.Tensor, bfloat16=torch.Tensor.clone, to=widened):
            step()

    return run


@pytest.mark.parametrize("workload", WORKLOADS)
def test_muon(race, workload):
    shapes, target = WORKLOADS[workload]
    field = Field(shapes)
    ours, theirs = (kind(field.params, weight_decay=0) for kind in (mmopt.Muon, torch.optim.Muon))
    entrants = {"mmopt": Entrant(ours.step, field)}
    if EMULATES and workload.startswith("gpt"):
        entrants["torch in float32"] = Entrant(in_float32(theirs.step), field)
    else:
        entrants["torch"] = Entrant(theirs.step, field)
    race(entrants, targets=(target, None), tolerance=0.05)


def held_out_after(model, optimizers, clips, text, updates=300):
    batches = torch.Generator().manual_seed(0)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, updates) for each in optimizers]
    for _ in range(updates):
        model.zero_grad()
        tiny_gpt.loss_on(model, tiny_gpt.sample(text["train"], 16, batches).to(DEVICE)).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (*optimizers, *schedulers):
            each.step()
    return tiny_gpt.held_out_loss([model], text["dev"])


def test_a_small_gpt_learns_as_much_as_under_torch(note):
    text, options = tiny_gpt.load_text(), {"lr": 1e-2, "weight_decay": 0.1}
    torch.manual_seed(0)
    twin = copy.deepcopy(model := tiny_gpt.TinyGPT().to(DEVICE))
    ours = [mmopt.Muon(mmopt.muon_groups(model), clip_grad_norm=1.0, **options)]
    matrices, rest = (group["params"] for group in mmopt.muon_groups(twin))
    theirs = [
        torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(rest, **options),
    ]
    found = held_out_after(model, ours, False, text)
    expected = held_out_after(twin, theirs, True, text)
    note(f"small GPT, held-out loss: Muon {found:.4f}; torch's Muon and AdamW {expected:.4f}")
    assert found < min(1.01 * expected, 2.5)
