"""Population-based training with successive halving, on one Stack.

Small networks learn to tell the arms of a spiral apart, each at a rate of its own. After an odd
round the worst quarter take the weights and optimizer state of the best, and a rate near theirs.
After an even one the worse half is dropped, until one network is left.

    python examples/population_based_training.py
"""

import argparse
import math
import random
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

import mmopt
from mmopt.cli.plot import save_curves

ARMS, BATCH = 3, 64


def spiral(count: int, device: str) -> tuple[Tensor, Tensor]:
    arms, radii = torch.randint(ARMS, (count,)), torch.rand(count).sqrt()
    angles = 2 * math.pi * (1.5 * radii + arms / ARMS) + 0.3 * torch.randn(count)
    points = 2 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return points.to(device), arms.to(device)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, ARMS)
    )


def losses_of(stack: mmopt.Stack, points: Tensor, arms: Tensor) -> Tensor:
    logits = stack(points).transpose(1, 2)  # members x classes x points
    return functional.cross_entropy(logits, arms.expand(len(stack), -1), reduction="none").mean(1)


def exploit_and_explore(optimizer: mmopt.MultiModelOptimizer, ranked: list[str]) -> None:
    groups, quarter = optimizer.model_param_groups, len(ranked) // 4
    for winner, loser in zip(ranked[:quarter], reversed(ranked), strict=False):
        optimizer.copy_model(winner, loser)
        groups[loser][0]["lr"] = groups[winner][0]["lr"] * random.choice([0.5, 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=int, default=64)
    parser.add_argument("--updates", type=int, default=100, help="in each round")
    parser.add_argument("--plot", type=Path, default=Path("population.png"))
    args = parser.parse_args()
    if args.models < 2 or args.updates < 1:
        parser.error("--models must be 2 or more, and --updates 1 or more")
    torch.manual_seed(0)
    random.seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    stack = mmopt.Stack([network() for _ in range(args.models)]).to(device)
    rates = [10 ** random.uniform(-4, -1) for _ in stack]
    optimizer = mmopt.MultiModelOptimizer(stack, lr=rates, clip_grad_norm=1.0)
    held_out, curves = spiral(2000, device), defaultdict(list)
    rounds = 2 * int(math.log2(args.models))
    with tqdm(total=rounds * args.updates, unit="update") as progress:
        for finished in range(1, rounds + 1):
            for _ in range(args.updates):
                optimizer.zero_grad()
                losses_of(stack, *spiral(BATCH, device)).sum().backward()
                optimizer.step()
                progress.update()
            with torch.no_grad():
                losses, order = losses_of(stack, *held_out).sort()  # a NaN comes last
            names = list(stack)
            ranked = [names[row] for row in order.tolist()]
            for label, row in (("best", 0), ("median", len(ranked) // 2), ("worst", -1)):
                curves[label].append((optimizer.step_count, losses[row].item()))
            progress.set_postfix(models=len(stack), best=f"{losses[0]:.3f}")
            if finished % 2:
                exploit_and_explore(optimizer, ranked)
            else:
                for name in ranked[len(ranked) // 2 :]:
                    optimizer.remove_model(name)

    (winner,) = stack
    points, arms = spiral(2000, device)
    accuracy = (stack[winner](points).argmax(1) == arms).float().mean()
    print(save_curves(curves, "held-out loss", args.plot))
    print(f"Model {winner} is left, at the rate {optimizer.param_groups[0]['lr']:.2g}.")
    print(f"Accuracy on fresh points: {accuracy:.3f}")


if __name__ == "__main__":
    main()
