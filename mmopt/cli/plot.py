"""Training curves as a picture."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path


def save_curves(
    curves: Mapping[str, Sequence[tuple[int, float]]], quantity: str, path: Path
) -> str:
    """Plots each name's (update, value) points, and returns a line for the user."""
    if find_spec("matplotlib") is None:
        return "Install matplotlib for a plot of the curves."
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=name)
    axes.set(xlabel="update", ylabel=quantity)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
    return f"The curves are in {path}"
