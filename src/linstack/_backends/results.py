"""The shapes, strides and dtypes of what a kernel writes. They are the same for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._op.spec import Gradients, Operands, Signature, Spec
from .._torch.calls import surely


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def form_of_result(spec: Spec, signature: Signature) -> Form:
    rows, outputs, dtype = signature.x_shape[0], signature.weight_shape[-2], signature.dtype
    if spec.epilogue.fold is not None:
        rows = rows if spec.layout == "stacked" else spec.results
        return Form((rows, outputs), (outputs, 1), torch.promote_types(dtype, torch.float32))
    if spec.layout != "stacked":
        return Form((rows, outputs), (outputs, 1), dtype)
    # With a weight for each stack, each stack's rows lie together, as they do after `bmm`.
    is_stack_major = len(signature.weight_shape) == 3
    strides = (outputs, rows * outputs) if is_stack_major else (spec.groups * outputs, outputs)
    return Form((rows, spec.groups, outputs), (*strides, 1), dtype)


class Order(NamedTuple):
    """Each gradient gets the order of its operand in memory, so that autograd need not copy it."""

    x_is_stack_major: bool
    weight_is_transposed: bool


def order_of(spec: Spec, signature: Signature) -> Order:
    if spec.epilogue.fold is not None:
        return Order(x_is_stack_major=False, weight_is_transposed=False)
    x, weight = signature.x_strides, signature.weight_strides
    return Order(
        x_is_stack_major=spec.layout == "stacked" and surely(x[0] < x[1]),
        weight_is_transposed=surely(weight[-2] < weight[-1]),
    )


def empty_gradients(
    spec: Spec, operands: Operands, needed: Sequence[bool], order: Order
) -> Gradients:
    x, dx, dweight = operands.x, None, None
    for_x, for_weight, for_r, for_s, for_bias = needed
    *stacks, outputs, inputs = weight_shape = operands.weight.shape
    if for_x and order.x_is_stack_major:
        dx = x.new_empty_strided(x.shape, (x.shape[2], x.shape[0] * x.shape[2], 1))
    elif for_x:
        dx = x.new_empty(x.shape)
    if for_weight and order.weight_is_transposed and operands.r is None:
        dweight = x.new_empty(*stacks, inputs, outputs).mT
    elif for_weight:
        dweight = x.new_empty(weight_shape)
    dr = x.new_empty(spec.groups, inputs) if for_r else None
    ds = x.new_empty(spec.groups, outputs) if for_s else None
    dbias = x.new_empty(spec.groups, outputs) if for_bias else None
    return Gradients(dx, dweight, dr, ds, dbias)
