"""The forward and backward pass of each op: its results' memory, and the primitives that fill it.

There is no autograd here. With `kernel=None` a pass only allocates.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.kernel import Kernel, Reducer
from .._groups import Groups

Gradients = tuple[Tensor | None, ...]


def linear(
    kernel: Kernel | None,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    rows, shape = x.shape[0], weight.shape
    if x.dim() == 2:
        y = x.new_empty(rows, shape[-2])
    else:
        y = _empty_stacked(x, rows, groups.size, shape[-2], stack_major=len(shape) == 3)
    if kernel is not None:
        kernel.product(groups, x, weight, False, r, s, bias, y, None, None)
    return y


def _empty_stacked(like: Tensor, rows: int, stacks: int, width: int, stack_major: bool) -> Tensor:
    if stack_major:
        return like.new_empty_strided((rows, stacks, width), (width, rows * width, 1))
    return like.new_empty(rows, stacks, width)


def linear_backward(
    kernel: Kernel | None,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    dy: Tensor,
    needed: Sequence[bool],
    x_is_stack_major: bool,
    weight_is_transposed: bool,
) -> Gradients:
    """Of x, the weight, r, s and the bias. Each in its operand's order spares autograd a copy."""
    for_x, for_weight, for_r, for_s, for_bias = needed
    *stacks, outputs, inputs = weight.shape
    dx = dweight = None
    if for_x and x_is_stack_major:
        dx = _empty_stacked(dy, x.shape[0], x.shape[1], inputs, True)
    elif for_x:
        dx = dy.new_empty(*x.shape)
    if for_weight and weight_is_transposed and r is None:
        dweight = dy.new_empty(*stacks, inputs, outputs).mT
    elif for_weight:
        dweight = dy.new_empty(*stacks, outputs, inputs)
    dr = dy.new_empty(groups.size, inputs) if for_r else None
    ds = dy.new_empty(groups.size, outputs) if for_s else None
    dbias = dy.new_empty(groups.size, outputs) if for_bias else None
    if kernel is not None:
        _fill_gradients(kernel, groups, dy, x, weight, r, s, dx, dweight, dr, ds, dbias)
    return dx, dweight, dr, ds, dbias


def _fill_gradients(
    kernel: Kernel,
    groups: Groups,
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
    dr: Tensor | None,
    ds: Tensor | None,
    dbias: Tensor | None,
) -> None:
    """dx is the forward pass with the weight transposed and the scales exchanged.

    dr and ds usually follow from each member's dy.T @ x, which the weight's gradient needs anyway.
    That costs a pass over the weight for each member, so with few rows a member they are instead
    summed from the rows: dr from x * ((dy * s) @ weight), and ds from dy * ((x * r) @ weight.T).
    """
    from_rows = r is not None and kernel.sums_scale_gradients_from_rows(groups, dy, weight)
    if from_rows and dr is not None:
        kernel.product(groups, dy, weight, True, s, r, None, dx, x, dr)
    elif dx is not None:
        kernel.product(groups, dy, weight, True, s, r, None, dx, None, None)
    if from_rows:
        if ds is not None:
            kernel.product(groups, x, weight, False, r, None, None, None, dy, ds)
        dr = ds = None
    if dweight is not None and not dweight.is_contiguous():  # its transpose is x.T @ dy
        kernel.outer_product(groups, dy, x, weight.mT, None, None, dweight.mT, None, None, None)
        dweight = None
    if dweight is not None or dr is not None or ds is not None or dbias is not None:
        kernel.outer_product(groups, x, dy, weight, r, s, dweight, dr, ds, dbias)


def reduction(
    reducer: Reducer | None,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    logsumexp: bool,
    bias: Tensor | None,
    results: int,
) -> Tensor:
    y = x.new_empty(results, weight.shape[-2], dtype=torch.promote_types(x.dtype, torch.float32))
    if reducer is None:
        return y
    if _has_no_terms(x, weight):
        return y.fill_(-math.inf if logsumexp else 0)
    reducer.reduce(groups, x, weight, bias, logsumexp, y)
    return y


def reduction_backward(
    reducer: Reducer | None,
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    logsumexp: bool,
    bias: Tensor | None,
    y: Tensor,
    dy: Tensor,
    needed: Sequence[bool],
) -> Gradients:
    """Of x, the weight and the bias."""
    gradients = tuple(
        operand.new_empty(operand.shape) if need and operand is not None else None
        for operand, need in zip((x, weight, bias), needed, strict=True)
    )
    if reducer is None:
        return gradients
    if _has_no_terms(x, weight):
        return tuple(gradient if gradient is None else gradient.zero_() for gradient in gradients)
    reducer.reduce_backward(groups, x, weight, bias, logsumexp, y, dy, *gradients)
    return gradients


def _has_no_terms(x: Tensor, weight: Tensor) -> bool:
    """For want of rows, stacks or outputs. A reduction with no inputs never comes here."""
    return not (x.numel() and weight.numel())
