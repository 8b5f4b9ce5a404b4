"""The shapes and strides of what a kernel writes. They are the same for every kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._op.spec import Gradients, Mixed, Signature, Spec
from .._torch.calls import surely


class Form(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]


def _form(shape: tuple[int, ...], swapped: int | None = None) -> Form:
    """Contiguous, except that dim `swapped` and the next change places in memory."""
    dims = list(range(len(shape)))
    if swapped is not None:
        dims[swapped], dims[swapped + 1] = dims[swapped + 1], dims[swapped]
    strides, stride = [1] * len(shape), 1
    for dim in reversed(dims):
        strides[dim], stride = stride, stride * shape[dim]
    return Form(tuple(shape), tuple(strides))


def form_of_result(spec: Spec, signature: Signature) -> tuple[Form, torch.dtype]:
    rows, outputs, dtype = signature.x_shape[0], signature.weight_shape[-2], signature.dtype
    dtype = spec.mixed.result if spec.mixed else dtype
    if spec.epilogue.fold:
        rows = spec.results if spec.layout == "routed" else rows
        return _form((rows, outputs)), torch.promote_types(dtype, torch.float32)
    if spec.layout != "stacked":
        return _form((rows, outputs)), dtype
    # With a weight for each stack, each stack's rows lie together, as they do after `bmm`.
    is_stack_major = len(signature.weight_shape) == 3
    return _form((rows, spec.groups, outputs), swapped=0 if is_stack_major else None), dtype


def forms_of_gradients(spec: Spec, signature: Signature) -> list[Form]:
    """Each gets the order of its operand in memory, so that autograd need not copy it."""
    x, weight, is_product = signature.x_strides, signature.weight_strides, not spec.epilogue.fold
    is_stack_major = is_product and spec.layout == "stacked" and surely(x[0] < x[1])
    is_transposed = not signature.has_scales and surely(weight[-2] < weight[-1])
    outputs, inputs = signature.weight_shape[-2:]
    return [
        _form(signature.x_shape, swapped=0 if is_stack_major else None),
        _form(signature.weight_shape, swapped=-2 if is_transposed else None),
        *(_form((spec.groups, width)) for width in (inputs, outputs, outputs)),
    ]


def empty_gradients(
    like: Tensor, forms: Sequence[Form], needed: Sequence[int], mixed: Mixed | None = None
) -> Gradients:
    if mixed:  # Autograd casts the gradient of a vector that is no float32.
        dtypes = mixed.x, mixed.weight, *[torch.float32] * 3
        wanted = zip(forms, dtypes, needed, strict=True)
        return Gradients(
            *[like.new_empty_strided(*f, dtype=d) if n else None for f, d, n in wanted]
        )
    new, (x, weight, r, s, bias) = like.new_empty_strided, forms
    for_x, for_weight, for_r, for_s, for_bias = needed
    return Gradients(
        new(x.shape, x.strides) if for_x else None,
        new(weight.shape, weight.strides) if for_weight else None,
        new(r.shape, r.strides) if for_r else None,
        new(s.shape, s.strides) if for_s else None,
        new(bias.shape, bias.strides) if for_bias else None,
    )
