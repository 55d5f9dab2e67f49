"""Run under torchrun by test_two_ranks.py. Rank 0 prints a line of JSON for each result."""

import copy
import json
import os
import resource
import warnings
from statistics import median

import peers
import torch
import torch.distributed as dist
from tensors import DEVICE
from timing import assert_backend
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import mmopt
from mmopt.cli import tiny_gpt
from mmopt.cli.stopwatch import seconds


def say(result):
    """A line for below the table, or the arguments of `record`."""
    if dist.get_rank() == 0:
        print(f"result: {json.dumps(result)}", flush=True)


def together(steps, prepare, rounds=15):
    times = {name: [] for name in steps}
    for _ in range(1 + rounds):
        prepare()
        for name, step in steps.items():
            dist.barrier()
            times[name].append(seconds(step))
    return {name: own[1:] for name, own in times.items()}


def stack(width, layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, device=DEVICE) for _ in range(layers)))


def fsdp_step(name, width, layers, target):
    models = [fully_shard(stack(width, layers)) for _ in range(2)]
    ours, theirs = (list(model.parameters()) for model in models)
    steps = {
        "mmopt": (optimizer := mmopt.AdamW(ours, clip_grad_norm=1.0)).step,
        "torch fused": peers.clipped(torch.optim.AdamW(theirs, fused=True), theirs, 1.0),
    }

    def fresh_gradients():
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.empty_like(a)
            a.grad.to_local().uniform_(-1, 1)
            b.grad = a.grad.clone()

    times = together(steps, fresh_gradients, 9)
    torch.testing.assert_close(ours[0].to_local(), theirs[0].to_local(), rtol=0, atol=1e-4)
    assert_backend(optimizer)
    say({"times": times, "targets": (target, target), "suffix": f"[FSDP2, {name}]"})


def sharing_update(name, width, layers):
    """Against the least it could cost: an all-reduce of its bytes, and a step with no peers."""
    model, alone = stack(width, layers), stack(width, layers)
    ours = population(model, clip_grad_norm=1.0, sync_ratio=0)
    for param in alone.parameters():
        param.grad = torch.rand_like(param)
    local = mmopt.AdamW(alone.parameters(), weight_decay=0, clip_grad_norm=1.0)
    flat = torch.zeros(sum(param.numel() for param in model.parameters()), device=DEVICE)
    steps = {"mmopt": ours.step, "all-reduce + step": lambda: (dist.all_reduce(flat), local.step())}
    times = together(steps, lambda: None)
    assert len(ours.buckets()) == 2 * layers
    assert_backend(ours)
    say({"times": times, "targets": (0.83, 0.83), "suffix": f"[sharing, {name}]"})


def divided_muon():
    """Both get the same gradients on every rank, as DDP leaves them."""
    torch.manual_seed(0)
    start = tiny_gpt.TinyGPT(768, 4, 12).to(DEVICE)
    models = [start, copy.deepcopy(start)]
    divided = ZeroRedundancyOptimizer(mmopt.muon_groups(models[0]), mmopt.Muon, clip_grad_norm=1.0)
    whole = mmopt.Muon(mmopt.muon_groups(models[1]), clip_grad_norm=1.0)
    pairs = list(zip(*(model.parameters() for model in models), strict=True))
    for a, b in pairs:
        a.grad = b.grad = torch.randn_like(a)
    times = together({"mmopt": divided.step, "Muon on every rank": whole.step}, lambda: None, 5)
    torch.testing.assert_close(*zip(*pairs, strict=True), rtol=0, atol=2e-4)
    say({"times": times, "targets": (1.6, 1.6), "suffix": "[Muon under ZeRO, width 768]"})


def peak_bytes():
    return (
        torch.cuda.max_memory_allocated()
        if DEVICE == "cuda"
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )


def population(model, **options):
    for param in model.parameters():
        param.grad = torch.rand_like(param)
    return mmopt.MultiModelOptimizer(
        {f"rank{dist.get_rank()}": model}, process_group=dist.group.WORLD, **options
    )


def extra_memory(layers):
    """The peak only ever rises, so sizes must be given smallest first."""
    optimizer = population(
        model := stack(1024, layers), sharing_ratio=0, sync_ratio=0, sync_frequency=1
    )
    optimizer.step()
    size = sum(param.nbytes for param in model.parameters())
    ballast = torch.ones(max(1, peak_bytes() - current_bytes()), dtype=torch.uint8, device=DEVICE)
    before = current_bytes()
    optimizer.sharing_ratio, optimizer.sync_ratio = 0.2, 0.1
    optimizer.step()
    say(
        f"population over ranks, {size / 2**20:.0f} MiB of parameters: "
        f"{(peak_bytes() - before) / 2**20:.0f} MiB more to share and sync"
    )
    del ballast


def current_bytes():
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * resource.getpagesize()


def bytes_sent(name, **options):
    optimizer, sent, all_reduce = (
        population(model := stack(1024, 4), **options),
        [],
        dist.all_reduce,
    )
    dist.all_reduce = lambda tensor, **how: (sent.append(tensor.nbytes), all_reduce(tensor, **how))[
        1
    ]
    time = median(seconds(optimizer.step) for _ in range(10))
    dist.all_reduce = all_reduce
    each = sum(sent) / 10 / sum(param.numel() for param in model.parameters())
    say(
        f"population over ranks, {name}: {each:.2f} bytes per parameter and update "
        f"(DDP: 4), {time * 1e3:.1f} ms for 4M"
    )


warnings.simplefilter("ignore")
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
for layers in (16, 128):
    extra_memory(layers)
bytes_sent("sharing with clipping", clip_grad_norm=1.0)
bytes_sent("sharing without clipping")
bytes_sent("sync every 10, no sharing", sharing_ratio=0, sync_frequency=10)
sharing_update("25M", 1024, 24)
sharing_update("2M in 240 tensors", 128, 120)
fsdp_step("large shards", 2048, 24, 1.35)
fsdp_step("300 small shards", 32, 150, 5)
divided_muon()
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # DTensor's caches keep gloo's threads running, and they can abort Python's shutdown
