"""Steps through Triton's interpreter as it is shipped, which the other tests make quicker."""

import copy

import torch

import mmopt

CASES = [  # between them: every kind of pool, storage and sum
    (2, 40, torch.float32, {"rule": "lamb", "ema_decay": 0.9}),
    (3, 40, torch.bfloat16, {"master_weights": True}),
    (9, 40, torch.float16, {"rule": "sgd", "momentum": 0.9}),
    (2, 4096, torch.float32, {"state_dtype": "int8"}),
]


def stepped(models, backend, options):
    named = {str(number): [("weight", param)] for number, param in enumerate(models)}
    mmopt.MultiModelOptimizer(
        named,
        0.1,
        clip_grad_norm=1.0,
        sharing_ratio=0.2,
        sync_frequency=1,
        backend=backend,
        **options,
    ).step()
    return torch.stack(models)


for count, size, dtype, options in CASES:
    models = [torch.nn.Parameter(torch.randn(size, dtype=dtype)) for _ in range(count)]
    twins = copy.deepcopy(models)
    for param, twin in zip(models, twins, strict=True):
        param.grad = twin.grad = torch.randn_like(param)
    found, expected = stepped(models, "triton", options), stepped(twins, "torch", options)
    torch.testing.assert_close(found, expected, atol=4 * torch.finfo(dtype).eps, rtol=1e-2)
    print("ok")
