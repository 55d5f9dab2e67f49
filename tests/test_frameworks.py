"""Training loops of other libraries, each run with torch's optimizer and with mmopt's."""

import argparse
import functools
import sys

import pytest
import torch
from helpers import ROOT, run_python, through_disk
from reference import assert_same
from torch import nn
from torch.optim import lr_scheduler

import mmopt

OPTIONS = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


def stock(model, **options):
    return torch.optim.AdamW(model.parameters(), **OPTIONS | options)


def drop_in(model, **options):
    return mmopt.AdamW(model.parameters(), **OPTIONS | options)


def multi_model(model, **options):
    return mmopt.MultiModelOptimizer({"only": model}, **OPTIONS | options)


ours = pytest.mark.parametrize("make", [drop_in, multi_model])


def setting():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, [(torch.randn(6, 4), torch.randn(6, 1) * 5) for _ in range(8)]


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def assert_same_training(loop, make):
    expected, found = loop(stock), loop(make)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)


@ours
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_with_accumulation_unscaling_and_warm_up(make, fused):
    from transformers import get_linear_schedule_with_warmup

    def loop(make):
        model, batches = setting()
        optimizer, scaler = make(model, fused=fused), torch.amp.GradScaler("cpu")
        scheduler = get_linear_schedule_with_warmup(optimizer, 2, 6)
        for index, batch in enumerate(batches):
            scaler.scale(loss_of(model, batch) * (torch.inf if index == 4 else 1)).backward()
            if index % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
        return model

    assert_same_training(loop, make)


@ours
def test_grad_scaler_with_the_clip_in_the_step(make):
    def loop(make):
        model, batches = setting()
        optimizer = make(model) if make is stock else make(model, clip_grad_norm=1.0)
        scaler = torch.amp.GradScaler("cpu")
        for index, batch in enumerate(batches):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch) * (torch.inf if index in (0, 3) else 1)).backward()
            if make is stock:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        return model

    assert_same_training(loop, make)


def test_a_capture_that_lookahead_refuses_leaves_no_scale_behind(monkeypatch):
    params = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    models = [[("weight", param)] for param in params]
    optimizer = mmopt.Lookahead(mmopt.MultiModelOptimizer(models, 1.0, rule="sgd"))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(sum(params).sum()).backward()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cannot be captured"):
        patch.setattr("mmopt.optim.lookahead.is_capturing", lambda: True)
        scaler.step(optimizer)
    scaler.step(optimizer)
    assert [param.item() for param in params] == [-1, -1]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_hook_that_raises_leaves_no_scale_behind(wrapped):
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer = mmopt.MultiModelOptimizer([[("p", p)] for p in params], lr=1.0, rule="sgd")
    optimizer = mmopt.Lookahead(optimizer) if wrapped else optimizer
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(sum(params).sum()).backward()
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    scaler.step(optimizer)
    assert [param.item() for param in params] == [-1, -1]


def test_grad_scaler_with_accumulation_in_the_optimizer():
    def loop(make):
        model, batches = setting()
        optimizer = make(model) if make is stock else make(model, gradient_accumulation_steps=2)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=make is not stock)
        for index, batch in enumerate(batches):
            scaler.scale(loss_of(model, batch)).backward()
            if make is not stock or index % 2:
                scaler.step(optimizer)
                scaler.update()
                model.zero_grad()
        return model

    assert_same_training(loop, multi_model)


@ours
def test_the_scaling_flag_is_set_only_where_it_is_needed(make):
    def flag(**options):
        return getattr(make(nn.Linear(1, 1), **options), "_step_supports_amp_scaling", False)

    assert [flag(), flag(fused=True), flag(capturable=True), flag(clip_grad_norm=1)] == [
        False,
        True,
        True,
        True,
    ]
    assert make is drop_in or flag(gradient_accumulation_steps=2)


@ours
def test_accelerate(make, tmp_path):
    from accelerate import Accelerator
    from transformers import get_scheduler

    def loop(make):
        for first in (0, 4):
            model, batches = setting()
            accelerator, optimizer = Accelerator(cpu=True), make(model)
            model, optimizer, scheduler = accelerator.prepare(
                model, optimizer, get_scheduler("cosine", optimizer, 2, 8)
            )
            if first:
                accelerator.load_state(tmp_path / make.__name__)
            for batch in batches[first : first + 4]:
                accelerator.backward(loss_of(model, batch))
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            accelerator.save_state(tmp_path / make.__name__)
        return model

    assert_same_training(loop, make)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.batches = setting()

    def forward(self, x, labels):
        return {"loss": loss_of(self.net, (x, labels))}


@pytest.mark.parametrize("make", [drop_in, multi_model, "by class"])
def test_trainer_with_resume(make, tmp_path):
    from transformers import Trainer, TrainingArguments

    def loop(make):
        for resume in [None] if make is stock else [None, str(tmp_path / "checkpoint-3")]:
            model = Regressor()
            rows = [{"x": x, "labels": y} for x, y in model.batches]
            arguments = TrainingArguments(
                tmp_path,
                per_device_train_batch_size=2,
                max_steps=6,
                save_steps=3,
                use_cpu=True,
                report_to=[],
            )
            if make == "by class":
                arguments.weight_decay = OPTIONS["weight_decay"]
                given = {"optimizer_cls_and_kwargs": (mmopt.AdamW, dict(OPTIONS))}
            else:
                given = {"optimizers": (make(model), None)}
            trainer = Trainer(model, arguments, train_dataset=rows, **given)
            trainer.get_decay_parameter_names = lambda model: dict(
                model.named_parameters()
            )  # leaves a group empty
            trainer.train(resume_from_checkpoint=resume)
        return model

    assert_same_training(loop, make)


def test_muon_as_the_one_optimizer_of_the_trainer_and_of_lightning(tmp_path):
    import lightning
    from transformers import Trainer, TrainingArguments

    def make(model):
        return mmopt.Muon(mmopt.muon_groups(model), **OPTIONS, clip_grad_norm=0.5)

    class Module(Regressor, lightning.LightningModule):
        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return make(self)

    batch, by_hand = setting()[1][0], make(expected := Regressor())
    for _ in range(4):
        by_hand.zero_grad()
        loss_of(expected.net, batch).backward()
        by_hand.step()
    options = {"max_steps": 4, "save_steps": 2, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        given = {"optimizers": (make(resumed := Regressor()), None)}
        rows = [{"x": batch[0], "labels": batch[1]}]
        Trainer(resumed, arguments, train_dataset=rows, **given).train(resume)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(module := Module(), torch.utils.data.DataLoader([batch] * 4, batch_size=None))
    for model in (resumed, module):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)


def two_models(model):
    return mmopt.MultiModelOptimizer([model[0], model[2]], **OPTIONS)


def wrapped_models(model):
    return mmopt.Lookahead(two_models(model), alpha=1.0)


@pytest.mark.parametrize("make", [drop_in, multi_model, two_models, wrapped_models])
def test_lightning_with_clipping(make):
    import lightning

    def loop(make):
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return loss_of(self.net, batch)

            def configure_optimizers(self):
                return make(self.net)

        module = Module()
        module.net, batches = setting()
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, gradient_clip_val=0.5, precision="bf16-mixed", **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
        return module

    assert_same_training(loop, make)


SCHEDULERS = [
    functools.partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.02, step_size_up=2),
    functools.partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=9),
    functools.partial(lr_scheduler.CosineAnnealingLR, T_max=4),
    functools.partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    functools.partial(lr_scheduler.MultiStepLR, milestones=[2, 5]),
    functools.partial(lr_scheduler.ReduceLROnPlateau, patience=1),
]


@ours
@pytest.mark.parametrize("as_rate", [float, torch.tensor])
@pytest.mark.parametrize("schedule", SCHEDULERS, ids=lambda schedule: schedule.func.__name__)
def test_schedulers(make, schedule, as_rate):
    def loop(make):
        model, batches = setting()
        scheduler = schedule(optimizer := make(model, lr=as_rate(0.01)))
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return model

    assert_same_training(loop, make)


def take_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


@ours
@pytest.mark.parametrize("name", ["cosine", "tanh", "step", "multistep", "poly", "plateau"])
def test_timms_schedulers_with_a_scale_for_the_group(make, name):
    from timm.scheduler import create_scheduler_v2

    def loop(make):
        model, batches = setting()
        optimizer = make(model)
        optimizer.param_groups[0]["lr_scale"] = 0.5
        schedule = {"decay_epochs": 2, "decay_milestones": [3, 5], "patience_epochs": 1}
        scheduler, _ = create_scheduler_v2(optimizer, name, 8, warmup_epochs=2, **schedule)
        for epoch, batch in enumerate(batches, 1):
            take_step(model, optimizer, batch)
            scheduler.step(epoch, 1.0)
        return model

    assert_same_training(loop, make)


@ours
def test_timms_lookahead_with_resume(make):
    from timm.optim import Lookahead

    def loop(make):
        model, batches = setting()
        optimizer = Lookahead(make(model), k=2)
        for index, batch in enumerate(batches):
            take_step(model, optimizer, batch)
            if index == 4 and make is not stock:
                saved = through_disk(optimizer.state_dict())
                (optimizer := Lookahead(make(model), k=2)).load_state_dict(saved)
        return model

    assert_same_training(loop, make)


@pytest.mark.parametrize("name", ["AdamW", "MultiModelOptimizer"])
def test_hydra_with_resume(name):
    from hydra.utils import instantiate

    def configured(model, betas):
        config = {"_target_": f"mmopt.{name}", "_partial_": True, "betas": betas, **OPTIONS}
        return instantiate(config)(model.parameters() if name == "AdamW" else {"only": model})

    def loop(make):
        model, batches = setting()
        optimizer = make(model, betas=[0.8, 0.95])
        for batch in batches:
            take_step(model, optimizer, batch)
            saved = through_disk(optimizer.state_dict())
            (optimizer := make(model, betas=[0.5, 0.5])).load_state_dict(saved)
        return model

    assert_same_training(loop, configured)


def test_lightning_cli_still_finds_torchs_classes_by_their_short_names():
    from lightning.pytorch.cli import LightningArgumentParser

    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_optimizer_args((torch.optim.Optimizer,))
    for name in ("SGD", "AdamW", "Muon", "Adafactor"):
        try:
            found = parser.parse_args([f"--optimizer={name}"]).optimizer.class_path
        except argparse.ArgumentError as error:  # timm and optimi have some of these names too.
            found = str(error)
        assert f"torch.optim.{name}" in found and "mmopt" not in found


def test_lightning_cli_takes_the_options_of_every_class():
    from lightning.pytorch.cli import LightningArgumentParser

    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_optimizer_args((torch.optim.Optimizer,))
    for name in set(mmopt.available()) - {"lookahead"}:
        kind = mmopt.get(name)
        given = {"clip_grad_norm": 0.5} if name == "adafactor" else {"lr": 0.5, "backend": "torch"}
        if len(kind.rule.options.get("betas", ())) == 2:
            given["betas"] = [0.25, 0.75]
        arguments = [f"--optimizer.{key}={value}" for key, value in given.items()]
        parsed = parser.parse_args([f"--optimizer={kind.__module__}.{kind.__name__}", *arguments])
        options = parsed.optimizer.init_args.as_dict()
        optimizer = kind([nn.Linear(1, 1).weight], **options)
        found = optimizer.defaults | {"backend": optimizer.backend}
        found["clip_grad_norm"] = optimizer.clip_grad_norm
        assert_same({key: found[key] for key in given}, given, name)


@pytest.mark.parametrize("decouple_lr", [False, True])
def test_the_porting_rows_for_optimi(decouple_lr):
    optimi = pytest.importorskip("optimi")
    (model, batches), (twin, _) = setting(), setting()
    theirs = optimi.AdamW(twin.parameters(), 0.01, weight_decay=0.01, decouple_lr=decouple_lr)
    decay = 0.01 / 0.01 if decouple_lr else 0.01
    optimizer = mmopt.AdamW(model.parameters(), 0.01, (0.9, 0.99), 1e-6, decay)
    for batch in batches:
        take_step(model, optimizer, batch)
        take_step(twin, theirs, batch)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=2e-6)


def prepared(library, model, optimizer):
    from accelerate import Accelerator
    from lightning import Fabric

    if library == "accelerate":
        return Accelerator(cpu=True).prepare(model, optimizer)
    return Fabric(accelerator="cpu").setup(model, optimizer)


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_the_settings_of_a_population_and_of_lookahead_pass_through_a_wrapper(library):
    model, _ = setting()
    _, wrapper = prepared(library, model, lookahead := mmopt.Lookahead(inner := multi_model(model)))
    wrapper.sharing_ratio, wrapper.k = 0.75, 2
    assert (inner.sharing_ratio, lookahead.k) == (wrapper.sharing_ratio, wrapper.k) == (0.75, 2)
    with pytest.raises(ValueError, match="alpha must be"):
        wrapper.alpha = 2
    _, wrapper = prepared(library, model, theirs := stock(model))
    wrapper.k = 3
    assert wrapper.k == 3 and not hasattr(theirs, "k") and not hasattr(wrapper, "alpha")


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_a_clip_that_is_set_on_a_wrapper_acts(library):
    model, batches = setting()
    model, wrapper = prepared(library, model, mmopt.SGD(model.parameters(), lr=1.0))
    wrapper.clip_grad_norm = 0.25
    before = nn.utils.parameters_to_vector(model.parameters())
    take_step(model, wrapper, batches[0])
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.25, rel=1e-4)


@pytest.mark.parametrize("library", ["accelerate", "fabric"])
@pytest.mark.parametrize("value", [False, True])
def test_step_in_backward_that_is_set_on_a_wrapper_reaches_the_optimizer(library, value):
    model, _ = setting()
    optimizer = mmopt.AdamW(model.parameters(), step_in_backward=not value)
    _, wrapper = prepared(library, model, optimizer)
    assert wrapper.step_in_backward is not value
    wrapper.step_in_backward = value
    assert wrapper.step_in_backward is optimizer.step_in_backward is value


def test_a_clip_is_refused_in_a_step_that_deepspeeds_zero_calls(monkeypatch):
    """DeepSpeed is not installed, so a module of the same name makes the call."""
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.zero", sys)

    def step_from_zero(optimizer):
        eval("optimizer.step()", {"__name__": "deepspeed.runtime.zero.stage3"}, locals())

    step_from_zero(drop_in(nn.Linear(1, 1)))
    with pytest.raises(RuntimeError, match="gradient_clipping"):
        step_from_zero(drop_in(nn.Linear(1, 1), clip_grad_norm=1.0))
    with pytest.raises(RuntimeError, match="lamb needs each tensor whole"):
        step_from_zero(mmopt.Lamb(nn.Linear(1, 1).parameters()))
    with pytest.raises(RuntimeError, match="clip_spikes needs each tensor whole"):
        step_from_zero(drop_in(nn.Linear(1, 1), clip_spikes=2))


@ours
def test_a_compiled_step_does_not_recompile_as_the_rate_changes(make):
    from torch._dynamo.testing import CompileCounterWithBackend

    def loop(make):
        model, batches = setting()
        scheduler = lr_scheduler.ExponentialLR(optimizer := make(model), 0.7)

        def train(batch):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        step = (
            train
            if make is stock
            else torch.compile(train, backend=(counter := CompileCounterWithBackend("aot_eager")))
        )
        for index, batch in enumerate(batches):
            with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
                step(batch)
            scheduler.step()
        assert make is stock or counter.frame_count == 1
        return model

    assert_same_training(loop, make)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam"])
def test_a_differentiable_step(name, request):
    torch.set_default_dtype(torch.float64)  # or torch's bias correction would be float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))

    def through_a_step(library):
        torch.manual_seed(1)
        leaves = [torch.rand(5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        rate = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
        param = leaves[0].clone()
        param.grad = leaves[1].clone()
        getattr(library, name)([param], lr=rate, weight_decay=0.5, differentiable=True).step()
        return param, torch.autograd.grad(param.square().sum(), [*leaves, rate])

    torch.testing.assert_close(through_a_step(mmopt), through_a_step(torch.optim))


def test_every_option_set_that_torch_tests_itself_on():
    """torch decides how many sets there are (180 in 2.14), so this checks that no class is lost."""
    ran = run_python(ROOT / "tests/programs/optim_db.py").stdout.split()
    classes = {name for name, value in vars(torch.optim).items() if isinstance(value, type)}
    assert set(ran) == classes - {"Optimizer", "LBFGS", "SparseAdam"}
    assert min(map(ran.count, ran)) >= 5


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("with_gradients", [1, 2])
def test_sharing_and_sync_are_differentiable(reduction, with_gradients):
    def stepped(*starts):
        params = [start.clone() for start in starts]
        for param in params:
            param.retain_grad()
        for param, start in zip(params[:with_gradients], starts, strict=False):
            param.grad = start.square()
        models = {name: [("w", param)] for name, param in zip("ab", params, strict=True)}
        mmopt.MultiModelOptimizer(
            models, 0.1, rule="sgd", differentiable=True, sync_frequency=1, reduction=reduction
        ).step()
        return params[0] * params[1]

    starts = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in "ab"]
    assert torch.autograd.gradcheck(stepped, starts)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, mmopt.Lookahead])
def test_fabrics_wrapper_refuses_a_step_inside_ema_weights(wrap):
    from lightning import Fabric

    model = nn.Linear(3, 2)
    inner = wrap(mmopt.AdamW(model.parameters(), ema_decay=0.9))
    _, optimizer = Fabric(accelerator="cpu").setup(model, inner)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match="inside ema_weights"):
        optimizer.step()


def test_fabrics_wrapper_changes_the_population_inside_it():
    from lightning import Fabric

    inner = mmopt.MultiModelOptimizer({name: nn.Linear(3, 2) for name in "abc"})
    wrapper = Fabric(accelerator="cpu").setup_optimizers(inner)
    wrapper.remove_model("a")
    wrapper.pause_model("b")
    wrapper.sharing_ratio = 0.5
    wrapper.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    assert inner.param_groups[-1]["model_name"] is None
    assert (list(inner.models), inner.paused, inner.sharing_ratio) == (["b", "c"], {"b"}, 0.5)
