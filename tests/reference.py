"""One update, as a plain loop in float64. It shares no code with the package."""

import copy
import math

import torch

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def wide(tensor):
    tensor = tensor.detach().to_dense().cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def adamw(param, grad, state, group, lr):
    beta1, beta2 = group["betas"]
    grad = -grad if group["maximize"] else grad
    t = state["step"] = state.get("step", 0) + 1
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * grad
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * grad**2
    if group["amsgrad"]:
        v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
    step = lr * m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
    return param * (1 - lr * group["weight_decay"]) - step


def newton_schulz(matrix, coefficients=(3.4445, -4.775, 2.0315), steps=5, eps=1e-7):
    a, b, c = coefficients
    x = matrix / matrix.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def muon(param, grad, state, group, lr):
    """And AdamW, for the groups that have no momentum."""
    if "ns_steps" not in group:
        return adamw(param, grad, state, group, lr)
    keep = group["momentum"]
    average = state["average"] = keep * state.get("average", 0) + (1 - keep) * grad
    direction = keep * average + (1 - keep) * grad if group["nesterov"] else average
    batch = direction.flatten(1)[None] if group["extra_axes"] == "flatten" else direction
    matrices = [
        m for each in batch.reshape(-1, *batch.shape[-2:]) for m in each.chunk(group["split"])
    ]
    rows, columns = matrices[0].shape
    factor = {
        "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
        "spectral_unclamped": (rows / columns) ** 0.5,
    }.get(group["adjust_lr_fn"], max(1, rows / columns) ** 0.5)
    options = group["ns_coefficients"], group["ns_steps"], group["eps"]
    update = torch.cat([newton_schulz(matrix, *options) for matrix in matrices])
    return param * (1 - lr * group["weight_decay"]) - lr * factor * update.view(param.shape)


def through(optimizer_class, **options):
    """A rule that runs another library's optimizer, one instance for each tensor."""

    def rule(param, grad, state, group, lr):
        if "optimizer" not in state:
            state["param"] = param.clone()
            state["optimizer"] = optimizer_class([state["param"]], **options)
        state["param"].copy_(param).grad = grad.clone()
        if lr is not None:
            state["optimizer"].param_groups[0]["lr"] = lr
        state["optimizer"].step()
        return state["param"].clone()

    return rule


def blended(values, weights, ratios, divide=True):
    counted = [value.abs() < 2.0**64 for value in values]
    total = sum(
        w * torch.where(ok, v, 0) for v, w, ok in zip(values, weights, counted, strict=True)
    )
    weight = sum(w * ok.double() for w, ok in zip(weights, counted, strict=True))
    goal = total / weight if divide else total
    return [
        torch.where(weight > 0, (1 - ratio) * v + ratio * goal, v) if ratio else v
        for v, ratio in zip(values, ratios, strict=True)
    ]


class Reference:
    """Starts from an optimizer's weights and state, and reads its options and gradients live."""

    def __init__(self, optimizer, rule=adamw):
        self.optimizer, self.rule = optimizer, rule
        self.t = getattr(optimizer, "step_count", 0)
        self.weights = {name: wide(param) for name, param, _ in self.tensors()}
        self.state = {name: {} for name in self.weights}
        for name, param, _ in self.tensors():
            for key, value in optimizer.state.get(param, {}).items():
                if key == "step" or key in MOMENTS:
                    self.state[name][key] = float(value) if key == "step" else wide(value)
        self.norms, self.coarsest, self.sat_out = {}, {}, set()
        self.rounded = dict.fromkeys(self.weights, 0)
        """For each element, the sum of the sizes that 16-bit storage has had to round."""

    def tensors(self):
        seen = set()
        for number, group in enumerate(self.optimizer.param_groups):
            names = group.get("param_names") or [
                f"{number}.{i}" for i in range(len(group["params"]))
            ]
            for name, param in zip(names, group["params"], strict=True):
                if id(param) not in seen:
                    seen.add(id(param))
                    yield (group.get("model_name"), name), param, group

    def multiplier(self):
        o = self.optimizer
        if self.t < getattr(o, "warmup_steps", 0):
            return self.t / o.warmup_steps
        if not getattr(o, "use_cosine_schedule", False):
            return 1
        x = min(1, max(1, self.t - o.warmup_steps) / (10000 * o.gradient_accumulation_steps))
        return max(0.1, (1 + math.cos(math.pi * x)) / 2)

    def clip(self, grads):
        """Returns the models that sit out."""
        limits, out = self.optimizer.clip_grad_norm, set()
        for model in {model for model, _ in grads}:
            limit = limits.get(model or "(common)") if isinstance(limits, dict) else limits
            if limit is None:
                continue
            names = [name for name in grads if name[0] == model]
            norm = self.norms[model] = math.sqrt(sum(grads[n].abs().square().sum() for n in names))
            for name in names:
                grads[name] = grads[name] * min(1, limit / (norm + 1e-6))
            if not math.isfinite(norm):
                out.add(model)
        return out

    def blend(self, values, ratios, divide=True):
        """`ratios` are by model."""
        result, importance = dict(values), self.optimizer.model_weights
        for bucket in self.optimizer.buckets():
            names = [name for name in bucket if name in values and name[0] in ratios]
            if len(names) > 1:
                weights, own = (
                    [each[model] for model, _ in names] for each in (importance, ratios)
                )
                mixed = blended([values[name] for name in names], weights, own, divide)
                result.update(zip(names, mixed, strict=True))
        return result

    def sharing_ratios(self, grads):
        """Of the models that give to the pool, which counts at most as four of their own."""
        o, squares = self.optimizer, {}
        for (model, _), grad in grads.items():
            squares[model] = squares.get(model, 0) + grad.abs().square().sum().item()
        norms = {model: math.sqrt(square) for model, square in squares.items() if square < 2.0**128}
        coupled = {model for bucket in o.buckets() for model, _ in bucket} & norms.keys()
        pooled = sum(o.model_weights[model] * norms[model] for model in coupled)
        r = o.sharing_ratio
        if o.reduction == "sum" or r == 1 or not pooled:
            return dict.fromkeys(coupled, r)
        typical = pooled / sum(o.model_weights[model] for model in coupled)
        bounds = {model: min(1, 4 * norms[model] / typical) for model in coupled}
        return {model: r * c / (1 - r + r * c) for model, c in bounds.items()}

    def step(self, grads=None, overflow=False):
        o = self.optimizer
        self.t += 1
        if overflow:
            return
        tensors = {name: (param, group) for name, param, group in self.tensors()}
        if grads is None:
            grads = {name: wide(p.grad) for name, (p, _) in tensors.items() if p.grad is not None}
        out = self.sat_out = self.clip(grads)
        grads = {name: grad for name, grad in grads.items() if name[0] not in out}
        is_multi = hasattr(o, "buckets")
        if is_multi and self.t % o.grad_sync_frequency == 0:
            grads = self.blend(grads, self.sharing_ratios(grads), o.reduction == "mean")
        writable, before = set(), dict(self.weights)
        for name, (param, group) in tensors.items():
            lr = group["lr"]
            if lr is not None:
                lr = float(lr) * (group["lr_factor"] if is_multi else 1) * self.multiplier()
            if lr != 0 and (name in grads or param.requires_grad):
                writable.add(name)
            if name in grads:
                moved = self.rule(self.weights[name], grads[name], self.state[name], group, lr)
                self.weights[name] = moved if name in writable else self.weights[name]
        if is_multi and o.sync_frequency and self.t % o.sync_frequency == 0:
            present = {name: value for name, value in self.weights.items() if name[0] not in out}
            synced = self.blend(present, dict.fromkeys(o.models, o.sync_ratio))
            self.weights.update({name: synced[name] for name in writable & synced.keys()})
            for bucket in o.buckets():  # sync reads what was stored, which a 16-bit peer rounded
                peers = [tensors[name][0].detach() for name in bucket if tensors[name][0].numel()]
                errors = [
                    torch.finfo(p.dtype).eps * p.nan_to_num(0).abs().max().item()
                    for p in peers
                    if p.itemsize == 2
                ]
                self.coarsest.update(dict.fromkeys(bucket, o.sync_ratio * max(errors, default=0)))
        for name, weight in self.weights.items():
            # A step rounds the weight once. Rounded moments add a few roundings of the change.
            change = largest(weight - before[name])
            self.rounded[name] += weight.abs().nan_to_num(0, 0, 0) + 4 * change

    def check(self):
        """Compares weights, counts and moments, each to the precision that it is stored in."""
        for name, param, _ in self.tensors():
            assert_near(param, self.weights[name], name, self.coarsest.get(name, 0))
            if param.itemsize == 2:
                self.check_16_bit_change(name, param)
            live = self.optimizer.state.get(param, {})
            if self.rule is adamw:
                assert float(live.get("step", 0)) == self.state[name].get("step", 0), name
            for key in set(MOMENTS) & self.state[name].keys():
                assert_near(live[key], self.state[name][key], (name, key))

    def check_16_bit_change(self, name, param):
        """`assert_near` allows each element a rounding of the largest, which is several steps."""
        precision = torch.finfo(param.dtype)
        allowed = precision.eps * (self.rounded[name] + self.t * precision.tiny)
        excess = (wide(param) - self.weights[name]).abs() - allowed - self.coarsest.get(name, 0)
        assert not (excess > 0).any(), f"{name}: the change is off by {largest(excess.relu())} more"


def largest(values):
    """The largest size, but for those that count as not finite."""
    finite = values[values.abs() < 2.0**64].abs()
    return finite.max().item() if finite.numel() else 0


def assert_near(actual, expected, label="", inherited=0):
    """Within 100 float32 roundings of the tensor's scale, or two 16-bit ones of each element.

    That goes for float64 too, whose norm and peers may be float32; test_numbers.py has it alone.
    """
    precision, scale = torch.finfo(actual.dtype), largest(expected)
    torch.testing.assert_close(
        wide(actual),
        expected,
        rtol=2 * precision.eps,
        atol=inherited
        + max(100 * 2**-24 * scale, precision.tiny * precision.eps)
        + (precision.eps * scale if precision.bits == 16 else 0),
        equal_nan=True,
        msg=lambda message: f"{label}: {message}",
    )


def snapshot(optimizer):
    """Every weight and all that a checkpoint holds, for `assert_same`."""
    params = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return copy.deepcopy({"params": params, **optimizer.state_dict()})


def assert_same(a, b, where=""):
    """Equal to the bit, through dicts and lists."""
    if isinstance(a, torch.Tensor):
        torch.testing.assert_close(
            a, b, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{where}: {m}"
        )
    elif isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_same(a[key], b[key], f"{where}/{key}")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), where
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_same(x, y, f"{where}/{index}")
    else:
        assert a == b or (a != a and b != b), where
