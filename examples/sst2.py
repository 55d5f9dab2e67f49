"""SST-2 (Socher et al., 2013): reading it, batching it, and scoring a classifier on it."""

import csv
import random
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

Rows = list[tuple[str, int]]
Batch = dict[str, Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1}


class DataError(ValueError):
    pass


def _tab_separated(line: str) -> list[str]:
    """GLUE's files quote nothing, so a stray quote is text there, and never joins two lines."""
    try:
        return next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return line.split("\t")


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The fields of each row that is not empty, with the number of its last line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise DataError(f"cannot open {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise DataError(f"cannot read {path} as UTF-8, so save it as that: {error}") from None
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, strict=True)
    rows: Iterator[tuple[int, list[str]]] = ((reader.line_num, row) for row in reader)
    try:
        for number, row in enumerate(map(_tab_separated, lines), 1) if delimiter == "\t" else rows:
            fields = [" ".join(field.split()) for field in row]  # no-break spaces too
            while fields and not fields[-1]:
                fields.pop()
            if fields:
                yield number, fields
    except csv.Error as error:
        raise DataError(f"{path}:{reader.line_num}: a quote is out of place: {error}") from None


def read_rows(path: Path) -> Rows:
    """A sentence and a label in each row, between tabs, commas or semicolons.

    A header that has a `label` column may give another order, and further columns.
    """
    rows: Rows = []
    text_at, label_at, width = 0, 1, 2
    for number, fields in _records(path):
        names = [field.lower() for field in fields]
        if not rows and "label" in names and (texts := {"sentence", "text"} & set(names)):
            text_at, label_at, width = names.index(min(texts)), names.index("label"), len(names)
        elif not max(text_at, label_at) < len(fields) <= width:
            raise DataError(f"{path}:{number}: expected {width} columns, and found {fields!r:.80}")
        elif fields[label_at] not in _LABELS or not fields[text_at]:
            raise DataError(
                f"{path}:{number}: expected a sentence and a label of 0 or 1 in {fields!r:.80}"
            )
        else:
            rows.append((fields[text_at], _LABELS[fields[label_at]]))
    if not rows:
        raise DataError(f"{path} has no sentences")
    return rows


def load_split(split: str, folder: Path | None) -> Rows:
    """From `split`.tsv or .csv in `folder`, or from the Hub, whose test split has no labels."""
    if folder is not None:
        for path in (folder / f"{split}.tsv", folder / f"{split}.csv"):
            if path.exists():
                return read_rows(path)
        raise DataError(f"there is no {split}.tsv or {split}.csv in {folder}")
    from datasets import load_dataset

    rows = load_dataset("stanfordnlp/sst2", split={"train": "train", "dev": "validation"}[split])
    return [(row["sentence"], row["label"]) for row in rows]


def load_classifier(source: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForSequenceClassification.from_pretrained(
        source,
        num_labels=2,
        dtype=torch.float32,
        use_kernels=False,  # on a GPU it would fetch code from the Hub, even for a local model
    )
    if tokenizer.pad_token is None:  # GPT-2 has none, and needs one to find a row's last token
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    return model.to(DEVICE), tokenizer


def encode(tokenizer: Any, rows: Rows) -> Batch:
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(
        list(texts), padding=True, truncation=True, max_length=128, return_tensors="pt"
    )
    return {
        key: value.to(DEVICE) for key, value in {**batch, "labels": torch.tensor(labels)}.items()
    }


def batches(rows: Rows, size: int, seed: str) -> Iterator[Rows]:
    """Endless shuffled batches. Sentences in one are of similar length, so little is padding."""
    for epoch in count():
        shuffler = random.Random(f"{seed} {epoch}")
        shuffled = shuffler.sample(rows, len(rows))
        found = []
        for start in range(0, len(rows), 32 * size):
            pool = sorted(shuffled[start : start + 32 * size], key=lambda row: len(row[0]))
            found += [pool[at : at + size] for at in range(0, len(pool), size)]
        yield from shuffler.sample(found, len(found))


@torch.no_grad()
def probabilities(model: Any, tokenizer: Any, rows: Rows, autocast: bool) -> Tensor:
    """Of the positive label, for each row."""
    model.eval()
    order = sorted(range(len(rows)), key=lambda index: len(rows[index][0]))
    result = torch.empty(len(rows))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        for start in range(0, len(rows), 64):
            chosen = order[start : start + 64]
            logits = model(**encode(tokenizer, [rows[index] for index in chosen])).logits
            result[chosen] = logits.float().softmax(-1)[:, 1].cpu()
    model.train()
    return result


def accuracy(predictions: Sequence[Tensor], rows: Rows) -> float:
    """Percent, of the mean of `predictions`."""
    labels = torch.tensor([label for _, label in rows])
    return 100 * ((torch.stack(list(predictions)).mean(0) > 0.5) == labels).double().mean().item()
