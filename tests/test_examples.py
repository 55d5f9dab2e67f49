"""The commands and examples, on tiny models that are made here."""

import copy
import importlib
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, run_python
from reference import assert_same
from sweep_loop import looped_sweep

import mmopt
from mmopt.__main__ import main

ROWS = [(f"{word} film , {'very ' * i}{word}", i % 2) for i, word in enumerate(["bad", "good"] * 6)]
PLAIN = "".join(f"{text}\t{label}\n" for text, label in ROWS)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        (main if name == "mmopt" else importlib.import_module(name).main)()

    return run


@pytest.fixture
def sst2(example):
    return importlib.import_module("sst2")


@pytest.fixture
def folders(tmp_path):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.tsv").write_text(PLAIN)
    words = {word: index for index, word in enumerate(["end", "bad", "good", "film", ",", "very"])}
    backend = Tokenizer(models.WordLevel(words, "end"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    size = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for name, config in {
        "bert": hf.BertConfig(**size, intermediate_size=8),
        "gpt2": hf.GPT2Config(**size),
    }.items():
        hf.AutoModel.from_config(config).save_pretrained(tmp_path / name)
        hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="end").save_pretrained(
            tmp_path / name
        )
    return tmp_path


def test_fine_tuning_in_small_memory(example, folders, capsys):
    example("finetune_small_memory", "--model", folders / "gpt2", "--updates", 10, "--lr", 0.01)
    before, after = map(float, re.findall(r"loss \w+: (\S+)", capsys.readouterr().out))
    assert after < 0.9 * before


def test_doctor(example, capsys):
    example("mmopt", "doctor")
    output = capsys.readouterr().out
    assert re.search(r"^cpu +built .* step ok$", output, re.MULTILINE)
    assert re.search(r"^torch +runs; known-answer step ok$", output, re.MULTILINE)
    assert re.search(r"^cuda .*(step ok|cannot run: \w+)", output, re.MULTILINE)


def test_bench(example, capsys):
    example("mmopt", "bench", "--seconds", 0.01)
    assert len(re.findall(r"\d\.\d\dx$", capsys.readouterr().out, re.MULTILINE)) == 4


def test_bench_refuses_to_time_other_work(example, monkeypatch):
    monkeypatch.setattr("mmopt.AdamW.step", lambda self: None)
    with pytest.raises(SystemExit, match="differs from torch's by 100"):
        example("mmopt", "bench")


def test_demo(example, capsys, tmp_path):
    example("mmopt", "demo", "--updates", 7, "--models", 2, "--plot", tmp_path / "curves.png")
    output = capsys.readouterr().out
    assert "stock PyTorch" in output
    assert float(output.split()[-1]) < 4  # chance is ln 128 = 4.85
    assert (tmp_path / "curves.png").stat().st_size


class Killed(BaseException):
    pass


@pytest.mark.filterwarnings("ignore:the models")
@pytest.mark.parametrize("moment", ["in a step", "in a checkpoint", "in a best model"])
def test_finetuning_resumes_to_the_same_result(example, folders, monkeypatch, moment):
    import transformers

    import mmopt

    def finetune(out):
        options = [
            "--updates",
            6,
            "--eval-every",
            2,
            "--batch-size",
            2,
            "--lr",
            0.01,
            "--data",
            folders,
        ]
        example(
            "finetune_sst2",
            "--models",
            folders / "bert",
            folders / "gpt2",
            *options,
            "--out",
            folders / out,
        )
        saved = torch.load(folders / out / "checkpoint.pt")
        return saved, {
            p.parent.name: p.read_bytes() for p in (folders / out).glob("best/*/model.safetensors")
        }

    owner, name, lives = {
        "in a step": (mmopt.MultiModelOptimizer, "_update", iter(range(7))),
        "in a checkpoint": (torch, "save", iter(range(1))),
        "in a best model": (transformers.PreTrainedModel, "save_pretrained", iter(range(1))),
    }[moment]
    original = getattr(owner, name)

    def dying(*arguments):
        original(*arguments)
        if next(lives, None) is None:
            if moment != "in a step":
                path = arguments[1] / "model.safetensors" if arguments[1].is_dir() else arguments[1]
                path.write_bytes(path.read_bytes()[:100])
            raise Killed

    expected = finetune("whole")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, dying)
        finetune("killed")
    assert_same(finetune("killed"), expected)
    assert expected[1].keys() == {"bert", "gpt2"}


def test_finetuning_merges_copies_of_one_model(example, folders, capsys):
    arguments = [
        "--models",
        *[folders / "bert"] * 2,
        "--data",
        folders,
        "--out",
        folders / "out",
        "--sync-frequency",
        1,
    ]
    example("finetune_sst2", *arguments, "--updates", 2)
    assert re.search(r"^merged: \d+\.\d%", capsys.readouterr().out.splitlines()[-1])
    assert (folders / "out/curves.png").exists()
    with pytest.raises(SystemExit, match=r"other values of \['updates'\]"):
        example("finetune_sst2", *arguments, "--updates", 3)
    (folders / "train.tsv").write_text(PLAIN + "very bad\t0\n")
    with pytest.raises(SystemExit, match=r"other values of \['data'\]"):
        example("finetune_sst2", *arguments, "--updates", 2)


def test_finetuning_clears_gradients_without_accumulation(example, folders, monkeypatch):
    import mmopt

    stale, log = [], mmopt.MultiModelOptimizer.log_metrics

    def logging_and_looking(optimizer, losses):
        if "bert-0" in losses:  # the other model has not run backward yet
            stale.append(any(p.grad is not None for p in optimizer.models["bert-1"].parameters()))
        log(optimizer, losses)

    monkeypatch.setattr(mmopt.MultiModelOptimizer, "log_metrics", logging_and_looking)
    places = ["--models", *[folders / "bert"] * 2, "--data", folders, "--out", folders / "out"]
    example("finetune_sst2", *places, "--updates", 2, "--accumulation", 1)
    assert stale == [False, False]


def test_study(example, folders, capsys):
    options = [
        "--data",
        folders,
        "--model",
        folders / "bert",
        "--updates",
        1,
        "--seeds",
        1,
        "--out",
        folders,
    ]
    example("study", "--tasks", "sst2", *options)
    assert len(re.findall(r"^\| .* ± ", capsys.readouterr().out, re.MULTILINE)) == 6


@pytest.mark.parametrize(
    "text",
    [
        "sentence\tlabel\n" + PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "\n" + PLAIN.replace("\n", " \t\n\n\t\n").rstrip(),
        "".join(f'"{text}"\t"{label}"\n' for text, label in ROWS),
        "idx\tLabel\tSentence\n" + "".join(f"7\t{label}\t{text}\n" for text, label in ROWS),
        "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS),
        "".join('"{}",{}\n'.format(text.replace(" , ", " ,\n"), label) for text, label in ROWS),
        "sentence;label;note\n" + PLAIN.replace("\t", ";").replace("\n", ";\n"),
    ],
)
def test_data_as_people_save_it(sst2, tmp_path, text):
    (tmp_path / "x.tsv").write_bytes(text.encode())
    assert sst2.read_rows(tmp_path / "x.tsv") == ROWS


def test_quotes_never_join_lines(sst2, tmp_path):
    (tmp_path / "x.tsv").write_text('"open\t0\nshut"\t1\n"a" or "b"\t0\n"a ""b"""\t1\n')
    assert sst2.read_rows(tmp_path / "x.tsv") == [
        ('"open', 0),
        ('shut"', 1),
        ('"a" or "b"', 0),
        ('a "b"', 1),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"good,fun,1\n", "x.tsv:1: expected 2 columns"),
        (b'good,1\n"bad" film,0\n', "x.tsv:2: a quote is out of place"),
        (b"good\t1\nbad\t-1\n", "x.tsv:2: .* label of 0 or 1"),
        ("good\t1\n".encode("utf-16"), "as UTF-8"),
        (b"sentence\tlabel\n", "no sentences"),
    ],
)
def test_bad_data_is_named(sst2, tmp_path, content, message):
    (tmp_path / "x.tsv").write_bytes(content)
    with pytest.raises(sst2.DataError, match=message):
        sst2.read_rows(tmp_path / "x.tsv")


def test_data_in_a_folder(sst2, tmp_path):
    (tmp_path / "dev.csv").write_text("good,1\n")
    assert sst2.load_split("dev", tmp_path) == [("good", 1)]
    with pytest.raises(sst2.DataError, match=r"there is no train\.tsv or train\.csv"):
        sst2.load_split("train", tmp_path)


def test_data_from_the_hub(sst2, monkeypatch):
    def load_dataset(name, split):
        return [{"sentence": f"{name} {split}", "label": 1, "idx": 0}]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert sst2.load_split("dev", None) == [("stanfordnlp/sst2 validation", 1)]


@pytest.mark.parametrize(
    "command",
    [
        "pretrain_ddp --state-dtype int8 --ema-decay 0.5",
        "pretrain_ddp --muon --zero",
        "model_per_rank",
    ],
)
def test_torchrun(command, tmp_path):
    name, *options = command.split()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    free_port = ["--standalone", "--local-addr=127.0.0.1"]
    script = [ROOT / "tests/programs/threads_at_exit.py", ROOT / f"examples/{name}.py", *options]
    result = run_python(
        *torchrun, *free_port, *script, "--updates", 20, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo"
    )
    assert float(re.findall(r"held-out loss (\d\.\d+)", result.stdout)[-1]) < 4
    assert name != "pretrain_ddp" or list(tmp_path.glob("runs/pretrain/events.*"))


def test_population_based_training(example, capsys, tmp_path):
    plot = tmp_path / "population.png"
    example("population_based_training", "--models", 9, "--updates", 60, "--plot", plot)
    assert float(capsys.readouterr().out.split()[-1]) > 0.8  # chance is 1/3
    assert plot.stat().st_size


def test_sweep(example, capsys, tmp_path):
    example("sweep", "--epochs", 4, "--plot", plot := tmp_path / "sweep.png")
    _, *rows, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    losses = [float(row[4]) for row in rows]
    assert len(rows) == 12 and losses == sorted(losses)
    assert float(rows[0][5]) > 0.93 and plot.stat().st_size  # The larger class is 63% of the rows.


def test_the_sweep_matches_a_loop_of_torch_optimizers(example, monkeypatch):
    sweep = importlib.import_module("sweep")
    monkeypatch.setattr(sweep, "PATIENCE", 1)
    # Without dropout, whose draws would come in another order.
    trials = [sweep.Trial(lr, decay, 0) for lr, decay in [(1e-3, 0.3), (3e-2, 0)] for _ in range(5)]
    data = *sweep.load_folds(2, "cpu"), torch.rand(5, 456).argsort()
    models = [sweep.network(0) for _ in trials]
    result = sweep.sweep(mmopt.Stack(copy.deepcopy(models)), trials, *data)
    losses, weights = zip(*looped_sweep(sweep, models, trials, *data), strict=True)
    assert 0 < (result.curves[-1] == result.curves[-2]).sum() < 10  # Some have stopped.
    assert result.curves.amin(0).tolist() == pytest.approx(losses, rel=1e-3)
    torch.testing.assert_close(result.weights, list(weights), rtol=0, atol=1e-3)
