"""A linear map and a sum or logsumexp over its stacks, with no wide tensor in between."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._backends import aten, cpu
from .._backends.chunked import ChunkedReducer
from .._backends.kernel import Reducer
from .._groups import Groups
from .._torch_internals import bare_apply
from . import reference, replay
from .linear import grouped_linear, kernel_linear
from .selection import backend_for


def reduced_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: Groups,
    shape: tuple[int, int],
    logsumexp: bool,
) -> Tensor:
    """`reference.reduced` on the best backend.

    The backward pass may need the result, which is at least float32: copy it before handing it out.
    """
    backend = backend_for(groups, x, weight, bias, logsumexp=logsumexp)
    if backend is reference or not x.numel() or not weight.numel():
        return reference.reduced(x, weight, bias, groups, shape, logsumexp)
    outputs, inputs = weight.shape[-2:]
    if outputs < 16 and 4 * outputs <= inputs:  # z is far smaller than x, and too thin for a tile
        return reference.fold(grouped_linear(x, weight, None, None, bias, groups), shape, logsumexp)
    if backend is aten:
        backend = ChunkedReducer(aten.linear)
    elif backend is not cpu and groups.index is not None:
        # A GPU tile needs rows with one weight, and a reduction needs rows with one result.
        backend = ChunkedReducer(functools.partial(kernel_linear, kernel=backend))
    return _apply(x, weight, bias, groups, shape, logsumexp, backend)


class _KernelReduction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: Groups,
        shape: tuple[int, int],
        logsumexp: bool,
        kernel: Reducer,
    ) -> Tensor:
        y = x.new_empty(
            shape[0], weight.shape[-2], dtype=torch.promote_types(x.dtype, torch.float32)
        )
        kernel.reduce(groups, x, weight, bias, logsumexp, y)
        ctx.save_for_backward(x, weight, bias, y)
        ctx.call = groups, shape, logsumexp, kernel
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *operands, y = ctx.saved_tensors
        groups, shape, logsumexp, kernel = ctx.call
        needed = ctx.needs_input_grad[:3]
        if replay.is_needed(dy):

            def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                z = aten.linear(x, weight, None, None, bias, groups)
                return reference.fold(z, shape, logsumexp)

            gradients = replay.gradients(plain, operands, needed, dy)
        else:
            gradients = [
                operand.new_empty(operand.shape) if need else None
                for operand, need in zip(operands, needed, strict=True)
            ]
            kernel.reduce_backward(groups, *operands, logsumexp, y, dy, *gradients)
        return *gradients, None, None, None, None


_apply = bare_apply(_KernelReduction)
