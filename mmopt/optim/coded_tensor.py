"""The form that an 8-bit slot has in a `state_dict`."""

from collections import OrderedDict
from typing import Any, Self

import torch
from torch import Tensor

from .. import torch_private
from ..plan import codes


class CodedTensor(Tensor):
    """A bfloat16 tensor that is decoded when it is first used.

    Whoever computes with it, as torch.distributed.checkpoint and other optimizers do, gets the
    values. Until then it takes no memory, and `torch.save` writes its codes and ranges as a dict,
    which no other optimizer can mistake for values.
    """

    _content: tuple[Tensor, Tensor, bool] | Tensor
    """The arguments of `codes.decoded`, or its result."""

    def __new__(cls, content: tuple[Tensor, Tensor, bool] | Tensor) -> Self:
        like = content if isinstance(content, Tensor) else content[0]
        made: Self = torch_private.tensor_without_memory(cls, like, torch.bfloat16)
        made._content = content
        return made

    def stored(self) -> dict[str, Tensor] | Tensor:
        if isinstance(self._content, Tensor):
            return self._content
        return {codes.CODES: self._content[0], codes.RANGES: self._content[1]}

    def decoded(self) -> Tensor:
        if not isinstance(self._content, Tensor):
            self._content = codes.decoded(*self._content)
        return self._content

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def decoded(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [decoded(item) for item in value]
            return value.decoded() if isinstance(value, cls) else value

        result = func(*decoded(args), **{k: decoded(v) for k, v in (kwargs or {}).items()})
        # An asynchronous save copies a subclass by calling this and then setting its attributes.
        is_blank_copy = func is torch.ops.aten.new_empty.default and result.shape == args[0].shape
        return cls(result) if is_blank_copy and result.dtype == torch.bfloat16 else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(stored := self.stored(), Tensor):
            return stored.__reduce_ex__(protocol)
        return OrderedDict(stored).__reduce_ex__(protocol)  # `weights_only=True` allows this type.

    def __deepcopy__(self, memo: Any) -> Tensor:
        if isinstance(self._content, Tensor):
            return self._content.clone()
        stored, ranges, positive = self._content
        return CodedTensor((stored.clone(), ranges.clone(), positive))
