"""A linear map and a sum or logsumexp over its stacks, with no wide tensor in between."""

from typing import Any

import torch
from torch import Tensor

from .._backends import aten
from .._groups import Groups
from .._torch_internals import MISSING, bare_apply, surely, uncompiled
from . import compiled, passes, reference, replay
from .linear import compiled_linear, grouped_linear
from .selection import backend_for, reducer_of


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
    if backend is reference:
        return reference.reduced(x, weight, bias, groups, shape, logsumexp)
    if isinstance(backend, str):
        return _entry(backend, groups, x, weight, bias, shape, logsumexp)
    if MISSING or not _is_worth_fusing(weight):
        return reference.fold(grouped_linear(x, weight, None, None, bias, groups), shape, logsumexp)
    return _apply(x, weight, bias, groups, shape, logsumexp, reducer_of(backend, groups), passes)


def _compiled_reduction(
    backend: str,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int],
    logsumexp: bool,
) -> Tensor:
    if _is_worth_fusing(weight):
        return _apply(x, weight, bias, groups, shape, logsumexp, backend, compiled)
    z = compiled_linear(backend, groups, x, weight, None, None, bias)
    return reference.fold(z, shape, logsumexp)


_entry = compiled.entry(
    "reduced_linear", "Tensor? bias, SymInt[] shape, bool logsumexp) -> Tensor", _compiled_reduction
)


def _is_worth_fusing(weight: Tensor) -> bool:
    """Not if there is nothing to multiply, or z is far smaller than x and too thin for a tile."""
    outputs, inputs = weight.shape[-2:]
    return surely(inputs > 0) and not (surely(outputs < 16) and surely(4 * outputs <= inputs))


class _KernelReduction(torch.autograd.Function):
    """`through` is `passes` with a reducer, or `compiled` with the name of a backend."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        groups: Groups,
        shape: tuple[int, int],
        logsumexp: bool,
        reducer: Any,
        through: Any,
    ) -> Tensor:
        y = through.reduction(reducer, groups, x, weight, logsumexp, bias, shape[0])
        ctx.save_for_backward(x, weight, bias, y)
        ctx.call = groups, shape, logsumexp, reducer, through
        ctx.strides = x.stride(), weight.stride()
        return y

    @staticmethod
    @uncompiled
    def backward(ctx: Any, dy: Tensor) -> passes.Gradients:
        x, weight, bias, y = ctx.saved_tensors
        groups, shape, logsumexp, reducer, through = ctx.call
        needed = ctx.needs_input_grad[:3]
        if replay.is_needed(dy, through is compiled):

            def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                z = aten.linear(x, weight, None, None, bias, groups)
                return reference.fold(z, shape, logsumexp)

            gradients = replay.gradients(plain, (x, weight, bias), needed, dy)
        else:
            if logsumexp and through is passes:
                x, weight = map(_with_strides, (x, weight), ctx.strides)
            gradients = through.reduction_backward(
                reducer, groups, x, weight, logsumexp, bias, y.contiguous(), dy, needed
            )
        return *gradients, None, None, None, None, None


def _with_strides(saved: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A saved tensor in the layout of the forward pass, which a saved-tensor hook may have changed.

    The layout decides the order of a sum, and the backward pass must recompute z bit for bit.
    """
    if saved.stride() == strides or saved.dim() != len(strides):
        return saved
    distinct = saved[tuple(slice(None if stride else 1) for stride in strides)]
    return saved.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(saved.shape)


_apply = bare_apply(_KernelReduction)
