"""Runs torch's own list of option sets, and prints each class. Its import freezes global flags."""

import copy
from unittest import mock

import torch
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)

import mmopt


def trade_state(ours, theirs):
    """Each goes on from the other's state, and keeps the way that its own steps are run."""
    saved = copy.deepcopy([theirs.state_dict(), ours.state_dict()])
    saved[1]["param_groups"] = saved[0]["param_groups"]
    ours.load_state_dict(saved[0])
    theirs.load_state_dict(saved[1])


def to_all_but_bfloat16(tensor, *arguments, to=torch.Tensor.to, **options):
    if options.get("dtype") == torch.bfloat16:
        options["dtype"] = tensor.dtype
    return to(tensor, *arguments, **options)


# torch's Muon rounds to bfloat16 whatever it is given, through one of these.
NO_BFLOAT16 = {"bfloat16": torch.Tensor.clone, "to": to_all_but_bfloat16}

for info in optim_db:
    if (kind := getattr(mmopt.optim, name := info.optim_cls.__name__)) is info.optim_cls:
        continue
    for case in _get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info):
        for backend in ("cpu", "torch"):
            ours = [torch.randn(shape) for shape in [(4, 5), (3, 2) if name == "Muon" else (3,)]]
            theirs = [param.double() for param in ours]
            # The oracle is torch's plain loop in float64, whichever path the options ask for.
            plain = {
                k: v
                for k, v in case.kwargs.items()
                if k not in ("foreach", "fused", "capturable", "differentiable")
            }
            plain = torch.utils._pytree.tree_map_only(torch.Tensor, float, plain)
            optimizers = [
                kind(ours, **copy.deepcopy(case.kwargs), backend=backend),
                info.optim_cls(theirs, **plain),
            ]
            for step in range(7):
                if step == 3:
                    trade_state(*optimizers)
                for param, twin in zip(ours, theirs, strict=True):
                    param.grad = torch.randn_like(param)
                    twin.grad = param.grad.double()
                optimizers[0].step()
                with mock.patch.multiple(torch.Tensor, **NO_BFLOAT16):
                    optimizers[1].step()
            torch.testing.assert_close(
                ours, [p.float() for p in theirs], rtol=0, atol=2e-6, msg=f"{name} {case.kwargs}"
            )
        print(name)
