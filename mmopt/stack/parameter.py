"""A member's parameter, while it is a row of a column."""

from typing import Any

from torch import Tensor, nn

from .naming import AutogradOverride, plainly

_GRAD: Any = Tensor.grad
own_grad, set_own_grad = _GRAD.__get__, _GRAD.__set__
"""A parameter's gradient, without what a batched pass may have left in its column."""


class StackedParameter(nn.Parameter):
    """Tells its column of whatever concerns it. Its copies and pickles are plain parameters."""

    _column: Any
    __torch_function__ = AutogradOverride()  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "_column"})
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))

    @property
    def grad(self) -> Tensor | None:
        self._column.hand_out_gradients()
        return plainly(own_grad, self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._column.hand_out_gradients()
        plainly(set_own_grad, self, value)
        self._column.may_have_gradients |= value is not None

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_column" not in vars(self):  # swap_tensors has given a member's class to another tensor
            Tensor.__setattr__(self, "__class__", nn.Parameter)
        elif name == "requires_grad":
            self._column.expect_change(thaws=bool(value))
        elif name == "__class__" or (name == "data" and not _is_same_view(value, self)):
            self._column.dissolve()
        Tensor.__setattr__(self, name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:  # type: ignore[override]
        if "_column" in vars(self):
            self._column.expect_change(thaws=requires_grad)
        return plainly(super().requires_grad_, requires_grad)

    def register_hook(self, hook: Any) -> Any:
        self._column.expect_change()
        return plainly(super().register_hook, hook)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        self._column.expect_change()
        return plainly(super().register_post_accumulate_grad_hook, hook)


def _is_same_view(new: Any, old: Tensor) -> bool:
    is_alike = isinstance(new, Tensor) and (new.dtype, new.device) == (old.dtype, old.device)
    return is_alike and new.layout is old.layout and old.is_set_to(new)
