"""The private parts of `torch.vmap`, with which `Ensemble` steps in and out of it cheaply.

A batched tensor looks like one member's, and wraps a tensor that holds the values of all of them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _C, Tensor

_R = TypeVar("_R")
_functorch: Any = getattr(_C, "_functorch", None)


class Level:
    """One level of vmap, as a context. Each member draws its own random numbers."""

    def __init__(self, members: int) -> None:
        self.members = members

    def __enter__(self) -> "Level":
        _load_all_rules()
        self._number = _functorch._vmap_increment_nesting(self.members, "different")
        return self

    def __exit__(self, *error: object) -> None:
        _functorch._vmap_decrement_nesting()

    def is_innermost(self) -> bool:
        return _functorch.current_level() == self._number

    def holds(self, value: object) -> bool:
        """Whether `value` is a tensor that is batched at this level."""
        return isinstance(value, Tensor) and self.unwrapped(value)[1] is not None

    def batched(self, stacked: Tensor, dim: int = 0) -> Tensor:
        return _functorch._add_batch_dim(stacked, dim, self._number)

    def unwrapped(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The tensor inside, and the dimension of its members if it has them."""
        return _functorch._unwrap_batched(tensor, self._number)

    def stacked(self, tensor: Tensor) -> Tensor:
        """With the members along dim 0. A tensor that they share is expanded."""
        inside, dim = self.unwrapped(tensor)
        if dim is None:
            return inside.expand(self.members, *inside.shape)
        return inside.movedim(dim, 0) if dim else inside

    def outside(self, function: Callable[..., _R], *args: Any) -> _R:
        """Call `function` as if this level had not been entered."""
        level = _functorch.pop_dynamic_layer_stack()
        try:
            return function(*args)
        finally:
            _functorch.push_dynamic_layer_stack(level)


@functools.cache
def _load_all_rules() -> None:
    """The first call of vmap registers the rules that torch has written in Python."""
    torch.vmap(torch.neg)(torch.zeros(1, device="cpu"))


class Placeholder(Tensor):
    """A tensor without a value yet. Code that no function mode sees cannot use it by mistake."""

    def __new__(cls) -> "Placeholder":
        return Tensor._make_wrapper_subclass(cls, (), dispatch_sizes_strides_policy="sizes")

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> None:  # type: ignore[override]
        raise RuntimeError(f"{function} was called from TorchScript or C++")

    def become(self, value: Tensor) -> None:
        """Turn into `value`, for all who hold this object. `value` is spent."""
        _C._swap_tensor_impl(self, value)
        self.__class__ = Tensor  # type: ignore[assignment]


def version(tensor: Tensor) -> int:
    """A number that grows when something writes to the tensor. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version
