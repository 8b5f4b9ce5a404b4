"""What the plans of layers and of chains have in common: they allocate, and a kernel fills."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._op import reference
from .._op.description import Op, Routing, Tensors
from .._op.plan import Needed, Plan
from .aten.product import Product


class Blank(NamedTuple):
    """A tensor that is yet to be allocated."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def allocated(self, like: Tensor) -> Tensor:
        """On the device of `like`. Naming the dtype would take a quarter longer."""
        shape, strides, dtype = self
        if dtype is like.dtype:
            return like.new_empty_strided(shape, strides)
        return like.new_empty_strided(shape, strides, dtype=dtype)


def blank(shape: Sequence[int], dtype: torch.dtype, by_group: bool = False) -> Blank:
    """Contiguous, except that `by_group` puts dim -2 outermost in memory."""
    dims = list(range(len(shape)))
    if by_group:
        dims.insert(0, dims.pop(-2))
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], stride = stride, stride * shape[dim]
    return Blank(tuple(shape), tuple(strides), dtype)


def transposed_blank(shape: Sequence[int], dtype: torch.dtype) -> Blank:
    *outer, rows, columns = blank((*shape[:-2], shape[-1], shape[-2]), dtype).strides
    return Blank(tuple(shape), (*outer, columns, rows), dtype)


class KernelPlan(Plan):
    """Its results have the same shapes and strides on every backend."""

    backend = "aten"
    op: Op
    # If this is set, eager calls run it under autograd, and only compiled ones the kernel.
    in_torch: Product | None = None
    dropouts: Sequence[int] = ()  # The positions of these steps.
    result: Blank
    gradients: list[Blank | None]  # That of x, and then that of each tensor.

    def with_noise(self, x: Tensor, tensors: Tensors) -> Tensors:
        """`tensors`, with a mask or a seed for each dropout from torch's generator."""
        return tensors

    def empty_kept(self, like: Tensor, needed: Needed) -> Tensor | None:
        return None

    def empty_gradients(self, like: Tensor, needed: Needed) -> list[Tensor | None]:
        gradients: list[Any] = list(self.gradients)
        for at, need in enumerate(needed):
            gradients[at] = gradients[at].allocated(like) if need else None
        return gradients

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        return reference.plain(self.op, x, tensors, routing)
