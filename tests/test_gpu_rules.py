"""Every rule on the GPU beside the same rule on the CPU. It needs no other library's optimizers."""

import pytest
import standin
import torch
from helpers import copies, give_grads, make_params, multi, params_of
from reference import assert_near, wide

import mmopt

pytestmark = pytest.mark.gpu
# Muon multiplies in another type there, and 8-bit state may round to the next code. Each has its
# own tests.
RULES = [name for name in mmopt.available() if name not in ("lookahead", "muon", "adamw8bit")]
FUSED = [name for name in RULES if not mmopt.get(name).rule.whole]
SHAPES = [(3, 1500), (7,)]  # whole tiles, a part of one, and less than a pack


def other_options(name):
    """Every flag turned over, and the terms that default to nothing turned on."""
    kind = mmopt.get(name)
    defaults = {key: value for key, value in kind.bind(None).items() if key in kind.rule.options}
    flags = {key: not value for key, value in defaults.items() if isinstance(value, bool)}
    terms = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.8}
    options = flags | {key: value for key, value in terms.items() if key in defaults}
    if name == "fusedlamb":
        del options["amsgrad"]  # which it refuses
    options.pop("fsdp_in_use", None)  # which Prodigy refuses
    return {key: value for key, value in options.items() if key in kind.signature.parameters}


@pytest.fixture(autouse=True)
def runs_gpu_code(target):
    if standin.runs_cpu_kernels() and target.backend != "torch":
        pytest.skip("on the stand-in this would compare the CPU's kernels with themselves")


def compare(target, make, models):
    ours = make([copies(model, device="cuda") for model in models], target)
    theirs = make(models, target._replace(backend="cpu"))
    for _ in range(7):  # past RAdam's rectification and the Rangers' first slow step
        give_grads(params_of(ours), params_of(theirs))
        ours.step(), theirs.step()
    for param, expected in zip(params_of(ours), params_of(theirs), strict=True):
        assert_near(param, wide(expected))
        assert ours.state[param].keys() == theirs.state[expected].keys()
        for key, value in theirs.state[expected].items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                assert_near(ours.state[param][key], wide(value), key)


@pytest.mark.parametrize("name", RULES)
def test_every_rule_with_its_defaults(target, name):
    def make(models, target):
        return mmopt.create(name, *models, backend=target.backend)

    # Shampoo inverts matrices that are too ill-conditioned for float32.
    shapes, dtype = ([(4, 5)], torch.float64) if name == "shampoo" else (SHAPES, torch.float32)
    compare(target, make, [make_params(shapes, dtype=dtype)])


@pytest.mark.parametrize("name", [name for name in FUSED if not hasattr(mmopt.get(name), "eval")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_fused_rule_in_a_population_with_other_options(target, name, dtype):
    def make(models, target):
        options = {"clip_grad_norm": 30.0, "sync_frequency": 2, **other_options(name)}
        if dtype == torch.bfloat16:  # so that one rounding the other way does not add up
            options |= {"master_weights": True, "state_dtype": torch.float32}
        return multi(models, target, rule=name, **options)

    compare(target, make, [make_params(SHAPES, dtype=dtype) for _ in "ab"])
