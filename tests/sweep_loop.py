"""The sweep of examples/sweep.py as one would write it with torch alone: a model at a time."""

import copy

import torch
from torch.nn import functional


def looped_sweep(example, models, trials, train, held_out, shuffles, **options):
    """Each member's best held-out loss, and its weights then."""
    results = []
    for row, (model, trial) in enumerate(zip(models, trials, strict=True)):
        optimizer = torch.optim.AdamW(
            model.parameters(), trial.lr, weight_decay=trial.weight_decay, **options
        )
        features, labels = train.features[row], train.labels[row]
        best_loss, best_epoch, weights = float("inf"), 0, None
        for epoch, shuffle in enumerate(shuffles):
            model.train()
            for rows in shuffle.split(example.BATCH):
                optimizer.zero_grad()
                functional.cross_entropy(model(features[rows]), labels[rows]).backward()
                optimizer.step()
            with torch.no_grad():
                logits = model.eval()(held_out.features[row])
                loss = functional.cross_entropy(logits, held_out.labels[row]).item()
            if loss < best_loss:
                best_loss, best_epoch, weights = loss, epoch, copy.deepcopy(model.state_dict())
            elif epoch - best_epoch == example.PATIENCE:
                break
        results.append((best_loss, weights))
    return results
