"""A sweep over rate, weight decay and dropout, by five folds, as one Stack with early stopping.

The data is Breast Cancer Wisconsin (Diagnostic), by W. H. Wolberg, W. N. Street and
O. L. Mangasarian, from the UCI Machine Learning Repository. scikit-learn ships a copy, so nothing
is downloaded. A member stops on the fold that scores it, so the scores are a little optimistic.

    python examples/sweep.py
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.nn import functional

import mmopt
from mmopt.cli.plot import save_curves

FOLDS, BATCH, PATIENCE = 5, 16, 8


class Trial(NamedTuple):
    lr: float
    weight_decay: float
    dropout: float


TRIALS = [Trial(*values) for values in itertools.product((3e-4, 1e-3, 3e-3), (0, 0.3), (0, 0.3))]


class Split(NamedTuple):
    """Each has a row for each member: all folds of the first trial, then those of the next."""

    features: Tensor
    labels: Tensor


class Result(NamedTuple):
    curves: Tensor
    """Held-out losses, epochs x members. A member's stay level once it has stopped."""
    weights: list[dict[str, Tensor]]
    """Each member's best."""


def load_folds(trials: int, device: str) -> tuple[Split, Split]:
    """The training rows and the held-out ones. Each fold is scaled by its training rows alone."""
    features, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    order, size = torch.randperm(len(labels)), len(labels) // FOLDS
    rows = torch.stack([order.roll(-fold * size) for fold in range(FOLDS)]).repeat(trials, 1)
    features, labels = features[rows].float().to(device), labels[rows].to(device)
    spread, mean = torch.std_mean(features[:, size:], dim=1, keepdim=True)
    features = (features - mean) / spread
    return Split(features[:, size:], labels[:, size:]), Split(features[:, :size], labels[:, :size])


def network(dropout: float) -> nn.Module:
    return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 2))


def losses_of(stack: mmopt.Stack, features: Tensor, labels: Tensor) -> Tensor:
    logits = stack.each(features).transpose(1, 2)  # members x classes x rows
    return functional.cross_entropy(logits, labels, reduction="none").mean(1)


def sweep(
    stack: mmopt.Stack, trials: list[Trial], train: Split, held_out: Split, shuffles: Tensor
) -> Result:
    """`trials` has each member's, and `shuffles` the order of the training rows in each epoch."""
    optimizer = mmopt.MultiModelOptimizer(
        stack,
        lr=[trial.lr for trial in trials],
        weight_decay=[trial.weight_decay for trial in trials],
    )
    names, curves = list(stack), []
    best = [(float("inf"), 0, _copy_of(model)) for model in stack.values()]
    for epoch, shuffle in enumerate(shuffles):
        stack.train()
        for rows in shuffle.split(BATCH):
            optimizer.zero_grad()
            losses_of(stack, train.features[:, rows], train.labels[:, rows]).sum().backward()
            optimizer.step()
        stack.eval()
        with torch.no_grad():
            curves.append(losses_of(stack, *held_out).cpu())
        for row, loss in enumerate(curves[-1].tolist()):
            best_loss, best_epoch, _ = best[row]
            if loss < best_loss:
                best[row] = loss, epoch, _copy_of(stack[names[row]])
            elif epoch - best_epoch == PATIENCE:
                optimizer.pause_model(names[row])
        if len(optimizer.paused) == len(stack):
            break
    return Result(torch.stack(curves), [weights for _, _, weights in best])


def _copy_of(model: nn.Module) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in model.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=30, help="at most")
    parser.add_argument("--plot", type=Path, default=Path("sweep.png"))
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train, held_out = load_folds(len(TRIALS), device)
    trials = [trial for trial in TRIALS for _ in range(FOLDS)]
    stack = mmopt.Stack([network(trial.dropout) for trial in trials]).to(device)
    shuffles = torch.rand(args.epochs, train.labels.shape[1], device=device).argsort()
    result = sweep(stack, trials, train, held_out, shuffles)

    for model, weights in zip(stack.values(), result.weights, strict=True):
        model.load_state_dict(weights)
    with torch.no_grad():
        losses = losses_of(stack, *held_out).view(-1, FOLDS).mean(1)
        correct = stack.each(held_out.features).argmax(2) == held_out.labels
    accuracies = correct.float().view(len(TRIALS), -1).mean(1)
    epochs = 1 + result.curves.nan_to_num(torch.inf).argmin(0).view(-1, FOLDS).float().mean(1)
    ranked = losses.argsort().tolist()  # A NaN comes last.
    print("rank    rate  decay  dropout    loss  accuracy  best epoch")
    for rank, row in enumerate(ranked, 1):
        lr, decay, dropout = TRIALS[row]
        print(
            f"{rank:4}  {lr:6g}  {decay:5g}  {dropout:7g}  {losses[row]:6.4f}  "
            f"{accuracies[row]:8.3f}  {epochs[row]:10.1f}"
        )
    steps = len(shuffles[0].split(BATCH))
    means = result.curves.view(-1, len(TRIALS), FOLDS).mean(2)
    curves = {
        "rate {:g}, decay {:g}, dropout {:g}".format(*TRIALS[row]): [
            (steps * epoch, loss) for epoch, loss in enumerate(means[:, row].tolist(), 1)
        ]
        for row in ranked[:10]  # More would repeat the colours.
    }
    print(save_curves(curves, "held-out loss", args.plot))


if __name__ == "__main__":
    main()
