"""The shapes and strides of what a kernel writes. They are the same for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._op.spec import Gradients, Signature, Spec
from .._torch.calls import surely


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _form(shape: tuple[int, ...], swapped: int | None = None) -> Form:
    """Contiguous, except that dim `swapped` and the next change places in memory."""
    dims = list(range(len(shape)))
    if swapped is not None:
        dims[swapped], dims[swapped + 1] = dims[swapped + 1], dims[swapped]
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], stride = stride, stride * shape[dim]
    return Form(tuple(shape), tuple(strides))


def form_of_result(spec: Spec, signature: Signature) -> Form:
    rows, outputs = signature.x_shape[0], signature.weight_shape[-2]
    if spec.layout == "stacked" and spec.epilogue.fold is None:
        # With a weight for each stack, each stack's rows lie together, as they do after `bmm`.
        is_stack_major = len(signature.weight_shape) == 3
        return _form((rows, spec.groups, outputs), swapped=0 if is_stack_major else None)
    is_routed_fold = spec.layout == "routed" and spec.epilogue.fold is not None
    return _form((spec.results if is_routed_fold else rows, outputs))


def dtype_of_result(spec: Spec, signature: Signature) -> torch.dtype:
    dtype = signature.dtype
    return torch.promote_types(dtype, torch.float32) if spec.epilogue.fold else dtype


class Order(NamedTuple):
    """Each gradient gets the order of its operand in memory, so that autograd need not copy it."""

    x_is_stack_major: bool = False
    weight_is_transposed: bool = False


def order_of(spec: Spec, signature: Signature) -> Order:
    if spec.epilogue.fold is not None:
        return Order()
    x, weight = signature.x_strides, signature.weight_strides
    return Order(
        x_is_stack_major=spec.layout == "stacked" and surely(x[0] < x[1]),
        weight_is_transposed=not signature.has_scales and surely(weight[-2] < weight[-1]),
    )


def forms_of_gradients(spec: Spec, signature: Signature, order: Order) -> list[Form]:
    """One for each field of `Gradients`."""
    outputs, inputs = signature.weight_shape[-2:]
    return [
        _form(signature.x_shape, swapped=0 if order.x_is_stack_major else None),
        _form(signature.weight_shape, swapped=-2 if order.weight_is_transposed else None),
        *(_form((spec.groups, width)) for width in (inputs, outputs, outputs)),
    ]


def empty_gradients(like: Tensor, forms: Sequence[Form], needed: Sequence[bool]) -> Gradients:
    new, (x, weight, r, s, bias) = like.new_empty_strided, forms
    for_x, for_weight, for_r, for_s, for_bias = needed
    return Gradients(
        new(*x) if for_x else None,
        new(*weight) if for_weight else None,
        new(*r) if for_r else None,
        new(*s) if for_s else None,
        new(*bias) if for_bias else None,
    )
