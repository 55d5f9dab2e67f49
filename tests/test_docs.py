"""Runs every Python block in the docs, and checks what it leaves behind."""

import copy
import inspect
import re

import pytest
import torch
from helpers import ROOT, backends_used, give_grads
from reference import assert_near, assert_same, wide
from torch import nn

import mmopt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(page, **more):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        batches = [(x, x.sum(1, keepdim=True)) for x in torch.randn(5, 16, 4)]
        names = {"model": model, "batches": batches, "loss_fn": nn.MSELoss(), **more}
        names |= {"start": copy.deepcopy(model), "__name__": __name__}
        for block in blocks(ROOT / page):
            exec(block, names)
        return names

    return run


def distance(a, b):
    return sum((x - y).norm().item() for x, y in zip(a.parameters(), b.parameters(), strict=True))


def test_every_page_with_code_is_run_and_every_link_leads_somewhere():
    with_code = {page.stem for page in PAGES if blocks(page)}
    assert with_code == {
        "README",
        "porting",
        "integrations",
        "coupling",
        "new-rule",
        "stack",
        "sweeps",
        "graphs",
        "optimizers",
        "8-bit",
        "memory",
    }
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / link if link else page
            assert linked.exists(), (page, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
                assert anchor in anchors, (page, anchor)


def test_pages_that_the_source_names_exist():
    for folder in ("mmopt", "csrc", "triton_kernels", "examples", "bench"):
        for source in (ROOT / folder).rglob("*"):
            if source.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
                for page in re.findall(r"docs/[\w-]+\.md", source.read_text()):
                    assert (ROOT / page).exists(), (source, page)


def test_the_reference_names_every_keyword_and_method():
    names = {*inspect.signature(mmopt.MultiModelOptimizer).parameters} - {"rule_options"}
    names |= mmopt.AdamW.signature.parameters.keys()
    names -= inspect.signature(torch.optim.AdamW).parameters.keys()
    for kind in (mmopt.AdamW, mmopt.MultiModelOptimizer):
        for name, member in inspect.getmembers(kind):
            is_own = not name.startswith("_") and not hasattr(torch.optim.Optimizer, name)
            if is_own and (inspect.isfunction(member) or isinstance(member, property)):
                names.add(name)
    documented = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert names - documented == {"rule_of"}  # Only mmopt's own packages call it.


def test_the_table_of_optimizers_is_true():
    rows = re.findall(
        r"^\| (`.*?) \|.*\| (yes|no) \|", (ROOT / "docs/optimizers.md").read_text(), re.MULTILINE
    )
    fused = {
        name.lower(): said == "yes" for names, said in rows for name in re.findall(r"\w+", names)
    }
    assert fused.pop("lookahead")
    assert fused == {n: not mmopt.get(n).rule.whole for n in mmopt.available() if n != "lookahead"}


def test_graphs(run):
    names = run("docs/graphs.md")
    assert len(names["losses"]) == names["optimizer"].state[names["model"][0].weight]["step"] == 5
    assert distance(names["model"], names["start"]) > 0


def test_readme(run):
    names = run("README.md")
    assert names["optim"].AdamW is mmopt.AdamW
    assert names["stack"].fallback is None
    assert names["losses"].shape == (4,) and names["losses"][-1] < 0.01
    model, optimizer = names["model"], names["optimizer"]
    model(torch.randn(16, 4).bfloat16()).square().sum().backward()
    optimizer.step()
    assert all(p.grad is None and optimizer.state[p]["step"] == 1 for p in model.parameters())


def test_optimizers(run):
    names = run("docs/optimizers.md")
    state, model = names["muon"].state, names["model"]
    assert "momentum_buffer" in state[model[0].weight] and "exp_avg" in state[model[3].weight]
    sgd = names["mixed"].param_groups[1]
    assert (sgd["lr"], sgd["weight_decay"]) == (1e-2, 0)
    average = names["optimizer"].state[names["model"][0].weight]["ema"]
    assert_same(torch.load("averaged.pt")["0.weight"], average)


def test_8_bit(run):
    names = run("docs/8-bit.md", model=(model := nn.Linear(64, 64)))
    model(torch.randn(64)).sum().backward()
    for optimizer in (names["optimizer"], names["lion"]):
        optimizer.step()
        assert optimizer.state[model.weight]["exp_avg"].itemsize == 1


def test_memory(run):
    names = run("docs/memory.md")
    model, optimizer = names["model"], names["optimizer"]
    assert optimizer.step_in_backward and optimizer.state[model[0].weight]["step"] == 5
    assert model[0].weight.dtype == torch.bfloat16


def test_porting(run):
    names = run("docs/porting.md")
    assert names["stock"].state[names["model"][0].weight]["step"] == 5
    assert isinstance(names["by_name"], mmopt.DiffGrad)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the page's models are on the CPU")
def test_integrations(run, monkeypatch):
    from transformers import BertConfig, BertForSequenceClassification

    monkeypatch.setattr("sys.argv", ["train.py"])
    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    dataset = [{"input_ids": torch.randint(9, (5,)), "labels": index % 2} for index in range(16)]
    names = run(
        "docs/integrations.md", classifier=BertForSequenceClassification(config), dataset=dataset
    )
    for optimizer, steps, options in [
        (names["trainer"].optimizer.optimizer, 4, {"initial_lr": 1e-4, "weight_decay": 0.1}),
        (names["cli"].trainer.optimizers[0], 5, {"lr": 0.01}),
        (names["optimizer"], 5, {"lr": 0}),
        (names["agent"].policy.optimizer, 10, {"eps": 1e-5}),
    ]:
        assert isinstance(optimizer, mmopt.RuleOptimizer)
        assert {int(state["step"]) for state in optimizer.state.values()} == {steps}
        assert optimizer.param_groups[0].items() >= options.items()
    assert names["cli"].trainer.optimizers[0].grad_norm > 0
    classifier, fitted = names["classifier"], names["fitted"]
    saved = BertForSequenceClassification.from_pretrained("runs/averaged").state_dict()
    assert_same(saved, names["muon"].ema_state_dict(classifier))
    assert not torch.equal(saved["classifier.weight"], classifier.classifier.weight)
    checkpoint = torch.load(fitted.checkpoint_callback.best_model_path, weights_only=False)
    assert "ema" in checkpoint["optimizer_states"][0]["state"][0]
    assert names["configured"].param_groups[0]["betas"] == (0.9, 0.95)
    names["agent"].save("agent")
    loaded = names["PPO"].load("agent").policy.optimizer
    assert_same(loaded.state_dict(), names["agent"].policy.optimizer.state_dict())


def test_coupling(run):
    names = run("docs/coupling.md")
    start, members = names["start"], names["members"]
    assert_near(names["merged"][0].weight, sum(wide(m[0].weight) for m in members.values()) / 3)
    assert names["merged"][1].num_batches_tracked == len(names["batches"])
    assert len(names["lora"].buckets()) == 2
    assert [int(state["step"]) for state in names["lora"].state.values()] == [5] * 4
    assert names["multi_task"].state[names["trunk"].weight]["step"] == 20
    assert_same(names["anchor"].state_dict(), start.state_dict())
    assert 0 < distance(names["student"], start) < distance(members["a"], start)


def test_sweeps(run):
    names = run("docs/sweeps.md")
    stack, optimizer, adapters = names["stack"], names["optimizer"], names["adapters"]
    assert optimizer.paused == {"1", "2"} and list(stack) == ["1", "2", "child"]
    scores = names["losses_of"](stack, *names["held_out"])
    assert scores[-1].item() == pytest.approx(names["best"][names["winner"]][0]) and scores[-1] < 1
    assert adapters.fallback is None and names["first"].weight not in names["lora"].state
    assert names["adapted_losses"].argsort().tolist() == [2, 1, 0]


def test_stack(run):
    names = run("docs/stack.md")
    assert [names[stack].fallback for stack in ("ensemble", "critics")] == [None] * 2
    assert (names["prediction"] - names["y"]).square().mean() < names["y"].var() / 2
    assert abs(names["actor"](names["state"]).tanh().mean() - 0.5) < 0.25


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_lion(run, backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    param = torch.randn(9, device=device, requires_grad=True)
    models = {"only": [("w", param)]}
    optimizer = mmopt.MultiModelOptimizer(
        models, 0.1, rule=run("docs/new-rule.md")["Lion"], weight_decay=1.0, backend=backend
    )
    expected, momentum = wide(param), 0
    for _ in range(3):
        give_grads([param])
        optimizer.step()
        expected = 0.9 * expected - 0.1 * (0.9 * momentum + 0.1 * wide(param.grad)).sign()
        momentum = 0.99 * momentum + 0.01 * wide(param.grad)
    assert_near(param, expected)
    assert backends_used(optimizer) == {backend}
