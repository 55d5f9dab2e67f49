"""The table, the JSON file and the chart. `python report.py RESULTS.json` makes them again."""

import importlib
import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure

import mmopt

RUNS = {
    "run_of_a_stack": "50 small MLPs as a Stack",
    "run_in_8_bits[bfloat16]": "13M parameters in bfloat16, 8-bit state",
    "run_in_8_bits[float32]": "13M parameters in float32, 8-bit state",
    "run_with_muon": "A small GPT with Muon",
}
STEPS = {
    "population[four_models-sync]": "4 x 40M parameters: clip, share, AdamW, sync",
    "population[small_mlps-sync]": "24 small MLPs: clip, share, AdamW, sync",
    "clip_and_adamw[300_small]": "300 small tensors: clip, AdamW",
    "clip_and_adamw[gpt2_small]": "GPT-2 small: clip, AdamW",
    "adamw_alone[gpt2_small]": "GPT-2 small: AdamW alone",
}
HEADER = [
    "benchmark",
    "ms",
    "host us",
    "GB/s",
    "of ceiling",
    "against",
    "ratio",
    "quartiles",
    "target",
    "others",
    "MiB",
]


def _device():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = importlib.import_module("cpuinfo").get_cpu_info()["brand_raw"]
    return f"{name}, {torch.get_num_threads()} threads"


def machine():
    return {
        "device": _device(),
        "python": platform.python_version(),
        "backends": mmopt.backends(),
        **{package: version(package) for package in ("mmopt", "torch")},
    }


def _cells(row):
    def shown(key, pattern, scale=1):
        return pattern.format(row[key] * scale) if row.get(key) else ""

    missed = row["target"] and row["ratio"] < row["target"]
    others = {name: ratio for name, ratio in row["ratios"].items() if name != row["against"]}
    return [
        row["name"],
        shown("seconds", "{:.2f}", 1e3),
        shown("host", "{:.0f}", 1e6),
        shown("gb_per_s", "{:.0f}"),
        shown("gb_per_s", "{:.0%}", 1 / row.get("ceiling", 1)),
        row["against"],
        shown("ratio", "{:.2f}x"),
        "{:.2f}-{:.2f}".format(*row["spread"]),
        shown("target", "{:g}x") + (" MISSED" if missed else ""),
        ", ".join(f"{name} {others[name]:.2f}x" for name in sorted(others, key=others.get)[:2]),
        ", ".join(f"{name} {peak / 2**20:.1f}" for name, peak in row.get("peaks", {}).items()),
    ]


def table(rows):
    lines = [HEADER, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def chart(rows, device, path):
    """Ratios over the fastest peer, compiled ones included."""
    by_name = {row["name"]: row for row in rows}
    panels = {
        title: {label: by_name[name] for name, label in labels.items() if name in by_name}
        for title, labels in (("A whole training step", RUNS), ("The optimizer's step", STEPS))
    }
    panels = {title: shown for title, shown in panels.items() if shown}
    panels = panels or {"": dict(list(by_name.items())[:20])}
    sizes = list(map(len, panels.values()))
    figure = Figure(figsize=(9, 1.6 + 0.42 * sum(sizes)), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=sizes)
    for (axes,), (title, shown) in zip(grid, panels.items(), strict=True):
        bars = axes.barh(list(shown), [row["ratio"] for row in shown.values()], color="#2a6f97")
        labels = [f"{row['ratio']:.1f}x {row['against']}" for row in shown.values()]
        axes.bar_label(bars, labels, padding=4)
        axes.axvline(1, color="gray", linewidth=1)
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    most = max(row["ratio"] for shown in panels.values() for row in shown.values())
    axes.set(xlim=(0, 1.4 * most), xlabel=f"speed over the fastest peer\n{device}")
    figure.savefig(path, dpi=110)


def write(rows, notes, folder, about=None):
    about = about or machine()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(
        json.dumps({"machine": about, "rows": rows, "notes": notes}, indent=1)
    )
    if rows:
        chart(rows, about["device"], folder / "chart.png")
    return "\n".join([str(about), table(rows), *notes, f"Results and chart are in {folder}"])


if __name__ == "__main__":
    saved = json.loads((path := Path(sys.argv[1])).read_text())
    print(write(saved["rows"], saved["notes"], path.parent, saved["machine"]))
