"""Fine-tunes several models together on SST-2.

Run it again with the same arguments to resume from the last checkpoint in --out.
"""

import argparse
import copy
import hashlib
import os
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import sst2
import torch
from tqdm import tqdm

import mmopt
from mmopt.cli.plot import save_curves

MODELS = ["google-bert/bert-base-uncased", "openai-community/gpt2", "FacebookAI/roberta-base"]
WEIGHTS = [1.0, 0.7, 1.3]
HEADS = ("classifier", "score")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help="Hub names or folders; one may be repeated")
    add("--weights", nargs="+", type=float, help="one per model; 1.0 0.7 1.3 for the default ones")
    add("--data", type=Path, help="a folder with train and dev, as .tsv or .csv; else the Hub")
    add("--out", type=Path, default=Path("runs/sst2"), help="for the checkpoint, models and plot")
    add("--updates", type=positive, default=200, help="optimizer updates")
    add("--batch-size", type=positive, default=8, help="sentences per model and step")
    add("--accumulation", type=positive, default=2, help="steps per update")
    add("--lr", type=float, default=3e-5, help="peak learning rate")
    add("--sharing-ratio", type=float, default=0.2, help="0 trains the models independently")
    add("--sync-frequency", type=positive, help="sync weights; only for models of one origin")
    add(
        "--eval-every",
        type=positive,
        default=50,
        help="updates between evaluations and checkpoints",
    )
    add(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="bfloat16 forward pass",
    )
    add("--seed", type=int, default=0, help="for new heads, batches and dropout")
    args = parser.parse_args()
    args.weights = args.weights or (WEIGHTS if args.models == MODELS else [1.0] * len(args.models))
    if len(args.weights) != len(args.models):
        parser.error("give one of --weights for each of --models")
    return args


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.train, self.dev = (sst2.load_split(split, args.data) for split in ("train", "dev"))
        self.models, self.tokenizers = {}, {}
        stems = [Path(source).name for source in args.models]
        for index, (source, stem) in enumerate(zip(args.models, stems, strict=True)):
            name = stem if stems.count(stem) == 1 else f"{stem}-{index}"
            torch.manual_seed(args.seed)  # copies of a model get one head, so that they can merge
            self.models[name], self.tokenizers[name] = sst2.load_classifier(source)
            self.models[name].train()
        heads = [head for head in HEADS if any(hasattr(m, head) for m in self.models.values())]
        self.optimizer = mmopt.MultiModelOptimizer(
            self.models,
            lr=args.lr,
            weight_decay=0.01,
            model_weights=dict(zip(self.models, args.weights, strict=True)),
            gradient_accumulation_steps=args.accumulation,
            clip_grad_norm=1.0,
            sharing_ratio=args.sharing_ratio,
            sync_frequency=args.sync_frequency,
            overrides={
                f"*.{head}.*": {"share": False} for head in heads if len(set(args.models)) > 1
            },
        )
        self.scheduler = mmopt.MultiModelScheduler(self.optimizer, args.updates, args.updates // 10)
        self.curves: dict[str, list[tuple[int, float]]] = {name: [] for name in self.models}
        self.checkpoint = args.out / "checkpoint.pt"

    def _parts(self) -> dict[str, Any]:
        models = {f"model {name}": model for name, model in self.models.items()}
        return {"optimizer": self.optimizer, "scheduler": self.scheduler, **models}

    def _settings(self) -> dict[str, Any]:
        """The data counts by what it holds, so that it may move but not change."""
        digest = hashlib.sha256(ascii((self.train, self.dev)).encode()).hexdigest()
        return vars(self.args) | {"data": digest, "out": None}

    def save(self) -> None:
        saved = {name: part.state_dict() for name, part in self._parts().items()}
        unfinished = self.checkpoint.with_suffix(".partial")
        torch.save({**saved, "curves": self.curves, "settings": self._settings()}, unfinished)
        os.replace(unfinished, self.checkpoint)  # so that a kill leaves the last one whole

    def resume(self) -> None:
        saved = torch.load(self.checkpoint, map_location="cpu", mmap=True)
        settings = self._settings()
        if changed := [key for key, value in saved["settings"].items() if settings[key] != value]:
            sys.exit(
                f"{self.checkpoint} was made with other values of {changed}: choose another --out"
            )
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])
        self.curves = saved["curves"]
        print(f"Resuming after update {self.optimizer.step_count}")

    def score(self, model: Any, name: str) -> float:
        found = sst2.probabilities(model, self.tokenizers[name], self.dev, self.args.autocast)
        return sst2.accuracy([found], self.dev)

    def evaluate(self) -> None:
        """This comes before the checkpoint, so a resumed run rewrites a half-saved best model."""
        update = self.optimizer.step_count
        for name, model in self.models.items():
            accuracy = self.score(model, name)
            if all(accuracy > earlier for _, earlier in self.curves[name]):
                model.save_pretrained(self.args.out / "best" / name)
                self.tokenizers[name].save_pretrained(self.args.out / "best" / name)
            self.curves[name].append((update, accuracy))
        tqdm.write(
            f"update {update}: " + ", ".join(f"{n} {c[-1][1]:.1f}%" for n, c in self.curves.items())
        )

    def fit(self) -> None:
        args, optimizer = self.args, self.optimizer
        done = optimizer.step_count
        streams = {
            name: islice(
                sst2.batches(self.train, args.batch_size, f"{args.seed} {name}"),
                done * args.accumulation,
                None,
            )
            for name in self.models
        }
        for update in tqdm(
            range(done + 1, args.updates + 1), initial=done, total=args.updates, unit="update"
        ):
            torch.manual_seed(hash((args.seed, update)))  # dropout, the same after a resume
            for _ in range(args.accumulation):
                for name, model in self.models.items():
                    with torch.autocast(sst2.DEVICE, torch.bfloat16, enabled=args.autocast):
                        loss = model(**sst2.encode(self.tokenizers[name], next(streams[name]))).loss
                    (loss / args.accumulation).backward()
                    optimizer.log_metrics({name: loss})
                optimizer.step()
                optimizer.zero_grad()
            if update % 10 == 0:
                self.scheduler.update_convergence_rates(optimizer.model_losses)
            self.scheduler.step()
            if update % args.eval_every == 0 or update == args.updates:
                self.evaluate()
                self.save()

    def merge(self) -> str:
        if len(set(self.args.models)) > 1:
            return "These models start from different checkpoints, so they are not merged."
        name, model = next(iter(self.models.items()))
        merged = copy.deepcopy(model)
        merged.load_state_dict(self.optimizer.averaged_state_dict())
        merged.save_pretrained(self.args.out / "merged")
        self.tokenizers[name].save_pretrained(self.args.out / "merged")
        return f"merged: {self.score(merged, name):.1f}%, in {self.args.out / 'merged'}"


def main() -> None:
    args = parse_arguments()
    try:
        run = Run(args)
    except sst2.DataError as error:
        sys.exit(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    if run.checkpoint.exists():
        run.resume()
    print(run.optimizer.summary())
    run.fit()
    print(save_curves(run.curves, "dev accuracy (%)", args.out / "curves.png"))
    for name, curve in run.curves.items():
        best = max(accuracy for _, accuracy in curve)
        print(f"{name}: {curve[-1][1]:.1f}% at the end; {best:.1f}% in {args.out / 'best' / name}")
    print(run.merge())


if __name__ == "__main__":
    main()
