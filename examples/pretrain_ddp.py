"""Pre-trains a small GPT with DDP and RAdam or Muon, and logs to TensorBoard.

torchrun --nproc-per-node 2 examples/pretrain_ddp.py
torchrun --nproc-per-node 2 examples/pretrain_ddp.py --muon --ema-decay 0.98
torchrun --nproc-per-node 2 examples/pretrain_ddp.py --muon --zero
"""

import argparse
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from ranks import run_on_ranks
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

import mmopt
from mmopt.cli import tiny_gpt


def make_optimizer(model: nn.Module, args: argparse.Namespace) -> Any:
    options: dict[str, Any] = {"lr": 1e-2, "weight_decay": 0.1, "clip_grad_norm": 1.0}
    options |= {"state_dtype": args.state_dtype, "ema_decay": args.ema_decay}
    kind: Any = mmopt.RAdam
    if args.muon:
        kind, groups = mmopt.Muon, mmopt.muon_groups(model, split={"*.attend.weight": 3})
    else:
        groups = [{"params": list(model.parameters()), "decoupled_weight_decay": True}]
    if args.zero:
        return ZeroRedundancyOptimizer(groups, optimizer_class=kind, **options)
    return kind(groups, **options)


def train(args: argparse.Namespace, device: str, shard: Tensor, dev: Tensor) -> None:
    model = tiny_gpt.TinyGPT(width=128, layers=3).to(device)
    replicated = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = make_optimizer(model, args)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.updates)
    writer = SummaryWriter(args.logdir) if dist.get_rank() == 0 else None

    for update in range(1, args.updates + 1):
        optimizer.zero_grad()
        loss = tiny_gpt.loss_on(replicated, tiny_gpt.sample(shard, 16).to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        if writer and (update % 50 == 0 or update == args.updates):
            with nullcontext() if args.ema_decay is None else optimizer.ema_weights():
                held_out = tiny_gpt.held_out_loss([model], dev)
            for name, value in {
                "loss": loss,
                "held_out": held_out,
                "grad_norm": (optimizer.optim if args.zero else optimizer).grad_norm,
            }.items():
                writer.add_scalar(name, value, update)
            print(f"update {update}: held-out loss {held_out:.3f}", flush=True)
    if writer:
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--logdir", default="runs/pretrain")
    parser.add_argument("--muon", action="store_true", help="for the hidden matrices")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8"])
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--zero", action="store_true", help="divides state and work over the ranks")
    either.add_argument("--ema-decay", type=float, help="evaluates the weights' moving average")
    run_on_ranks(partial(train, parser.parse_args()))


if __name__ == "__main__":
    main()
