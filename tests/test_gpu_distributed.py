"""A group of one rank that takes only GPU tensors."""

import copy

import pytest
import standin
import torch
import torch.distributed as dist
from helpers import ADAM, give_grads, make_params, multi, params_of, run_beside_reference
from reference import assert_near, wide
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import mmopt

pytestmark = pytest.mark.gpu


@pytest.fixture
def group(monkeypatch):
    """NCCL. On the stand-in it is gloo, told to refuse CPU tensors as NCCL does."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    backend = "cuda:gloo" if standin.ACTIVE else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_population_over_a_group(target, group):
    models = [make_params([(50, 100), (3,)], "cuda") for _ in "ab"]
    optimizer = multi(models, target, clip_grad_norm=1.0, sync_frequency=2, process_group=group)
    run_beside_reference(optimizer)
    assert optimizer.metrics()
    assert optimizer.summary()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_population_over_a_group_refuses_capture(target, group):
    optimizer = multi([make_params([(3,)], "cuda")], target, process_group=group)
    give_grads(params_of(optimizer))
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["ddp", "fsdp"])
def test_a_wrapped_model_trains_as_a_plain_one(target, group, wrap):
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).cuda()
    wrapped, batches = wrap(copy.deepcopy(plain)), torch.randn(3, 4, 5).cuda()
    for model in (plain, wrapped):
        options = {**ADAM, "clip_grad_norm": 0.1, "backend": target.backend}
        optimizer = mmopt.AdamW(model.parameters(), **options)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    for param, expected in zip(wrapped.parameters(), plain.parameters(), strict=True):
        assert_near(param.full_tensor() if isinstance(param, DTensor) else param, wide(expected))


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_shards_offloaded_to_the_cpu_are_summed_on_the_gpu(monkeypatch, name):
    """One rank would send nothing, so this is the first of two, which hold the same values."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def add_the_peers(values, *arguments, **options):
        assert values.is_cuda
        values.mul_(2)

    dist.init_process_group("cuda:fake", store=FakeStore(), rank=0, world_size=2)
    monkeypatch.setattr(dist, "all_reduce", add_the_peers)
    try:
        mesh, half, grad = init_device_mesh("cuda", (2,)), torch.randn(4), torch.randn(4)
        shards = [DTensor.from_local(t, mesh, [Shard(0)]).cpu() for t in (half, grad)]
        shard, whole = nn.Parameter(shards[0]), nn.Parameter(half.repeat(2))
        shard.grad, whole.grad = shards[1], grad.repeat(2)
        for param in (shard, whole):
            mmopt.create(name, [param], lr=0.1, eps=0.1, clip_grad_norm=0.1).step()
        assert_near(shard.to_local(), wide(whole[:4]))
    finally:
        dist.destroy_process_group()
