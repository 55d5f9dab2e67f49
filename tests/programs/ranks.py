"""Run by each rank of a gloo group: `ranks.py RANK WORLD FOLDER`. Prints each case that passed."""

import copy
import datetime
import sys
import warnings
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_optimizer
from helpers import ADAM, backends_used, give_grads, make_params, named, params_of
from reference import Reference, assert_near, assert_same, muon, snapshot, through, wide
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import mmopt
from mmopt.engine import exchange, matrices
from mmopt.engine.whole_matrices import Shards
from mmopt.fallback.bundle import PIECE_SIZES
from mmopt.fallback.partition import TorchPartition
from mmopt.plan import codes
from mmopt.plan.layout import TILE

RANK, WORLD, FOLDER = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
COUPLED = {**ADAM, "clip_grad_norm": 0.5, "sync_frequency": 2}
LAMB = {**ADAM, "clamp_value": 100}
USUAL_WAVE = exchange.WAVE_SIZES["cpu"]


def net():
    """Shards of the first layer are uneven, and some of the last are empty."""
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def backward(models, twins):
    """Each model on this rank's part of a batch; its twin gets the same reduced gradient."""
    for model, twin in zip(models, twins, strict=True):
        model.zero_grad(set_to_none=False)
        model(
            torch.randn(WORLD, 4, 5)[RANK].to(next(model.parameters()))
        ).square().mean().backward()
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = full(param.grad).clone()


def train_beside(optimizer, models, twins, reference, steps=3):
    for _ in range(steps):
        backward(models, twins)
        optimizer.step()
        reference.step()
    for (name, _, _), param in zip(
        reference.tensors(), [p for m in models for p in m.parameters()], strict=True
    ):
        assert_near(full(param), reference.weights[name], name)


def optimizer_for(models, rule="adamw", **options):
    if len(models) == 1:
        return mmopt.create(rule, models[0].parameters(), **options, clip_grad_norm=0.5)
    return mmopt.MultiModelOptimizer(
        dict(zip("ab", models, strict=True)), rule=rule, **COUPLED | options
    )


def assert_equal_on_all_ranks(tensors):
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, [tensor.detach() for tensor in tensors])
    assert_same(everyone[1:], everyone[:1] * (WORLD - 1))


class Counted:
    """Records the number of elements in each all-reduce."""

    def __enter__(self):
        self.original, sizes = dist.all_reduce, []
        dist.all_reduce = lambda t, **options: (
            sizes.append(t.numel()),
            self.original(t, **options),
        )[1]
        return sizes

    def __exit__(self, *_):
        dist.all_reduce = self.original


def ddp():
    for as_view in (False, True):
        for count in (1, 2):
            twins = [net() for _ in range(count)]
            models = [
                DistributedDataParallel(copy.deepcopy(t), gradient_as_bucket_view=as_view)
                for t in twins
            ]
            optimizer = optimizer_for(models, **ADAM)
            train_beside(optimizer, models, twins, Reference(optimizer_for(twins, **ADAM)))
            assert backends_used(optimizer) == {"cpu"}
            assert_equal_on_all_ranks(params_of(optimizer))


def ddp_bfloat16():
    twins = [net().bfloat16() for _ in "ab"]
    models = [
        DistributedDataParallel(copy.deepcopy(t), gradient_as_bucket_view=True) for t in twins
    ]
    optimizer = optimizer_for(models)
    for _ in range(4):
        backward(models, twins)
        optimizer.step()
    assert_equal_on_all_ranks(params_of(optimizer))


def sharded(twins, mesh=None):
    return [
        fully_shard(copy.deepcopy(twin), mesh=mesh or init_device_mesh("cpu", (WORLD,)))
        for twin in twins
    ]


def fsdp():
    lamb = {"rule": through(torch_optimizer.Lamb, **LAMB)}
    for backend in ("cpu", "torch"):
        for count in (1, 2):
            for rule, options, oracle, collectives in (
                ("adamw", ADAM, {}, 1),
                ("lamb", LAMB, lamb, 2),
            ):
                models = sharded(twins := [net() for _ in range(count)])
                optimizer = optimizer_for(models, rule, **options, backend=backend)
                train_beside(
                    optimizer,
                    models,
                    twins,
                    Reference(optimizer_for(twins, rule, **options), **oracle),
                )
                assert backends_used(optimizer) == {backend}
                assert isinstance(optimizer.state[params_of(optimizer)[0]]["exp_avg"], DTensor)
                with Counted() as sizes:
                    optimizer.step()
                assert len(sizes) == collectives
    merged = optimizer.averaged_state_dict()["0.weight"]
    assert_near(full(merged), sum(wide(full(model[0].weight)) for model in models) / 2)
    gap = torch.cat(
        [
            (full(a) - full(b)).flatten()
            for a, b in zip(*(m.parameters() for m in models), strict=True)
        ]
    )
    assert optimizer.metrics()["distance/a"] == pytest.approx(gap.norm().item() / 2)


def replicas_count_once():
    mesh = init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("replicate", "shard"))
    models = sharded(twins := [net()], mesh)
    train_beside(
        optimizer_for(models, **ADAM), models, twins, Reference(optimizer_for(twins, **ADAM))
    )

    line = init_device_mesh("cpu", (WORLD,))
    give_grads(whole := make_params([(5, 4)] * 3))
    mixed = [
        nn.Parameter(distribute_tensor(p.detach().clone(), line, [how]))
        for p, how in zip(whole, [Shard(1), Replicate()], strict=False)
    ]
    for param, twin in zip(mixed, whole, strict=False):
        param.grad = distribute_tensor(twin.grad, line, [Shard(0)])  # placed unlike its parameter
    mixed.append(copy.deepcopy(whole[2]))
    mixed[2].grad = whole[2].grad.clone()
    norms = mmopt.clip_grad_norm_(mixed, 1.0), nn.utils.clip_grad_norm_(whole, 1.0)
    assert_near(norms[0], wide(norms[1]))
    for param, twin in zip(mixed, whole, strict=True):
        assert_near(full(param.grad), wide(twin.grad))


def what_shards_cannot_do():
    models = sharded(twins := [net()])
    backward(models, twins)
    with pytest.raises(ValueError, match="adafactor needs whole tensors"):
        mmopt.Adafactor(models[0].parameters()).step()
    with pytest.raises(ValueError, match="not sharded as its peers are"):
        optimizer_for([*models, *twins]).step()


def saved_state(root, optimizer):
    """Under keys that are not strings, DCP would load the tensors and drop the numbers."""
    model_state, optimizer_state = get_state_dict(root, optimizer)
    return {"model_state_dict": model_state, "optim_state_dict": optimizer_state}


def checkpoint_across_world_sizes():
    """Two ranks save, and three resume."""
    for count in (1, 2):
        torch.manual_seed(count)
        twins = [net() for _ in range(count)]
        models = sharded(twins)
        optimizer, root, path = (
            optimizer_for(models, **ADAM),
            nn.ModuleList(models),
            FOLDER / f"dcp{count}",
        )
        if WORLD == 2:
            reference = Reference(optimizer_for(twins, **ADAM))
            train_beside(optimizer, models, twins, reference)
            dcp.save(saved_state(root, optimizer), checkpoint_id=path)
            if RANK == 0:
                torch.save((reference.t, reference.weights, reference.state), path / "reference.pt")
        else:
            saved = saved_state(root, optimizer)
            dcp.load(saved, checkpoint_id=path)
            set_state_dict(root, optimizer, **saved)
            reference = Reference(optimizer_for(twins, **ADAM))
            reference.t, reference.weights, reference.state = torch.load(path / "reference.pt")
            assert count == 1 or optimizer.step_count == reference.t > 0
            train_beside(optimizer, models, twins, reference)


def codes_move_to_fewer_ranks():
    """All ranks save uneven shards, some of them empty, and all but one resume."""

    def made(mesh):
        torch.manual_seed(0)
        twin = nn.Sequential(nn.Linear(61, 71), nn.Linear(71, 4099), nn.Linear(4099, 1))
        (model,) = sharded([twin], mesh)
        return model, mmopt.AdamW8bit(model.parameters(), ema_decay=0.9)

    def train(model, optimizer):
        for _ in range(2):
            model(torch.ones(2, 61)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    def gathered(optimizer):
        return tree_map_only(
            torch.Tensor, lambda t: full(t).clone(), optimizer.state_dict()["state"]
        )

    everyone, path = init_device_mesh("cpu", (WORLD,)), FOLDER / f"codes{WORLD}"
    train(*(source := made(everyone)))
    sizes = [source[1].state[param]["exp_avg"].itemsize for param in params_of(source[1])]
    assert sizes == [1, 4, 1, 1, 1, 4] and backends_used(source[1]) == {"cpu"}
    dcp.save(saved_state(*source), checkpoint_id=path)
    expected = gathered(source[1])

    def resumed(mesh):
        model, optimizer = made(mesh)
        saved = saved_state(model, optimizer)
        dcp.load(saved, checkpoint_id=path, process_group=mesh.get_group())
        set_state_dict(model, optimizer, **saved)
        return model, optimizer

    train(*(again := resumed(everyone))), train(*source)
    assert_same(gathered(again[1]), final := gathered(source[1]))
    others = dist.new_group(list(range(WORLD - 1)))
    if RANK < WORLD - 1:
        fewer = resumed(DeviceMesh.from_group(others, "cpu"))
        for limit, states in ((0.01, expected), (0.1, final)):
            for key, entries in gathered(fewer[1]).items():
                for name, found in entries.items():
                    wanted = states[key][name].float()
                    assert (found - wanted).norm() <= limit * wanted.norm(), (key, name)
            train(*fewer)


def the_average_of_shards():
    """A forward pass leaves FSDP2's root gathered, on the way in and on the way out."""
    models, x = sharded(twins := [net()]), torch.randn(3, 5)
    optimizer, whole = (optimizer_for(m, lr=0.1, ema_decay=0.8) for m in (models, twins))
    for _ in range(3):
        backward(models, twins)
        optimizer.step(), whole.step()
    with torch.no_grad():
        before = models[0](x)
        with optimizer.ema_weights(), whole.ema_weights():
            torch.testing.assert_close(inside := models[0](x), twins[0](x))
        assert torch.equal(models[0](x), before) and not torch.allclose(inside, before)


def schedule_free_on_shards():
    models, x = sharded(twins := [net()]), torch.randn(3, 5)
    optimizers = [mmopt.AdamWScheduleFree(each[0].parameters(), 0.1) for each in (models, twins)]
    for _ in range(3):
        backward(models, twins)
        for optimizer in optimizers:
            optimizer.step()
    for mode in ("train", "eval", "train"):  # each forward pass leaves the root gathered
        for optimizer in optimizers:
            getattr(optimizer, mode)()
        with torch.no_grad():
            torch.testing.assert_close(models[0](x), twins[0](x))

    spread = ZeroRedundancyOptimizer((model := net()).parameters(), mmopt.AdamWScheduleFree)
    give_grads(list(model.parameters()))
    spread.step()
    with pytest.raises(RuntimeError, match="only part of the weights"):
        spread.optim.eval()


def bfloat16_shards_resume_to_the_bit():
    """Saved in eval mode, with masters, as shards and as whole tensors."""

    def made():
        (model,) = sharded([net().bfloat16()])
        return model, mmopt.AdamWScheduleFree(model.parameters(), 0.1, master_weights=True)

    for whole in (False, True):
        (model, optimizer), (fresh, resumed) = made(), made()
        for _ in range(5):
            model(torch.randn(4, 5).bfloat16()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        optimizer.eval()
        options = StateDictOptions(full_state_dict=whole)
        weights, state = get_state_dict(model, optimizer, options=options)
        if not whole:
            dcp.save({"weights": weights, "state": state}, checkpoint_id=FOLDER / f"modes{WORLD}")
            weights, state = get_state_dict(fresh, resumed)
            dcp.load({"weights": weights, "state": state}, checkpoint_id=FOLDER / f"modes{WORLD}")
        set_state_dict(
            fresh, resumed, model_state_dict=weights, optim_state_dict=state, options=options
        )
        optimizer.train(), resumed.train()
        for param, other in zip(model.parameters(), fresh.parameters(), strict=True):
            lows = (
                optimizer.state[param]["master_low_bits"],
                resumed.state[other]["master_low_bits"],
            )
            assert_same(param.to_local(), other.to_local())
            assert_same(*(each.to_local() for each in lows))


def zero_redundancy():
    twins = [net()]
    models = [DistributedDataParallel(copy.deepcopy(twins[0]))]
    reference, saved = Reference(mmopt.AdamW(twins[0].parameters(), **ADAM)), [None]
    for _ in range(2):
        optimizer = ZeroRedundancyOptimizer(models[0].parameters(), mmopt.AdamW, **ADAM)
        if saved[0]:
            optimizer.load_state_dict(saved[0])
        train_beside(optimizer, models, twins, reference)
        optimizer.consolidate_state_dict()
        saved = [optimizer.state_dict() if RANK == 0 else None]
        dist.broadcast_object_list(saved)


def zero_redundancy_clips_and_divides_muon():
    """On three ranks the last of the small model's has no tensor at all."""
    for kind, make in [
        (mmopt.Muon, net),
        (mmopt.AdamW, net),
        (mmopt.AdamW, lambda: nn.Linear(5, 2)),
    ]:
        model = DistributedDataParallel(copy.deepcopy(twin := make()))
        groups = mmopt.muon_groups if kind is mmopt.Muon else nn.Module.parameters
        options, saved = {**ADAM, "clip_grad_norm": 0.05}, [None]
        whole = kind(groups(twin), **options)
        for _ in range(2):
            optimizer = ZeroRedundancyOptimizer(groups(model), kind, **options)
            if saved[0]:
                optimizer.load_state_dict(saved[0])
            for _ in range(3):
                backward([model], [twin])
                optimizer.step(), whole.step()
                assert_near(optimizer.optim.grad_norm, wide(whole.grad_norm))
            optimizer.consolidate_state_dict()
            saved = [optimizer.state_dict() if RANK == 0 else None]
            dist.broadcast_object_list(saved)
        for param, expected in zip(model.parameters(), twin.parameters(), strict=True):
            assert_near(param, wide(expected))
        optimizer.param_groups[0]["clip_grad_norm"] = 1.0
        with pytest.raises(ValueError, match="holds for a whole optimizer"):
            optimizer.step()


def partial_sums_are_refused():
    def under_zero(kind, **options):
        twin = net()
        model = copy.deepcopy(twin)
        give_grads(list(twin.parameters()), list(model.parameters()))
        return model, twin, ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.1, **options)

    def under_fsdp1(kind, **options):
        twin, device = net(), torch.device("cpu")
        model = FullyShardedDataParallel(
            copy.deepcopy(twin), device_id=device, use_orig_params=True
        )
        for each in (model, twin):
            each(torch.ones(4, 5)).square().sum().backward()
        return model, twin, kind(model.parameters(), lr=0.1, **options)

    def clipping_lookahead(params, **options):
        return mmopt.Lookahead(torch.optim.SGD(params, **options), clip_grad_norm=1.0)

    for wrap, kept, refused in [
        (under_zero, [mmopt.AdamW, mmopt.Lamb, mmopt.AdamP], []),
        (under_fsdp1, [mmopt.AdamW], [mmopt.Lamb, mmopt.AdamP]),
    ]:
        for kind in [*refused, mmopt.FusedLAMB, mmopt.SWATS, clipping_lookahead]:
            with pytest.raises(RuntimeError, match=r"only part|each tensor whole"):
                wrap(kind)[2].step()
        for kind in kept:
            model, twin, optimizer = wrap(kind, eps=1e-3)
            optimizer.step()
            kind(twin.parameters(), lr=0.1, eps=1e-3).step()
            with FullyShardedDataParallel.summon_full_params(model):
                for param, expected in zip(model.parameters(), twin.parameters(), strict=True):
                    assert_near(param, wide(expected))
    optimizer.clip_grad_norm = 1.0
    with pytest.raises(RuntimeError, match="cannot clip"):
        optimizer.step()
    for norm_type in (1, 2):
        with pytest.raises(RuntimeError, match="under FSDP1"):
            mmopt.clip_grad_norm_(model.parameters(), 1.0, norm_type)
    models = {name: under_fsdp1(mmopt.SGD)[0] for name in "ab"}
    (population := mmopt.MultiModelOptimizer(models, sharing_ratio=0)).step()
    population.sharing_ratio = 0.2
    with pytest.raises(RuntimeError, match="set sharing_ratio=0"):
        population.step()


def population_of(models, **options):
    return mmopt.MultiModelOptimizer({k: named(params) for k, params in models.items()}, **options)


def spread(shapes=((600, 500), (7,)), dtype=torch.float32, **options):
    """Rank 0 holds two models, which alone have the last tensor; the last rank lacks one more."""
    shapes = [*shapes, (3, 3), (2,)]
    everyone = {
        f"m{r}": make_params(
            shapes[: None if r == 0 else -2 if r == WORLD - 1 else -1], dtype=dtype
        )
        for r in range(WORLD)
    }
    everyone["extra"] = make_params(shapes, dtype=dtype)
    mine = {name: copy.deepcopy(everyone[name]) for name in [f"m{RANK}", *["extra"] * (RANK == 0)]}
    options = {"model_weights": {"m1": 2.0, "extra": 0.5}, **ADAM, **options}
    whole = population_of(everyone, **options)
    return everyone, mine, whole, population_of(mine, **options, process_group=dist.group.WORLD)


def population():
    exchange.WAVE_SIZES["cpu"] = 100_000  # so that a step has several
    for options, oracle in [
        ({"sync_frequency": 2}, {}),
        ({"sync_frequency": 2, "clip_grad_norm": 1.0, "reduction": "sum"}, {}),
        ({"sync_frequency": 2, "clip_grad_norm": 1.0, "sharing_ratio": 0}, {}),
        (
            {"rule": "lamb", "clip_grad_norm": 1.0, **LAMB},
            {"rule": through(torch_optimizer.Lamb, **LAMB)},
        ),
    ]:
        everyone, mine, whole, optimizer = spread(**options)
        reference = Reference(whole, **oracle)
        known = [
            b for b in whole.buckets() if RANK == 0 or {model for model, _ in b} != {"m0", "extra"}
        ]
        assert sorted(map(sorted, optimizer.buckets())) == sorted(map(sorted, known))
        for step in range(4):
            give_grads(params_of(whole))
            if step == 1:
                everyone["m1"][0].grad[0, 0] = torch.nan
            if step == 2:
                everyone["m0"][1].grad = everyone["extra"][1].grad = everyone["m1"][0].grad = None
            for name, params in mine.items():
                for param, twin in zip(params, everyone[name], strict=True):
                    param.grad = twin.grad
            optimizer.step()
            reference.step()
        for name, params in mine.items():
            for key, param in named(params):
                assert_near(param, reference.weights[name, key], (options, name, key))


def codes_in_a_spread_population():
    """Waves cut the tensors, and the last rank lays one of them out unlike the others."""
    exchange.WAVE_SIZES["cpu"] = 5000
    options = {**COUPLED, "grad_sync_frequency": 2, "sync_frequency": 3, "ema_decay": 0.8}
    everyone = {f"m{r}": make_params([(7,), (131, 67), (33, 29, 3, 3)]) for r in range(WORLD)}
    odd, name = everyone[f"m{WORLD - 1}"][2], f"m{RANK}"
    odd.data = odd.data.contiguous(memory_format=torch.channels_last)
    mine, whole = copy.deepcopy(everyone[name]), population_of(everyone, **options)
    optimizer = population_of(
        {name: mine}, **options, state_dtype="int8", process_group=dist.group.WORLD
    )
    scales = [2 ** (2 * torch.randn(param.shape)) for param in mine]
    for _ in range(4):
        give_grads(params_of(whole))
        for params in everyone.values():
            torch._foreach_mul_([param.grad for param in params], scales)
        for param, twin in zip(mine, everyone[name], strict=True):
            param.grad = twin.grad
        optimizer.step(), whole.step()
    for param, twin, scale in list(zip(mine, everyone[name], scales, strict=True))[1:]:
        coded, exact = optimizer.state[param], whole.state[twin]
        found = codes.decoded(coded["exp_avg"], coded["exp_avg_ranges"], False) / scale
        assert (found - exact["exp_avg"] / scale).norm() < 0.1 * found.norm()
        torch.testing.assert_close(coded["ema"], exact["ema"], rtol=0, atol=ADAM["lr"] / 2)


def accumulation_on_replicas_and_shards():
    model = DistributedDataParallel(net())
    optimizer = mmopt.MultiModelOptimizer({"a": model}, gradient_accumulation_steps=2)
    for _ in range(2):
        model(torch.randn(WORLD, 4, 5)[RANK]).sum().backward()
        with torch.no_grad():
            model(torch.randn(4, 5))
        optimizer.step()
    assert_equal_on_all_ranks(params_of(optimizer))
    with model.no_sync():
        model(torch.randn(4, 5)).sum().backward()
    with pytest.raises(RuntimeError, match="made under no_sync"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="Pass the wrappers"):
        mmopt.MultiModelOptimizer({"a": model.module}, gradient_accumulation_steps=2).step()

    models = sharded(twins := [net(), net()])
    optimizers = [optimizer_for(models, gradient_accumulation_steps=2), optimizer_for(twins)]
    for _ in range(2):
        window = []
        for _ in range(2):
            backward(models, twins)
            optimizers[0].step()
            window.append([twin.grad for twin in params_of(optimizers[1])])
        torch._foreach_add_(window[1], window[0])
        optimizers[1].step()
    for param, twin in zip(*map(params_of, optimizers), strict=True):
        assert_near(full(param), wide(twin))


def a_spread_population_refuses_dcp():
    models = nn.ModuleDict({(name := f"m{RANK}"): net()})
    optimizer = mmopt.MultiModelOptimizer(
        models, clip_grad_norm={name: 1 + RANK}, process_group=dist.group.WORLD
    )
    assert optimizer.clip_grad_norm == {f"m{rank}": 1 + rank for rank in range(WORLD)}
    for saved in (get_state_dict(models, optimizer)[1], optimizer.state_dict()):
        with pytest.raises((ValueError, dcp.CheckpointException), match="a file for each rank"):
            dcp.save({"optimizer": saved}, checkpoint_id=FOLDER / "spread")
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.step_count == 0


def overflow_in_a_window():
    """One rank's scaler drops a batch, and then a whole window. The ranks stay in step."""
    everyone, mine, whole, optimizer = spread(gradient_accumulation_steps=2, sync_frequency=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    whole.gradient_accumulation_steps = 1  # Its gradients add up in `.grad`.
    for call in range(8):
        overflows = call in (1, 2, 4, 5)
        for name, twins in everyone.items():
            grads = [torch.randn_like(twin) for twin in twins]
            for param, grad in zip(mine.get(name, ()), grads, strict=False):
                param.grad = scaler.scale(grad)
            if not (overflows and name == "m1"):
                torch.autograd.backward(twins, grads)
        if overflows and RANK == 1:
            mine["m1"][1].grad[0] = torch.inf
        if call == 6:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if call % 2:
            whole.step()
            whole.zero_grad()
        assert optimizer.current_accumulation_step == (call + 1) % 2
    assert scaler.get_scale() == (4 if RANK == 1 else 64)
    assert_as_one_process(everyone, mine)


def nothing_is_sent_between_syncs():
    *_, optimizer = spread(sharing_ratio=0, sync_frequency=10, clip_grad_norm=1.0)
    sent = []
    for _ in range(10):
        give_grads(params_of(optimizer))
        with Counted() as sizes:
            optimizer.step()
        sent.append(sizes)
    (totals,) = sent[0]  # by which the ranks find that they are at one update
    assert totals < 16
    assert sent[1:9] == [[]] * 8
    assert sent[9][0] == totals
    assert 1 <= len(sent[9][1:]) < 4
    assert backends_used(optimizer) == {"cpu"}


def same_gradients(everyone, mine):
    for name, params in everyone.items():
        give_grads(params, *([mine[name]] if name in mine else []))


def assert_as_one_process(everyone, mine, label=""):
    for name, params in mine.items():
        for param, twin in zip(params, everyone[name], strict=True):
            assert_near(param, wide(twin), (label, name))


@mock.patch.object(TorchPartition, "__init__", None)
def exchanges_run_in_the_kernels():
    """Waves of one tile split the first tensor, and end in the middle of others."""
    shapes = [(3 * TILE + 5,), (7,), (0,), (), (TILE - 9,), (2, 3, 4, 5)]
    for wave, rule, dtype in [
        (TILE, "adamw", torch.float32),
        (10**6, "adamw", torch.float32),
        (TILE, "adamw", torch.bfloat16),
        (TILE, "lamb", torch.float32),
        (TILE, "fusedlamb", torch.float32),
        (TILE, "lookahead", torch.float32),
    ]:
        exchange.WAVE_SIZES["cpu"] = wave
        options = {"rule": rule, "sync_frequency": 2, "lr": 0.01, "eps": 1e-3, "ema_decay": 0.5}
        options |= {"master_weights": True, "state_dtype": torch.float32}
        everyone, mine, whole, optimizer = spread(shapes, dtype, **options)
        for step in range(6):
            same_gradients(everyone, mine)
            for models in (everyone, mine):  # on one rank, so that the bound needs all of them
                if step == 2 and "m1" in models:
                    models["m1"][0].grad *= 1000
            whole.step()
            optimizer.step()
        for call in ("share_gradients", "synchronize_similar_parameters"):
            getattr(whole, call)()
            getattr(optimizer, call)()
        assert_as_one_process(everyone, mine, rule)
        for param, twin in zip(mine[f"m{RANK}"], everyone[f"m{RANK}"], strict=True):
            assert_near(param.grad, wide(twin.grad), rule)
            assert_near(optimizer.state[param]["ema"], wide(whole.state[twin]["ema"]), rule)
        assert backends_used(optimizer) == {"cpu"}


def sharing_sends_one_number_for_each_parameter():
    _, mine, _, optimizer = spread([(100_000,)])
    give_grads(params_of(optimizer))
    with Counted() as sizes:
        optimizer.step()
    assert 0 < sum(sizes) - mine[f"m{RANK}"][0].numel() < 200


@mock.patch.dict(PIECE_SIZES, cpu=1024)
def ranks_may_differ_in_layout_and_backend():
    exchange.WAVE_SIZES["cpu"] = TILE
    for odd, backend in ((0, "auto"), (WORLD - 1, "auto"), (0, "torch"), (None, "torch")):
        everyone = {f"m{rank}": make_params([(6, 7, 8, 9), (5,)]) for rank in range(WORLD)}
        for params in everyone.values():  # This one is sent last, out of the buckets' order.
            params.insert(1, *make_params([(2, 3)], dtype=torch.float64))
        mine = {(name := f"m{RANK}"): copy.deepcopy(everyone[name])}
        if odd == RANK:
            mine[name][0].data = mine[name][0].data.contiguous(memory_format=torch.channels_last)
        whole = population_of(everyone, **COUPLED)
        optimizer = population_of(
            mine, **COUPLED, backend=backend if RANK else "auto", process_group=dist.group.WORLD
        )
        for _ in range(2):
            same_gradients(everyone, mine)
            whole.step()
            optimizer.step()
        assert_as_one_process(everyone, mine, (odd, backend))


def ranks_that_are_apart_raise_before_any_write():
    odd = RANK == WORLD - 1

    def refuses(call):
        before = snapshot(optimizer)
        with pytest.raises(RuntimeError, match="ranks are at different updates"):
            call()
        assert_same(snapshot(optimizer), before)

    for backend, ratio in [("cpu", 0.2), ("cpu", 0), ("torch", 0.2)]:
        options = {"sharing_ratio": ratio, "sync_frequency": 10, "backend": backend}
        *_, optimizer = spread([(5,)], **options)
        give_grads(params_of(optimizer))
        saved = []
        for _ in range(2):
            optimizer.step()
            saved.append(copy.deepcopy(optimizer.state_dict()))
        for _ in range(2):  # into the optimizer that saved, and into a new one
            optimizer.load_state_dict(saved[odd])
            refuses(optimizer.step)
            refuses(optimizer.step)
            refuses(optimizer.synchronize_similar_parameters)
            *_, optimizer = spread([(5,)], **options)
            give_grads(params_of(optimizer))
        for name, value in [("sharing_ratio", 0.5), ("sync_frequency", 3), ("reduction", "sum")]:
            optimizer.load_state_dict(saved[0])
            usual = getattr(optimizer, name)
            setattr(optimizer, name, value if odd else usual)
            refuses(optimizer.step)
            setattr(optimizer, name, usual)
        optimizer.step()
        assert optimizer.step_count == 2
        optimizer.sharing_ratio = 0.5 if odd else 0.4  # in mid-run
        refuses(optimizer.step)
        optimizer.sharing_ratio = 0.5
        optimizer.model_weights = {"m0": 1 + odd}
        refuses(optimizer.step)
        optimizer.model_weights = {"m0": 2}
        refuses(optimizer.share_gradients if odd else optimizer.synchronize_similar_parameters)
        optimizer.step()


def merging_and_metrics():
    everyone = {f"m{rank}": nn.Sequential(net(), nn.BatchNorm1d(1)) for rank in range(WORLD)}
    everyone["m0"](torch.randn(4, 5))
    whole = mmopt.MultiModelOptimizer(everyone, model_weights={"m1": 3})
    name = f"m{RANK}"
    own_weight = {"m1": 3} if RANK == 1 else None
    optimizer = mmopt.MultiModelOptimizer(
        {name: everyone[name]}, model_weights=own_weight, process_group=dist.group.WORLD
    )
    torch.testing.assert_close(
        *(o.averaged_state_dict(update_bn=False) for o in (optimizer, whole))
    )
    with pytest.raises(ValueError, match="update_bn=batches"):
        optimizer.averaged_state_dict()
    assert optimizer.metrics()[f"distance/{name}"] == pytest.approx(
        whole.metrics()[f"distance/{name}"]
    )
    assert (
        optimizer.summary().splitlines()[2].split()
        == whole.summary().splitlines()[2 + RANK].split()
    )


def disagreements_raise_everywhere():
    odd = RANK == WORLD - 1
    for message, options in {
        "disagree on sync_frequency": {"sync_frequency": 5 if odd else 10},
        "both name a model 'm0'": {"models": {"m0" if odd else f"m{RANK}": net()}},
        "lr must be": {"lr": -1.0 if odd else 1.0},
        "disagree on model_weights": {"model_weights": {"m0": 1 + odd}},
        "uninitialized": {"models": {f"m{RANK}": nn.LazyLinear(2) if odd else net()}},
        "division by zero": {"match": lambda *_: 1 / (not odd)},
    }.items():
        with pytest.raises((ValueError, RuntimeError, ZeroDivisionError), match=message):
            mmopt.MultiModelOptimizer(
                **{"models": {f"m{RANK}": net()}, **options}, process_group=dist.group.WORLD
            )


def muon_on_replicas_and_shards():
    """Each matrix is worked out by one rank, and some of the shards are empty."""

    def deep():
        layers = [nn.Linear(*sides) for sides in pairwise((5, 7, 7, 7, 7, 2, 3, 1))]
        return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))

    def make(model):
        return mmopt.Muon(mmopt.muon_groups(model), **ADAM, clip_grad_norm=0.5)

    for wrap in (
        DistributedDataParallel,
        partial(fully_shard, mesh=init_device_mesh("cpu", (WORLD,))),
    ):
        twin = deep()
        model = wrap(copy.deepcopy(twin))
        optimizer, reference = make(model), Reference(make(twin), muon)
        with mock.patch.object(matrices, "orthogonalise_", wraps=matrices.orthogonalise_) as spy:
            for _ in range(3):
                # A backward pass's are nearly singular, where the iteration magnifies rounding.
                for param, other in zip(model.parameters(), twin.parameters(), strict=True):
                    grad = other.grad = torch.randn_like(other)
                    if isinstance(param, DTensor):
                        grad = distribute_tensor(grad, param.device_mesh, param.placements)
                    param.grad = grad.clone()
                optimizer.step(), reference.step()
        for (name, _, _), param in zip(reference.tensors(), params_of(optimizer), strict=True):
            assert_near(full(param), reference.weights[name], name)
        worked = torch.tensor(sum(len(call.args[0]) for call in spy.call_args_list))
        assert worked >= 3
        dist.all_reduce(worked)
        assert worked == 3 * 6 * (WORLD if wrap is DistributedDataParallel else 1)
    flat = FullyShardedDataParallel(deep(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="use fully_shard"):
        mmopt.muon_groups(flat)


def muon_under_any_placement():
    line, grid = init_device_mesh("cpu", (WORLD,)), init_device_mesh("cpu", (WORLD, 1))
    cases = [
        ((6, 5), line, [Shard(1)], {"split": 2}),
        ((4, 3, 5), line, [Shard(0)], {"extra_axes": "batch"}),
        ((4, 3, 5), line, [Shard(1)], {"extra_axes": "batch"}),
        ((4, 3, 5), line, [Shard(0)], {"extra_axes": "flatten"}),
        ((6, 5), grid, [Replicate(), Shard(0)], {}),
        ((6, 5), grid, [Shard(0), Shard(1)], {}),
    ]
    twins = make_params([shape for shape, *_ in cases])

    def spread(tensors):
        pairs = zip(tensors, cases, strict=True)
        return [distribute_tensor(t.detach().clone(), *case[1:3]) for t, case in pairs]

    def make(params, **options):
        groups = [{"params": [p], **case[3]} for p, case in zip(params, cases, strict=True)]
        return mmopt.Muon(groups, lr=0.1, **options)

    give_grads(twins)
    # On two or three ranks no tensor is cut twice, so the way for those has to be asked for.
    for backend, axis in (("cpu", Shards.axis), ("torch", Shards.axis), ("cpu", None)):
        params, reference = list(map(nn.Parameter, spread(twins))), Reference(make(twins), muon)
        for param, grad in zip(params, spread([twin.grad for twin in twins]), strict=True):
            param.grad = grad
        with mock.patch.object(Shards, "axis", axis):
            make(params, backend=backend).step(), reference.step()
        for (name, _, _), param in zip(reference.tensors(), params, strict=True):
            assert_near(full(param), reference.weights[name], name)


def muon_in_a_spread_population():
    exchange.WAVE_SIZES["cpu"] = TILE
    shapes, names = [(50, 60), (50, 60), (7,), (9, 4)], [f"m{rank}" for rank in range(WORLD)]
    for backend, every in (("cpu", 1), ("torch", 1), ("cpu", 3)):
        models = {name: named(make_params(shapes)) for name in names}
        options = {**COUPLED, "rule": "muon", "overrides": {"*.p2": {"rule": "adamw"}}}
        options |= {"ema_decay": 0.0, "grad_sync_frequency": every}
        reference = Reference(whole := mmopt.MultiModelOptimizer(models, **options), muon)
        mine = [(name, nn.Parameter(p.detach().clone())) for name, p in models[names[RANK]]]
        optimizer = mmopt.MultiModelOptimizer(
            {names[RANK]: mine}, **options, backend=backend, process_group=dist.group.WORLD
        )
        for _ in range(3):
            give_grads(params_of(whole))
            for (_, param), (_, twin) in zip(mine, models[names[RANK]], strict=True):
                param.grad = twin.grad
            optimizer.step(), reference.step()
            for name, param in mine:
                assert_near(param, reference.weights[names[RANK], name], name)
                assert_near(optimizer.state[param]["ema"], wide(param), name)


def prodigy_adds_its_sums_over_ranks():
    def sharded(model, backend):
        fully_shard(model[0], mesh=init_device_mesh("cpu", (WORLD,)))  # The rest are replicas.
        return mmopt.Prodigy(model.parameters(), **options, backend=backend)

    def divided(model, backend):
        return ZeroRedundancyOptimizer(
            model.parameters(), mmopt.Prodigy, **options, backend=backend
        )

    def resumed(optimizer, model, backend):
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            optimizer.consolidate_state_dict()
            saved = [optimizer.state_dict() if RANK == 0 else None]
            dist.broadcast_object_list(saved)
            (optimizer := divided(model, backend)).load_state_dict(saved[0])
            return optimizer
        folder = FOLDER / f"prodigy_{WORLD}_{backend}"
        dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id=folder)
        model.zero_grad()
        optimizer = mmopt.Prodigy(model.parameters(), **options, backend=backend)
        weights, state = get_state_dict(model, optimizer)
        dcp.load(loaded := {"optimizer": state}, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=loaded["optimizer"]
        )
        return optimizer

    options = {"d0": 1e-3, "clip_grad_norm": 1.0}
    for make, backend in product((sharded, divided), ("cpu", "torch")):
        optimizer = make(model := copy.deepcopy(twin := net()), backend)
        whole = mmopt.Prodigy(twin.parameters(), **options)
        for step in range(8):
            for param, other in zip(model.parameters(), twin.parameters(), strict=True):
                grad = other.grad = other.detach() - 1
                if isinstance(param, DTensor):
                    grad = distribute_tensor(grad, param.device_mesh, param.placements)
                param.grad = grad.clone()
            optimizer.step(), whole.step()
            optimizer = resumed(optimizer, model, backend) if step == 4 else optimizer
        assert whole.param_groups[0]["d"] > 1e-2
        assert_near(optimizer.param_groups[0]["d"].float(), whole.param_groups[0]["d"])
        for param, expected in zip(model.parameters(), twin.parameters(), strict=True):
            assert_near(full(param), wide(expected))
    flat = FullyShardedDataParallel(net(), device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(RuntimeError, match="use fully_shard or DDP"):
        mmopt.Prodigy(flat.parameters()).step()


def prodigy_in_a_spread_population():
    exchange.WAVE_SIZES["cpu"] = TILE
    shapes, names = [(50, 60), (7,), (9, 4)], [f"m{rank}" for rank in range(WORLD)]
    options = {"rule": "prodigy", "d0": 1e-3, "sync_frequency": 4, "sync_ratio": 0.001}
    for backend in ("cpu", "torch"):
        models = {name: named(make_params(shapes)) for name in names}
        whole = mmopt.MultiModelOptimizer(models, **options)
        mine = [(name, nn.Parameter(p.detach().clone())) for name, p in models[names[RANK]]]
        spread = {"backend": backend, "process_group": dist.group.WORLD}
        optimizer = mmopt.MultiModelOptimizer({names[RANK]: mine}, **options, **spread)
        for _ in range(7):
            for param in params_of(whole):
                param.grad = param.detach() - 5
            for (_, param), (_, twin) in zip(mine, models[names[RANK]], strict=True):
                param.grad = twin.grad
            optimizer.step(), whole.step()
        assert optimizer.param_groups[0]["d"] > 1e-2
        for (name, param), (_, twin) in zip(mine, models[names[RANK]], strict=True):
            assert_near(param, wide(twin), name)
    with pytest.raises(ValueError, match="for all tensors or for none"):
        overrides = {"m0.*": {"rule": "prodigy"}}
        mmopt.MultiModelOptimizer({names[RANK]: mine}, overrides=overrides, **spread)


warnings.simplefilter("ignore")
torch.set_num_threads(1)
dist.init_process_group(
    "gloo", f"file://{FOLDER}/store{WORLD}", datetime.timedelta(seconds=120), WORLD, RANK
)
for case in sys.argv[4:]:
    torch.manual_seed(0)
    exchange.WAVE_SIZES["cpu"] = USUAL_WAVE
    globals()[case]()
    print(case, flush=True)
dist.barrier()
dist.destroy_process_group()
