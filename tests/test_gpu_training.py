"""The demo and the SST-2 example, on tiny models, through each GPU backend."""

import re

import pytest
from helpers import backends_used
from test_examples import example, folders  # noqa: F401

import mmopt

pytestmark = pytest.mark.gpu


@pytest.fixture
def optimizers(target, monkeypatch):
    """Those that the program makes, which take the target's backend in place of "auto"."""
    made, construct = [], mmopt.MultiModelOptimizer.__init__

    def construct_and_keep(optimizer, *arguments, **options):
        construct(optimizer, *arguments, **options, backend=target.backend)
        made.append(optimizer)

    if target.backend == "torch":
        pytest.skip("has no kernels")
    monkeypatch.setattr(mmopt.MultiModelOptimizer, "__init__", construct_and_keep)
    return made


def test_demo(target, optimizers, example, capsys, tmp_path):  # noqa: F811
    example("mmopt", "demo", "--updates", 7, "--models", 2, "--plot", tmp_path / "curves.png")
    assert float(capsys.readouterr().out.split()[-1]) < 4  # chance is ln 128 = 4.85
    assert backends_used(optimizers[0]) == {target.backend}


def test_sst2(target, optimizers, example, folders, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    paths = ["--models", *[folders / "bert"] * 2, "--data", folders, "--out", folders / "out"]
    options = ["--updates", 25, "--accumulation", 1, "--lr", 0.03, "--sync-frequency", 1]
    example("finetune_sst2", *paths, *options)
    assert re.search(r"^merged: 100\.0%", capsys.readouterr().out, re.MULTILINE)
    assert backends_used(optimizers[0]) == {target.backend}
