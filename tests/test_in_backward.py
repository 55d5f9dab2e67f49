"""`step_in_backward`: the bits of an ordinary step, without the gradients' memory."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from helpers import through_disk
from reference import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

import mmopt
from mmopt.engine import Engine
from mmopt.optim import in_backward

pytestmark = pytest.mark.filterwarnings("ignore:.*(treespec|num_workers|pin_memory|GPU available)")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(in_backward, "_LEAST_BATCH", 5000)


class Net(nn.Module):
    """Has tied weights, experts that take turns, a frozen layer and one that is never used."""

    def __init__(self, recompute=None):
        super().__init__()
        self.embedding, self.frozen = nn.Embedding(80, 64), nn.Linear(64, 64).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
        self.unused, self.head = nn.Linear(64, 64), nn.Linear(64, 80, bias=False)
        self.head.weight, self.recompute = self.embedding.weight, recompute

    def forward(self, step):
        tokens = (torch.arange(12) * (step + 3) % 80).to(self.head.weight.device)
        x = self.frozen(self.embedding(tokens))
        for layer in (self.layers[0], self.layers[1 + step % 3], self.layers[4], self.layers[0]):
            run = layer if self.recompute is None else self._recomputed(layer)
            x = run(x).tanh()
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(1)) * 30 ** (step == 3)

    def _recomputed(self, layer):
        return lambda x: checkpoint(layer, x, use_reentrant=self.recompute)


def train(model, optimizer, steps=range(6), schedule=None):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()


def twins(make, model=None):
    """Each is a model and its optimizer. The second takes ordinary steps."""
    model = model or Net()
    other = copy.deepcopy(model)
    return (model, make(model, step_in_backward=True)), (other, make(other, clip_spikes=1.25))


def adamw(model, **options):
    return mmopt.AdamW(model.parameters(), lr=1e-2, **options)


def assert_alike(run, other):
    assert_same(run[0].state_dict(), other[0].state_dict())
    assert_same(*(through_disk(optimizer.state_dict()["state"]) for _, optimizer in (run, other)))


KINDS = {
    "8-bit": lambda m, **o: mmopt.AdamW8bit(m.bfloat16().parameters(), 1e-2, **o),
    "masters and average": lambda m, **o: adamw(
        m.bfloat16(), master_weights=True, ema_decay=0.9, **o
    ),
    "muon": lambda m, **o: mmopt.Muon(mmopt.muon_groups(m), **o),
    "lamb": lambda m, **o: mmopt.Lamb(m.parameters(), **o),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_has_the_bits_of_an_ordinary_step(target, kind):
    if target.emulated:
        pytest.skip("the host's part is the same for all kernels")
    make = lambda model, **options: KINDS[kind](model, backend=target.backend, **options)  # noqa: E731
    runs = twins(make, Net().to(target.device))
    for model, optimizer in runs:
        train(model, optimizer, schedule=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 8))
    assert_alike(*runs)
    assert runs[0][1].backends_used == {target.backend}


def test_gradients_are_freed_as_the_pass_goes():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(20)))
    grads, alive = [], []

    def watch(param):
        grads.append(weakref.ref(param.grad))
        alive.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(watch)
    optimizer = adamw(model, step_in_backward=True)
    model(torch.ones(100)).sum().backward()
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert alive == [1] * 20


def test_recomputation_unfreezing_new_groups_and_gradients_set_by_hand():
    runs = twins(adamw, Net(recompute=False))
    for model, optimizer in runs:
        train(model, optimizer, range(2))
        model.frozen.requires_grad_()
        model.scale = nn.Parameter(torch.ones(3))
        optimizer.add_param_group({"params": [model.scale]})
        for step in range(3):
            model.scale.grad = torch.ones(3)
            train(model, optimizer, [step])
    assert_alike(*runs)


@pytest.mark.parametrize(("saves", "loads"), [*itertools.product([False, True], repeat=2)])
def test_checkpoints_load_with_it_on_or_off(saves, loads):
    model = Net()
    train(whole := copy.deepcopy(model), steady := adamw(whole, clip_spikes=1.25))
    train(model, optimizer := adamw(model, clip_spikes=1.25, step_in_backward=saves), range(3))
    saved, model = through_disk(optimizer.state_dict()), copy.deepcopy(model)
    (optimizer := adamw(model, clip_spikes=1.25, step_in_backward=loads)).load_state_dict(saved)
    train(model, optimizer, range(3, 6))
    assert_alike((model, optimizer), (whole, steady))


def test_a_copy_steps_its_own_parameters():
    run, ordinary = twins(adamw)
    train(*run, range(2)), train(*ordinary)
    train(*(copied := copy.deepcopy(run)), range(2, 6))
    assert copied[1].step_in_backward
    assert_alike(copied, ordinary)


def test_a_dropped_optimizer_takes_its_hooks_with_it():
    gc.disable()
    try:
        train(model := Net(), optimizer := adamw(model, step_in_backward=True), range(1))
        model(0).backward()
        del optimizer  # In the middle of a step, too.
        model(0).backward()
    finally:
        gc.enable()
    assert model.head.weight.grad is not None


def test_a_later_optimizer_takes_over_from_one_that_is_still_alive():
    model, earlier = twins(adamw)[0]
    train(model, earlier, range(2))
    runs = twins(adamw, model)
    for run in runs:
        train(*run)
    assert_alike(*runs)


def test_it_can_be_turned_off_and_on_between_steps():
    runs = twins(adamw)
    for is_on, steps in ((True, range(2)), (False, range(2, 5)), (True, range(5, 8))):
        runs[0][1].step_in_backward = is_on
        for run in runs:
            train(*run, steps)
    assert_alike(*runs)
    runs[0][1].step_in_backward = False
    runs[0][0](0).backward()
    assert runs[0][0].head.weight.grad is not None


def test_a_hook_that_is_added_later_still_sees_the_gradient_first():
    def mask(param):
        param.grad[:10] = 0

    runs = twins(adamw)
    for model, optimizer in runs:
        model.layers[4].weight.register_post_accumulate_grad_hook(mask)
        train(model, optimizer)
    assert_alike(*runs)
    runs[0][0](0).backward()
    assert runs[0][0].layers[4].weight.grad is None


def test_a_closure_that_runs_backward_is_one_step():
    runs = twins(adamw)
    for (model, optimizer), step in itertools.product(runs, range(3)):
        optimizer.zero_grad()
        optimizer.step(lambda model=model, step=step: model(step).backward())
    assert_alike(*runs)


def test_a_second_backward_pass_raises_before_it_writes():
    model, _optimizer = twins(adamw)[0]
    model(0).backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"second gradient .* no gradient accumulation"):
        model(0).backward()
    assert_same(model.state_dict(), before)


MISUSES = {
    "GradScaler": lambda m, o: (
        (s := torch.amp.GradScaler("cpu")).scale(m(0)).backward(),
        s.step(o),
    ),
    "groups changed": lambda m, o: (m(0).backward(), o.param_groups[0].update(lr=1), o.step()),
    "before state_dict": lambda m, o: (m(0).backward(), o.state_dict()),
    "use clip_spikes": lambda m, o: (setattr(o, "clip_grad_norm", 1.0), m(0).backward()),
    "use_reentrant=False": lambda m, o: (setattr(m, "recompute", True), m(0).backward()),
    "before copying": lambda m, o: (m(0).backward(), copy.deepcopy(o)),
    "has taken over": lambda m, o: (adamw(m, step_in_backward=True), m(0).backward(), o.step()),
    "before setting": lambda m, o: (m(0).backward(), setattr(o, "step_in_backward", False)),
    "Lookahead": lambda m, o: mmopt.Lookahead(o),
    "add its slow step": lambda m, o: setattr(mmopt.Lookahead(adamw(m)), "step_in_backward", True),
    "is never known": lambda m, o: adamw(m, step_in_backward=True, clip_grad_norm=1.0),
    "one model": lambda m, o: mmopt.MultiModelOptimizer({"a": m}, step_in_backward=True),
    "fusedlamb": lambda m, o: mmopt.FusedLAMB(
        m.parameters(), step_in_backward=True, clip_spikes=None
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_cannot_be_right_raises(message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        MISUSES[message](*twins(adamw)[0])


def test_a_rate_that_is_edited_in_place_too_late_raises():
    optimizer = mmopt.AdamW((model := Net()).parameters(), torch.tensor(0.1), step_in_backward=True)
    model(0).backward()
    optimizer.param_groups[0]["lr"].fill_(0.2)
    with pytest.raises(RuntimeError, match="groups changed"):
        optimizer.step()


def test_a_tensor_for_which_autograd_finds_no_gradient_is_left_alone():
    runs = twins(adamw)
    for model, optimizer in runs:
        loss = model(0)
        model.layers[4].requires_grad_(False)
        loss.backward()
        optimizer.step()
    assert_alike(*runs)


def test_the_average_of_a_tensor_that_is_frozen_by_turns_goes_on():
    runs = twins(lambda model, **options: adamw(model, ema_decay=0.5, **options), nn.Linear(3, 3))
    for (model, optimizer), trains in itertools.product(runs, (False, True, True, False)):
        model.bias.requires_grad_(trains)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_alike(*runs)


def test_the_step_that_only_makes_state_is_not_averaged():
    runs = twins(lambda model, **options: adamw(model, ema_decay=0.9, **options))
    for model, optimizer in runs:
        get_optimizer_state_dict(model, optimizer)
        train(model, optimizer, range(2))
    assert_alike(*runs)


def test_experts_that_take_turns_need_no_new_plan(monkeypatch):
    train(*(run := twins(adamw)[0]), range(3))
    monkeypatch.setattr(run[1], "_structure", lambda: pytest.fail("it made a plan"))
    train(*run, range(3))


def test_an_interrupt_just_after_a_batch_does_not_apply_it_twice(monkeypatch):
    def interrupted(*args, launch=Engine.launch):
        launch(*args)
        raise KeyboardInterrupt

    optimizer = mmopt.SGD([param := nn.Parameter(torch.zeros(5000))], 1, step_in_backward=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "launch", interrupted)
        param.sum().backward()
    optimizer.step()
    assert (param == -1).all()


def test_replaced_parameters_are_let_go():
    model = nn.Linear(3, 3)
    optimizer, old = adamw(model, step_in_backward=True), weakref.ref(model.bias)
    model.bias = optimizer.param_groups[0]["params"][1] = nn.Parameter(torch.ones(3))
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert old() is None


def test_a_checkpoint_that_clips_in_the_other_way_leaves_the_clip():
    early, clipped = adamw(Net(), step_in_backward=True), adamw(Net(), clip_grad_norm=1.0)
    saved = early.state_dict(), clipped.state_dict()
    early.load_state_dict(saved[1]), clipped.load_state_dict(saved[0])
    assert (early.clip_grad_norm, clipped.clip_grad_norm) == (None, 1.0)


def test_a_skipped_tensor_is_reported_at_step():
    model, optimizer = twins(adamw)[0]
    model.layers[4].bias.register_hook(lambda grad: grad * torch.nan)
    with pytest.warns(RuntimeWarning, match="parameter 12 of group 0 is not finite"):
        train(model, optimizer, range(1))
    assert optimizer.skipped_steps == 1
    assert all(param.isfinite().all() for param in model.parameters())


def test_a_compiled_model():
    runs = twins(adamw)
    for model, optimizer in runs:
        train(torch.compile(model, backend="aot_eager"), optimizer, [0, 0])
    assert_alike(*runs)


def test_an_unchanged_loop_under_accelerate():
    accelerate, runs = pytest.importorskip("accelerate"), twins(adamw)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*runs[0])
    for step in range(6):
        accelerator.backward(model(step))
        accelerator.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad()
    train(*runs[1])
    assert_alike(*runs)


def test_an_unchanged_loop_under_lightning():
    lightning, runs = pytest.importorskip("lightning"), twins(adamw)

    class Module(lightning.LightningModule):
        def __init__(self, model, optimizer):
            super().__init__()
            self.model, self.configure_optimizers = model, lambda: optimizer

        def training_step(self, step):
            return self.model(step)

    for run, clip in zip(runs, (1e-3, None), strict=True):
        options = {"precision": "bf16-mixed", "gradient_clip_val": clip, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=1, barebones=True, **options).fit(Module(*run), range(6))
    assert_alike(*runs)


def test_the_trainer_with_peft_and_a_resume(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    lora = peft.LoraConfig(r=32, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    start = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 16))]

    def trained(folder, resume=None, max_grad_norm=1.0, **options):
        settings = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": []}
        settings |= {"gradient_checkpointing": True, "max_grad_norm": max_grad_norm}
        arguments = transformers.TrainingArguments(tmp_path / folder, **settings)
        choice = mmopt.AdamW, {"lr": 1e-2, **options}
        model = copy.deepcopy(start)
        transformers.Trainer(
            model, arguments, train_dataset=data, optimizer_cls_and_kwargs=choice
        ).train(resume)
        return model.state_dict()

    expected = trained("ordinary", max_grad_norm=0, clip_spikes=1.25)
    assert_same(trained("first", step_in_backward=True), expected)
    resume = str(tmp_path / "first/checkpoint-2")
    assert_same(trained("second", resume, step_in_backward=True), expected)
