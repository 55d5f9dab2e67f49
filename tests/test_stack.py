"""A Stack against the same modules in a loop."""

import copy
import dataclasses
import io
import random
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mmopt
from mmopt.cli.tiny_gpt import TinyGPT
from mmopt.stack import columns, stamps, watch

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:this Stack runs")


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def perceptron(width=8):
    return nn.Sequential(
        *(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width, bias=False), nn.ReLU()),
        *(nn.Linear(width, 2), nn.Tanh(), nn.ReLU()),
    )


def flatten(_, x):
    return x.view(len(x), -1)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding="same", groups=2), nn.GroupNorm(2, 4)),
        *(nn.AdaptiveAvgPool2d(2), Custom(flatten), nn.Linear(16, 2)),
    )


def tied_gpt():
    model = TinyGPT(width=8, layers=1, heads=2)
    model.head.weight = model.tokens.weight
    return model


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(9, 4, padding_idx=1), layer, nn.Linear(4, 2))


class Custom(nn.Module):
    def __init__(self, run, **attributes):
        super().__init__()
        self.run = run
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def custom(run, **attributes):
    """Each member gets a `net`, and copies of the attributes."""
    return lambda: Custom(run, net=mlp(), **copy.deepcopy(attributes))


def recurrent(kind):
    return lambda: Custom(lambda m, x: m.cell(x)[0], cell=kind(4, 3))


def count_calls(module, x):
    module.calls += 1
    return module.net(x) * module.calls


def keep_outputs(module, x):
    module.seen.append(module.net(x).detach())
    return module.net(x) + sum(module.seen)


def assign_average(module, x):
    module.average = 0.5 * module.average + module.net(x).detach().mean(0)
    return module.net(x) - module.average


def decay_weight(module, x):
    with torch.no_grad():
        module.net[0].weight.mul_(0.5)
    return module.net(x)


def write_through_view(module, x):
    y = module.net[0](x)
    y.flatten()[3] = 1
    return y


def assign_by_index(module, x):
    y = module.net[0](x)
    y[:, 0], y[1] = 0, module.net[0].bias
    y[y > 0.5] = 0.5
    y += 1
    return y


def in_other_modes(module, x):
    with torch.no_grad():
        target = module.net(x).flip(0)
    with torch.autocast("cpu", enabled=False):
        return module.net(x) * target


def branch_after_norm(module, x):
    y = module.net(module.norm(x))
    return y if y.sum() > 0 else -y


def listed_weight():
    model = Custom(lambda m, x: functional.linear(x, m.weights[0]), net=nn.Linear(4, 2, bias=False))
    model.weights = [model.net.weight]
    return model


def bound_method():
    model = Custom(lambda m, x: m.call(x), net=mlp())
    model.call = model.net.forward
    return model


def transformer(name):
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=8, use_cache=False)
    return transformers.AutoModel.from_config(config)


def vectors(*lead):
    return torch.randn(*lead, 5, 4)


def images(*lead):
    return torch.randn(*lead, 3, 2, 6, 6)


def tokens(*lead):
    return torch.randint(9, (*lead, 3, 6))


BFLOAT16 = {"atol": 2**-5, "rtol": 2**-6}
BATCHED = {
    "mlp": (mlp, vectors),
    "activations": (perceptron, vectors),
    "wide": (lambda: perceptron(300), vectors),
    "one vector": (mlp, lambda *lead: torch.randn(*lead, 4)),
    "cnn": (cnn, images),
    "channels last": (lambda: cnn()[:7].to(memory_format=torch.channels_last), images),
    "transposed": (lambda: nn.ConvTranspose2d(2, 2, 3), images),
    "tied gpt": (tied_gpt, tokens),
    "encoder": (encoder, tokens),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), vectors),
    "bound method": (bound_method, vectors),
    "constant": (custom(lambda m, x: m.net(x) * m.scale, scale=torch.tensor([1.0, 2.0])), vectors),
    "scalar": (custom(lambda m, x: m.net(x) * m.gain, gain=nn.Parameter(torch.ones(()))), vectors),
    "isinstance": (
        custom(lambda m, x: m.net(x) + isinstance(m.net[0].bias, nn.Parameter)),
        vectors,
    ),
    "unused": (custom(lambda m, x: m.net[0](x)), vectors),
    "listed weight": (listed_weight, vectors),
    "returned weight": (custom(lambda m, x: m.net[0].bias.view(2, 4)), vectors),
    "index assignment": (custom(assign_by_index), vectors),
    "with a loss": (
        custom(lambda m, x: functional.cross_entropy(m.net(x), x[:, :2].argmax(1))),
        vectors,
    ),
    "in other modes": (custom(in_other_modes), vectors),
    "stacks": (lambda: mmopt.Stack([mlp(), mlp()]), vectors),
}
LOOPED = {
    "LSTM": (recurrent(nn.LSTM), vectors),
    "F.batch_norm": (lambda: nn.Sequential(nn.BatchNorm1d(4, momentum=None), mlp()), vectors),
    "if y.sum() > 0": (custom(branch_after_norm, norm=nn.BatchNorm1d(4)), vectors),
    "checkpoint": (custom(lambda m, x: checkpoint(m.net, x, use_reentrant=False)), vectors),
    "Custom.forward() changes": (custom(count_calls, calls=0), vectors),
    "self.seen": (custom(keep_outputs, seen=[]), vectors),
    "_buffers": (custom(assign_average, average=nn.Buffer(torch.zeros(2))), vectors),
    "in place, with mul_": (custom(decay_weight), vectors),
    "in place, with setitem": (custom(write_through_view), vectors),
    "max_norm": (lambda: nn.Embedding(9, 4, max_norm=1.0), tokens),
    "uses as_strided": (custom(lambda m, x: m.net(x).as_strided((2, 2), (1, 3))), vectors),
}


def twins(make, count=3):
    """A stack, and a loop's copy of its members."""
    models = [make() for _ in range(count)]
    looped = nn.ModuleDict({str(row): model for row, model in enumerate(copy.deepcopy(models))})
    return mmopt.Stack(models), looped


def in_loop(looped, inputs, each=False):
    models = enumerate(looped.values())
    return torch.stack([model(inputs[row] if each else inputs) for row, model in models])


def grads(module):
    return {name: param.grad for name, param in module.named_parameters()}


def check_pass(stack, looped, inputs, each=False, **tolerance):
    """One forward and backward pass on both, which leaves their gradients in place."""
    ours, theirs = (stack.each if each else stack)(inputs), in_loop(looped, inputs, each)
    assert_close(ours, theirs, **tolerance)
    direction = torch.randn_like(ours) / 8
    ours.backward(direction)
    theirs.backward(direction)
    assert_close(grads(stack), grads(looped), **tolerance)
    assert_close(stack.state_dict(), looped.state_dict(), **tolerance)


def settled(make=mlp, inputs=vectors):
    """Twins after their first pass, which takes another route than later ones."""
    stack, looped = twins(make)
    check_pass(stack, looped, inputs())
    stack.zero_grad()
    looped.zero_grad()
    return stack, looped


@pytest.mark.parametrize("each", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("kind", [*BATCHED, *LOOPED])
def test_passes_match_the_loop(kind, each):
    make, inputs = (BATCHED | LOOPED)[kind]
    stack, looped = twins(make)
    for training in (True, True, False):
        check_pass(stack.train(training), looped.train(training), inputs(*[3] * each), each)
        if kind in BATCHED:
            assert stack.fallback is None
        elif training:
            assert kind in stack.fallback
    batch = inputs()
    with torch.inference_mode():
        assert_close(stack(batch), in_loop(looped, batch))


@pytest.mark.parametrize(
    "kind", ["mlp", "wide", "cnn", "tied gpt", "encoder", "transposed", "with a loss"]
)
def test_autocast_gives_the_types_of_the_loop(kind):
    make, inputs = BATCHED[kind]
    stack, looped = twins(make)
    batch = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = stack(batch), in_loop(looped, batch)
    assert stack.fallback is None
    assert_close(ours, theirs, **BFLOAT16)
    ours.sum().backward()
    assert {param.grad.dtype for param in stack.parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["mlp", "cnn", "tied gpt", "encoder"])
def test_a_nan_stays_in_its_member(kind):
    make, inputs = BATCHED[kind]
    stack, looped = twins(make)
    for models in (stack, looped):
        next(models["1"].parameters()).detach().fill_(torch.nan)
    batch = inputs()
    outputs = stack(batch)
    outputs.sum().backward()
    in_loop(looped, batch).sum().backward()
    assert outputs[1].isnan().all()
    for name in "02":
        assert_close(grads(stack[name]), grads(looped[name]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mask", [(6, 6), (3, 1, 6, 6), (1, 2, 6, 6), (3, 1, 1, 6)])
@pytest.mark.parametrize("each", [False, True])
def test_attention_masks(mask, each):
    def attend(module, x, mask):
        return functional.scaled_dot_product_attention(module.net(x), x[..., :2], x, attn_mask=mask)

    stack, looped = twins(custom(attend))
    x, mask = torch.randn(*[3] * each, 3, 2, 6, 4), torch.randn(*[3] * each, *mask)
    rows = [(x[row], mask[row]) if each else (x, mask) for row in range(3)]
    expected = torch.stack([model(*row) for model, row in zip(looped.values(), rows, strict=True)])
    assert_close((stack.each if each else stack)(x, mask=mask), expected)
    assert stack.fallback is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 4)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout()),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5),
    ],
)
def test_dropout_differs_between_members(make):
    model = make()
    stack = mmopt.Stack([copy.deepcopy(model) for _ in range(2)])
    assert not torch.equal(*stack(vectors()))
    assert stack.fallback is None


def test_an_index_out_of_range_does_not_read_another_member():
    stack, _ = twins(lambda: nn.Embedding(4, 2))
    for index in (4, -1):
        with pytest.raises(IndexError):
            stack.each(torch.tensor([[0], [index], [0]]))


def test_lora_adapters_share_their_frozen_base_and_differ_in_alpha():
    from peft import LoraConfig, get_peft_model

    base = mlp().requires_grad_(False)

    alphas = iter([2, 4, 16])

    def adapter():
        shell = copy.deepcopy(base, {id(param): param for param in base.parameters()})
        options = {"target_modules": ["0"], "init_lora_weights": False}
        return get_peft_model(shell, LoraConfig(r=2, lora_alpha=next(alphas), **options))

    address = base[0].weight.data_ptr()
    stack, looped = twins(adapter)
    for _ in range(2):
        check_pass(stack, looped, vectors())
    assert stack.fallback is None
    assert stack["2"].base_model.model[0].weight.data_ptr() == address


def test_a_common_trunk_gets_the_sum_of_the_gradients():
    trunk = nn.Linear(4, 4)
    stack, looped = settled(lambda: nn.Sequential(trunk, mlp()))
    check_pass(stack, looped, vectors(3), each=True)
    assert stack.fallback is None
    assert stack["0"][0].weight is stack["2"][0].weight is trunk.weight


def test_a_common_batch_norm_is_updated_by_each_member():
    trunk = nn.BatchNorm1d(4)
    stack, _ = settled(lambda: nn.Sequential(trunk, mlp()))
    assert "all members hold" in stack.fallback
    assert trunk.num_batches_tracked == 3


def test_frozen_aliases_are_not_copied_and_partial_sharing_is_kept():
    models = [mlp() for _ in range(3)]
    for model in models:
        model[0].weight = nn.Parameter(models[0][0].weight.detach(), requires_grad=False)
    stack = mmopt.Stack(models)
    check_pass(stack, copy.deepcopy(nn.ModuleDict(stack)), vectors())
    assert len({model[0].weight.data_ptr() for model in models}) == 1
    models[1][2].bias = models[2][2].bias
    stack.zero_grad()
    check_pass(stack, copy.deepcopy(nn.ModuleDict(stack)), vectors())
    assert stack.fallback is None


def halve(_module, _inputs, output):
    return output / 2


EDITS = {
    "value": (lambda m: m[0].weight.detach().mul_(2), None),
    "data": (lambda m: setattr(m[0].weight, "data", torch.ones(8, 4)), None),
    "set_": (lambda m: m[0].bias.requires_grad_(False).set_(torch.ones(8)).requires_grad_(), None),
    "parameter": (lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(2))), None),
    "layer": (lambda m: m.__setitem__(2, copy.deepcopy(m[2]).requires_grad_(False)), None),
    "assigned": (lambda m: m.load_state_dict(m.state_dict(), assign=True), None),
    "frozen": (lambda m: m[0].requires_grad_(False), None),
    "gradient hook": (lambda m: m[0].weight.register_hook(torch.neg), None),
    "swapped": (lambda m: torch.utils.swap_tensors(m[2].bias, nn.Parameter(torch.ones(2))), None),
    "moved": (lambda m: m[0].bias.detach().share_memory_(), None),
    "round trip": (lambda m: m.double().float(), None),
    "mode": (lambda m: m[1].eval(), None),
    "attribute": (lambda m: setattr(m[1], "note", 1), None),
    "forward": (lambda m: setattr(m[1], "forward", torch.exp), "exp"),
    "hook": (lambda m: m[1].register_forward_hook(halve), "truediv"),
    "class": (lambda m: m.__setitem__(1, nn.ReLU()), "relu"),
    "no bias": (lambda m: setattr(m[2], "bias", None), "operands"),
    "longer": (lambda m: m.append(nn.ReLU()), "relu"),
    "shared memory": (lambda m: m.share_memory(), None),
}


@pytest.fixture(params=["compiled", "python"])
def either_stamps(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(stamps.native, "load", lambda _: (None, "not built"))
        in_python = runpy.run_module(stamps.__name__)
        monkeypatch.setattr(watch, "stamp_contents", in_python["stamp_contents"])
        for user in (watch, columns):
            monkeypatch.setattr(user, "stamp_addresses", in_python["stamp_addresses"])


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_one_member_is_noticed(edit):
    name = "01"[len(edit) % 2]
    change, reason = EDITS[edit]
    stack, looped = settled()
    change(stack[name])
    change(looped[name])
    for _ in range(2):
        check_pass(stack, looped, vectors())
    assert stack.fallback is None if reason is None else reason in stack.fallback


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_edits_inside_attributes_are_noticed(either_stamps):
    @dataclasses.dataclass(slots=True)
    class Config:
        gains: list
        sign: int = 1

    def run(module, x):
        return module.net(x) * module.config.gains[0] + module.shift * module.config.sign

    stack, looped = settled(custom(run, config=Config([1.0]), shift=torch.ones(1)))
    for edit in (
        lambda models: models["2"].config.gains.__setitem__(0, 2.0),
        lambda models: models["2"].config.gains.__setitem__(0, 1.0),
        lambda models: models["1"].shift.add_(1),
        lambda models: setattr(models["1"].config, "sign", -1),
        lambda models: setattr(models["2"].net[0].bias, "data", torch.ones(8)),
    ):
        edit(stack), edit(looped)
        check_pass(stack, looped, vectors())
        assert stack.fallback is None


def test_batching_resumes_when_a_hook_goes_or_a_cache_is_full():
    def run(module, x):
        if module.table is None:
            module.table = torch.arange(2.0)
        return module.net(x) + module.table

    stack, looped = twins(custom(run, table=None))
    for _ in range(2):
        check_pass(stack, looped, vectors())
    assert stack.fallback is None
    seen = []
    with stack["1"].register_forward_pre_hook(lambda *_: seen.append(1)):
        check_pass(stack, looped, vectors())
        assert seen == [1]
    check_pass(stack, looped, vectors())
    assert stack.fallback is None


def test_any_history_of_gradients_matches_the_loop():
    pair = settled()
    actions = {
        "together": lambda m, x: (m(x) if m is pair[0] else in_loop(m, x)).sum().backward(),
        "alone": lambda m, x: m["1"](x).sum().backward(),
        "clear": lambda m, x: m.zero_grad(),
        "clear one": lambda m, x: m["2"].zero_grad(),
        "zero": lambda m, x: m.zero_grad(set_to_none=False),
        "assign": lambda m, x: setattr(m["0"][0].bias, "grad", x.flatten()[:8].clone()),
        "clip": lambda m, x: nn.utils.clip_grad_norm_(m["1"].parameters(), 0.1),
        "step": lambda m, x: torch.optim.SGD(m.parameters(), lr=1e-3).step(),
        "freeze": lambda m, x: m["0"].requires_grad_(bool(x.sum() > 0)),
        "restack": lambda m, x: setattr(m["1"][0].weight, "data", m["1"][0].weight.data.clone()),
    }
    chooser = random.Random(0)
    for _ in range(60):
        for name in chooser.choices(list(actions), [4] + [1] * 9, k=3):
            batch = vectors()
            for models in pair:
                actions[name](models, batch)
        assert_close(*map(grads, pair), atol=1e-4, rtol=1e-5)
    assert_close(*(models.state_dict() for models in pair))


def test_a_wide_gradient_takes_the_memory_of_the_last_only_when_that_is_free():
    stack, looped = settled(lambda: perceptron(300))
    check_pass(stack, looped, vectors())
    weight = stack["1"][2].weight
    address = weight.grad.data_ptr()
    for holds_it in (False, True):
        held, before = weight.grad if holds_it else None, weight.grad.clone()
        stack.zero_grad()
        looped.zero_grad()
        check_pass(stack, looped, vectors())
        assert (weight.grad.data_ptr() != address) == holds_it
    assert torch.equal(held, before)


def test_a_pass_made_before_members_change_still_reaches_them():
    stack, looped = settled()
    batch = vectors()
    loss = stack(batch).sum()
    removed = stack.remove("1")
    assert len(stack(batch)) == 2
    loss.backward()
    in_loop(looped, batch).sum().backward()
    assert_close(grads(removed), grads(looped["1"]))
    assert_close(grads(stack["2"]), grads(looped["2"]))
    assert type(removed[0].weight) is nn.Parameter


def test_autograd_can_name_the_members_and_differentiate_twice():
    stack, looped = twins(mlp)
    for _ in range(2):
        batch = vectors().requires_grad_()
        found = []
        for models, outputs in ((stack, stack(batch)), (looped, in_loop(looped, batch))):
            (slope,) = torch.autograd.grad(outputs.sum(), batch, create_graph=True)
            loss = slope.square().sum() + outputs.sum()
            found.append(torch.autograd.grad(loss, list(models.parameters())))
        assert_close(*found)


@pytest.mark.parametrize(
    "pick",
    [lambda m: [*m.parameters()], lambda m: [*m["1"].parameters()], lambda m: m["2"][0].weight],
    ids=["all", "one member", "one tensor"],
)
def test_a_backward_pass_gives_gradients_to_those_that_it_names(pick):
    stack, looped = settled()
    batch = vectors()
    for _ in range(2):
        (stack(batch).sum() + stack["1"](batch).sum()).backward(inputs=pick(stack))
        (in_loop(looped, batch).sum() + looped["1"](batch).sum()).backward(inputs=pick(looped))
        assert_close(grads(stack), grads(looped))
    check_pass(stack, looped, batch)


def test_a_backward_pass_takes_a_generator_of_parameters_or_raises():
    stack, _ = settled()
    try:
        stack(vectors()).sum().backward(inputs=stack["1"].parameters())
    except TypeError as error:
        assert "as a list" in str(error) and torch.__version__ < "2.14"
    else:
        assert stack["1"][0].weight.grad is not None


@pytest.mark.parametrize("options", [{"allow_unused": True}, {"materialize_grads": True}])
@pytest.mark.parametrize("batched", [False, True])
def test_autograd_grad_of_one_member_after_plain_passes(options, batched):
    stack, looped = settled(BATCHED["unused"][0])
    batch, directions = vectors(), torch.randn(*[2] * batched, 3, 5, 8)
    found = [
        torch.autograd.grad(
            outputs + models["1"](batch),
            models["1"].parameters(),
            directions,
            is_grads_batched=batched,
            **options,
        )
        for models, outputs in ((stack, stack(batch)), (looped, in_loop(looped, batch)))
    ]
    assert_close(*found)
    assert set(grads(stack).values()) == {None}
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(stack(batch).sum(), stack["1"].parameters())


def frozen_pass(models, run):
    models.requires_grad_(False)
    run()
    models.requires_grad_(True)


@pytest.mark.parametrize("start", [twins, settled])
@pytest.mark.parametrize(
    "edit",
    [
        frozen_pass,
        lambda models, run: frozen_pass(models["1"][0], run),
        lambda models, run: models.requires_grad_(False),
        lambda models, run: models["1"].requires_grad_(False),
        lambda models, run: models["1"][0].weight.register_hook(lambda grad: 3 * grad),
    ],
    ids=["a frozen pass", "a partly frozen pass", "all frozen", "one frozen", "a hook"],
)
def test_edits_between_forward_and_backward_count_as_in_a_loop(start, edit):
    stack, looped = start(mlp)
    batch = vectors()
    for models, run in ((stack, lambda: stack(batch)), (looped, lambda: in_loop(looped, batch))):
        loss = run().square().sum()
        edit(models, run)
        loss.backward()
    assert_close(grads(stack), grads(looped))


@pytest.mark.parametrize(
    "leave",
    [
        lambda stack: setattr(stack["0"][0].weight, "data", stack["0"][0].weight.data.clone()),
        lambda stack: stack["1"].share_memory(),
        lambda stack: mmopt.Stack([stack["0"], stack["1"]]),
    ],
    ids=["new data", "shared memory", "another stack"],
)
def test_the_optimizer_clears_the_gradients_of_members_that_left_their_rows(leave):
    stack, _ = settled()
    optimizer = mmopt.MultiModelOptimizer(stack, sharing_ratio=0)
    optimizer.zero_grad()
    other = leave(stack)
    for _ in range(2):
        (other if isinstance(other, mmopt.Stack) else stack["0"])(vectors()).sum().backward()
        optimizer.zero_grad()
    assert set(grads(stack).values()) == {None}


def test_members_can_be_tied_and_reparametrized_later():
    stack, looped = settled()
    for models in (stack, looped):
        models["1"][0].weight.data = models["0"][0].weight.data
        nn.utils.parametrize.register_parametrization(models["2"][2], "weight", nn.Tanh())
    check_pass(stack, looped, vectors())
    assert stack["1"][0].weight.is_set_to(stack["0"][0].weight)


def test_bad_input_is_no_reason_to_loop():
    stack, _ = twins(encoder)
    with pytest.raises(IndexError):
        stack(tokens() + 9)
    stack(tokens())
    assert stack.fallback is None


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_each_member_draws_its_own_numbers_on_the_host(draw):
    stack, _ = twins(custom(lambda m, x: 0 * m.net(x) + draw()))
    assert len(stack(vectors()).unique()) == 3
    assert stack.fallback is not None


def test_a_replaced_member_raises_until_the_optimizer_has_it():
    stack, _ = twins(mlp)
    optimizer = mmopt.MultiModelOptimizer(stack, sharing_ratio=0)
    stack["1"] = fresh = mlp()
    before = fresh[0].weight.clone()
    stack(vectors()).sum().backward()
    with pytest.raises(RuntimeError, match="'1' was replaced"):
        optimizer.step()
    optimizer.remove_model("1"), optimizer.add_model("1", fresh)
    optimizer.step()
    assert list(stack) == ["0", "1", "2"]
    assert (fresh[0].weight != before).all()


def test_ddp_reduces_every_gradient(tmp_path):
    def double(_, bucket):
        (done := torch.futures.Future()).set_result(2 * bucket.buffer())
        return done

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        stack, looped = settled(cnn, images)
        wrapped = nn.parallel.DistributedDataParallel(stack)
        wrapped.register_comm_hook(None, double)
        for _ in range(3):
            first, second = images(), images()
            wrapped.zero_grad()
            with wrapped.no_sync():
                wrapped(first).mean().backward()
            wrapped(second).mean().backward()
            looped.zero_grad()
            (2 * (in_loop(looped, first).mean() + in_loop(looped, second).mean())).backward()
            assert_close(grads(stack), grads(looped))
        assert stack.fallback is None
    finally:
        torch.distributed.destroy_process_group()


def test_inside_transforms_and_checkpoints():
    stack, looped = settled()
    batch = vectors()
    assert_close(*(torch.func.jacrev(f)(batch) for f in (stack, lambda x: in_loop(looped, x))))
    checkpoint(stack, batch, use_reentrant=False).sum().backward()
    in_loop(looped, batch).sum().backward()
    assert_close(grads(stack), grads(looped))
    zeros = {name: torch.zeros_like(param) for name, param in stack.named_parameters()}
    assert not torch.func.functional_call(stack, zeros, batch).any()
    check_pass(stack, looped, batch)
    assert stack.fallback is None


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    label: str


@pytest.mark.parametrize("loops", [False, True])
def test_structured_arguments_and_results(loops):
    def run(module, pair, *, gain):
        y = module.net(pair["x"]) * gain
        return {"all": (y, None, 3), "record": Result(y.sum(), "sum"), "same": torch.ones(2)}

    stack, looped = twins(custom(run))
    if loops:
        stack["1"].net.append(nn.Tanh()), looped["1"].net.append(nn.Tanh())
    batch = vectors(3)
    result, expected = stack.each({"x": batch}, gain=2), looped["2"]({"x": batch[2]}, gain=2)
    assert (stack.fallback is not None) == loops
    assert_close(result["all"][0][2], expected["all"][0])
    assert_close(result["record"].value[2], expected["record"].value)
    assert (*result["all"][1:], result["record"].label) == (None, 3, "sum")
    assert result["same"].shape == (3, 2)


def test_an_object_in_the_result_becomes_a_list():
    stack, looped = twins(custom(lambda m, x: torch.distributions.Normal(m.net(x), 1.0, False)))
    batch = vectors()
    assert_close(stack(batch)[1].mean, looped["1"](batch).mean)
    assert "Normal" in stack.fallback


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return buffer


def test_members_stay_ordinary():
    models = [nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(8)]
    alone, weight = saved(models[3].state_dict()), models[3][0].weight
    stack = mmopt.Stack(models)
    assert stack["3"] is stack[3] is stack[-5] is models[3]
    assert stack["3"][0].weight is weight
    assert len(saved(stack["3"].state_dict()).getvalue()) == len(alone.getvalue())
    assert list(stack.state_dict()) == list(nn.ModuleDict(stack).state_dict())
    for twin in (copy.deepcopy(stack["3"]), torch.load(saved(stack["3"]), weights_only=False)):
        assert type(twin[0].weight) is nn.Parameter
        assert not vars(twin[0].weight)
    stack["0"].load_state_dict(torch.load(alone))
    outputs = stack(torch.randn(4, 64))
    assert_close(outputs[0], outputs[3])


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "double", "compile", "compile a member"])
def test_copies_and_conversions(way):
    stack, looped = settled(cnn, images)
    batch = images()
    if way == "double":
        stack, looped, batch = stack.double(), looped.double(), batch.double()
    elif way == "compile":
        stack.compile(backend="aot_eager")
        with torch.no_grad():
            assert_close(torch.compile(stack, backend="aot_eager")(batch), in_loop(looped, batch))
    elif way == "compile a member":
        torch.compile(stack["1"], backend="aot_eager", fullgraph=True)(batch).sum().backward()
        looped["1"](batch).sum().backward()
    else:
        old = stack
        stack = (
            copy.deepcopy(old) if way == "deepcopy" else torch.load(saved(old), weights_only=False)
        )
        nn.init.zeros_(old["0"][0].weight)
    check_pass(stack, looped, batch)
    assert stack.fallback is None


def test_two_stacks_can_hold_one_member():
    stack, looped = settled()
    part, twin = mmopt.Stack([stack["2"], stack["0"]]), [looped["2"], looped["0"]]
    batch = vectors()
    (stack(batch).sum() + part(batch).sum()).backward()
    (in_loop(looped, batch).sum() + sum(model(batch).sum() for model in twin)).backward()
    assert_close(grads(stack), grads(looped))


def test_lazy_members_batch_once_they_are_made():
    stack = mmopt.Stack([nn.LazyLinear(2) for _ in range(2)])
    batch = vectors()
    assert_close(stack(batch), stack(batch))
    assert stack.fallback is None


@pytest.mark.filterwarnings("error:this Stack runs")
def test_one_member_runs_by_itself():
    stack, looped = twins(cnn, count=1)
    check_pass(stack, looped, images())
    assert "one member" in stack.fallback


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["Bert", "GPT2", "Llama"])
def test_models_of_transformers_with_a_mask_each(name, autocast):
    stack, looped = twins(lambda: transformer(name).eval())
    batch, masks = tokens(3), torch.arange(6) < torch.randint(2, 7, (3, 3, 1))
    with torch.autocast("cpu", torch.bfloat16, autocast):
        ours = stack.each(batch, attention_mask=masks).last_hidden_state
        rows = zip(looped.values(), batch, masks, strict=True)
        theirs = torch.stack([m(x, attention_mask=mask).last_hidden_state for m, x, mask in rows])
    assert stack.fallback is None
    assert_close(ours, theirs, **BFLOAT16 if autocast else {})
    ours[..., 0].mean().backward()
    theirs[..., 0].mean().backward()
    assert_close(grads(stack), grads(looped), **BFLOAT16 if autocast else {})


ATTENTIONS = {
    "with weights": ({}, lambda x: ((x, x, x), {})),
    "padded": (
        {"batch_first": True, "bias": False},
        lambda x: (
            (x, x, x),
            {"key_padding_mask": x[..., 0] > x[..., :1, 0], "need_weights": False},
        ),
    ),
    "across": (
        {},
        lambda x: (
            (x[:2], x, -x),
            {"attn_mask": torch.randn(6, 2, 5), "average_attn_weights": False},
        ),
    ),
    "causal, with no batch": (
        {},
        lambda x: (
            (x[:, 0], x[:, 1], x[:, 2]),
            {"attn_mask": torch.ones(5, 5).triu(1) > 0, "is_causal": True, "need_weights": False},
        ),
    ),
    "unusual": ({"add_bias_kv": True}, lambda x: ((x, x, x), {})),
}


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_multihead_attention(kind):
    options, arguments = ATTENTIONS[kind]
    stack, looped = twins(lambda: nn.MultiheadAttention(4, 2, **options))
    args, kwargs = arguments(torch.randn(5, 3, 4))
    ours, rows = stack(*args, **kwargs), [model(*args, **kwargs) for model in looped.values()]
    theirs = [None if p[0] is None else torch.stack(p) for p in zip(*rows, strict=True)]
    assert stack.fallback is None
    assert_close(list(ours), theirs)
    for outputs in (ours, theirs):
        sum(output.square().mean() for output in outputs if output is not None).backward()
    assert_close(grads(stack), grads(looped))


def test_bad_input():
    with pytest.raises(ValueError, match=r"'weight' is .*\(2, 4\).* in 'a' .*\(3, 4\).* in 'b'"):
        mmopt.Stack({"a": nn.Linear(4, 2), "b": nn.Linear(4, 3)})
    with pytest.raises(ValueError, match="empty"):
        mmopt.Stack([])
    for models in (mlp(), nn.Linear(1, 1), [mlp(), 3]):
        with pytest.raises(TypeError, match=r"list or dict|nn\.Module"):
            mmopt.Stack(models)
    stack, looped = settled()
    for name in ("0", "each", "a.b"):
        with pytest.raises(ValueError, match="cannot be named"):
            stack.add(name, mlp())
    with pytest.raises(ValueError, match="a row for each of 3"):
        stack.each(vectors())
    with pytest.raises(RuntimeError, match="Expected size"):
        stack(torch.ones(5, 3))
    check_pass(stack, looped, vectors())
    assert stack.fallback is None
