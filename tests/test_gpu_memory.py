"""`offload_state`, and `step_in_backward` on a GPU's streams."""

import copy
import gc

import pytest
import torch
from helpers import copies, give_grads, make_params, through_disk
from reference import assert_same
from test_gpu_calls import no_waiting
from test_in_backward import KINDS, Net, assert_alike, small_batches, train, twins  # noqa: F401
from torch import nn

import mmopt
from mmopt.optim import in_backward
from mmopt.plan import offload

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]
SHAPES = [(512, 512)] * 6 + [(300, 301), (7,)]
STORAGE = {
    "float32": {},
    "8-bit": {"state_dtype": "int8"},
    "all": {"master_weights": True, "ema_decay": 0.9, "state_dtype": "float32"},
}


def pair(target, **options):
    params = make_params(SHAPES, "cuda", torch.bfloat16)
    options |= {"clip_grad_norm": 1.0, "backend": target.backend}
    return [mmopt.AdamW(copies(params), offload_state=on, **options) for on in (True, False)]


def step(optimizers, count=1):
    for _ in range(count):
        give_grads(*(optimizer.param_groups[0]["params"] for optimizer in optimizers))
        torch.cuda._sleep(10**6)  # So that the kernels run late.
        for optimizer in optimizers:
            optimizer.step()


def state_bytes(optimizer):
    """On the GPU, and in host memory."""
    tensors = [tensor for entries in optimizer.state.values() for tensor in entries.values()]
    return [sum(t.nbytes for t in tensors if offload.is_offloaded(t) == on) for on in (False, True)]


@pytest.mark.parametrize("options", STORAGE.values(), ids=STORAGE)
def test_offloaded_state_has_the_same_bits(target, options):
    step(optimizers := pair(target, **options), 2)
    assert_same(*(list(optimizer.state.values()) for optimizer in optimizers))
    assert_same(*(optimizer.param_groups[0]["params"] for optimizer in optimizers))
    on_gpu, on_host = state_bytes(optimizers[0])
    assert on_gpu < 0.01 * on_host


@pytest.mark.parametrize("options", STORAGE.values(), ids=STORAGE)
@pytest.mark.parametrize("fresh", [False, True])
def test_checkpoints_cross_the_option_and_stay_off_the_gpu(target, options, fresh):
    step(optimizers := pair(target, **options), 2)
    saved = [through_disk(optimizer.state_dict()) for optimizer in optimizers]
    expected = through_disk(optimizers[1].state_dict())["state"]
    assert saved[0]["state"][0]["step"].item() == 2
    master = saved[0]["state"][0].get("master_low_bits")
    assert master is None or master.is_cpu
    step(optimizers)
    optimizers = pair(target, **options) if fresh else optimizers
    for optimizer, checkpoint in zip(optimizers, reversed(saved), strict=True):
        optimizer.load_state_dict(checkpoint)
    assert_same(*(list(optimizer.state.values()) for optimizer in optimizers))
    assert_same(through_disk(optimizers[1].state_dict())["state"], expected)
    assert [bool(state_bytes(optimizer)[1]) for optimizer in optimizers] == [True, False]


def test_state_is_never_whole_on_the_gpu():
    def peak_of(call):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), call()
        return torch.cuda.max_memory_allocated() - before, result

    give_grads(params := make_params([(256, 512)] * 16, "cuda"))
    optimizer, other = (mmopt.AdamW(params, offload_state=True) for _ in range(2))
    peaks = [peak_of(optimizer.step)[0]]
    peak, saved = peak_of(lambda: through_disk(copy.deepcopy(optimizer.state_dict())))
    peaks += [peak, *(peak_of(lambda o=o: o.load_state_dict(saved))[0] for o in (optimizer, other))]
    assert max(peaks) < state_bytes(optimizer)[1] / 4


def test_the_option_may_be_switched_and_host_memory_is_freed(target):
    gc.collect()
    before = len(offload._buffers)
    step(optimizers := pair(target))
    for optimizer, on in zip(optimizers, (False, True), strict=True):
        optimizer.param_groups[0]["offload_state"] = on
    step(optimizers)
    assert_same(*(list(optimizer.state.values()) for optimizer in optimizers))
    assert [bool(state_bytes(optimizer)[1]) for optimizer in optimizers] == [False, True]
    step(optimizers)
    del optimizers, optimizer
    gc.collect()
    assert len(offload._buffers) == before


@pytest.mark.parametrize("kind", KINDS)
def test_updates_on_a_late_side_stream_have_the_ordinary_bits(target, kind):
    def make(model, **options):
        offloads = {"offload_state": "step_in_backward" in options}
        return KINDS[kind](model, backend=target.backend, **offloads, **options)

    runs = twins(make, Net().cuda())
    for model, optimizer in runs:
        for count in range(4):
            for side in optimizer._in_backward._streams.values() if optimizer._in_backward else ():
                with torch.cuda.stream(side):
                    torch.cuda._sleep(10**6)
            train(model, optimizer, [count])
    assert_same(*(model.state_dict() for model, _ in runs))


def wide_layers(target, **options):
    """Each layer fills a batch."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(80, 80, bias=False) for _ in range(3))).cuda()
    options |= {"lr": 0.1, "clip_spikes": None, "backend": target.backend}
    return model, mmopt.SGD(model.parameters(), **options)


def test_the_weights_may_be_read_straight_after_backward(target):
    model, optimizer = wide_layers(target, step_in_backward=True)
    for _ in range(2):
        for side in optimizer._in_backward._streams.values():
            with torch.cuda.stream(side):
                torch.cuda._sleep(10**7)
        model(torch.ones(80, device="cuda")).sum().backward()
        seen = model[0].weight.detach().clone()
        optimizer.step()
    assert_same(seen, model[0].weight.detach())


def test_gradients_from_several_streams_are_waited_for(target, monkeypatch):
    monkeypatch.setattr(in_backward, "_LEAST_BATCH", 10000)
    runs = wide_layers(target, step_in_backward=True), wide_layers(target)
    x, streams = torch.ones(80, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    for model, optimizer in runs:
        model[2].weight.register_hook(lambda grad: (torch.cuda._sleep(10**7), grad * 2)[1])
        for _ in range(2):
            losses = []
            torch.cuda.synchronize()
            for layer, stream in zip(model, streams, strict=True):
                with torch.cuda.stream(stream):
                    losses.append(layer(x).square().sum())
            torch.cuda.synchronize()
            torch.autograd.backward(losses)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*(model.state_dict() for model, _ in runs))


def test_a_step_in_backward_refuses_capture(target):
    model, optimizer = wide_layers(target, step_in_backward=True)
    x = torch.ones(80, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model(x).sum().backward()
        optimizer.step()
    refused = pytest.raises(RuntimeError, match="cannot be captured")
    with refused, torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        model(x).sum().backward()


def test_offloaded_state_that_was_read_in_place_is_not_copied(target):
    step(optimizers := pair(target))
    saved = optimizers[0].state_dict()
    (moment := saved["state"][0]["exp_avg"]).fill_(3)
    optimizers[0].load_state_dict(saved)
    live = next(iter(optimizers[0].state.values()))["exp_avg"]
    assert live.data_ptr() == moment.data_ptr()
    assert (live == 3).all()


def test_both_options_need_little_more_than_the_weights_and_never_wait(target):
    if target.backend == "torch":
        pytest.skip("has temporaries")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(64))).cuda().bfloat16()
    options = {"step_in_backward": True, "offload_state": True, "backend": target.backend}
    optimizer, x = mmopt.AdamW8bit(model.parameters(), **options), model[0].weight[0].detach() + 0

    def train_once():
        model(x).sum().backward()
        optimizer.step()

    train_once()
    torch.cuda.reset_peak_memory_stats()
    with no_waiting():
        train_once()
    assert (torch.cuda.max_memory_allocated() - before) / (64 * 256 * 256) < 2.3
