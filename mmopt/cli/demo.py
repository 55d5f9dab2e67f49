"""Trains small transformers as one stack, each on its own shard of text, and again in a loop."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import trange

import mmopt

from .plot import save_curves
from .stock import StockStep
from .stopwatch import seconds
from .tiny_gpt import TinyGPT, held_out_loss, load_text, loss_on, losses_on, sample

LR, CLIP, SHARING, SYNC = 1e-2, 1.0, 0.2, 0.1
WIDTH, BATCH, EVALUATIONS = 32, 2, 8


def _stacked_update(stack: mmopt.Stack) -> Callable[[Tensor, float], None]:
    optimizer = mmopt.MultiModelOptimizer(
        stack, clip_grad_norm=CLIP, sharing_ratio=SHARING, sync_ratio=SYNC, sync_frequency=1
    )

    def update(batches: Tensor, lr: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        losses_on(stack, batches).sum().backward()
        optimizer.step()

    return update


def _looped_update(models: list[TinyGPT]) -> Callable[[Tensor, float], None]:
    lists = [list(model.parameters()) for model in models]
    stock = StockStep(lists, list(zip(*lists, strict=True)), CLIP, SHARING, SYNC)

    def update(batches: Tensor, lr: float) -> None:
        stock.optimizer.param_groups[0]["lr"] = lr
        stock.optimizer.zero_grad()
        for model, batch in zip(models, batches, strict=True):
            loss_on(model, batch).backward()
        stock.step()

    return update


def _run(updates: int, count: int, plot: Path) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, start = load_text(), TinyGPT(WIDTH).to(device)
    shards = text["train"].tensor_split(count)
    ours, theirs = ([copy.deepcopy(start) for _ in range(count)] for _ in range(2))
    runs = {"mmopt.Stack": _stacked_update(mmopt.Stack(ours)), "loop": _looped_update(theirs)}
    firsts = dict(zip(runs, (ours[0], theirs[0]), strict=True))

    times, curves = dict.fromkeys(runs, 0.0), defaultdict(list)
    for update in (progress := trange(1, updates + 1, desc="training", unit="update")):
        batches = torch.stack([sample(shard, BATCH) for shard in shards]).to(device)
        lr = LR * min(1, 20 * update / updates, 2 * (updates - update + 1) / updates)
        for name, run in runs.items():
            times[name] += seconds(partial(run, batches, lr))
        if (updates - update) % max(1, updates // EVALUATIONS) == 0:
            for name, model in firsts.items():
                curves[name].append((update, held_out_loss([model], text["dev"])))
            progress.set_postfix(held_out=f"{curves['mmopt.Stack'][-1][1]:.3f}")

    stacked, looped = times.values()
    print(f"\n{updates} updates of {count} models: forward, backward, clip, share, AdamW and sync")
    print(f"  mmopt.Stack              {stacked:5.1f} s ({looped / stacked:.1f}x as fast)")
    print(f"  a loop in stock PyTorch  {looped:5.1f} s")
    print(save_curves(curves, "held-out loss (nats per byte)", plot))
    print("\nHeld-out loss of the first model, nats per byte")
    for name, points in curves.items():
        print(f"  {name:13}{points[-1][1]:.3f}")


def main(updates: int, count: int, plot: Path) -> None:
    # These models are too small for threads, which stall whenever another process takes a core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _run(updates, count, plot)
    finally:
        torch.set_num_threads(threads)
