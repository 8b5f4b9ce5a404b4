"""The one operation behind both layers: its dispatch, and its gradients over kernel primitives."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._backends import aten
from .._backends.kernel import Kernel
from .._groups import Groups
from .._torch_internals import bare_apply
from . import reference, replay
from .selection import backend_for


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    """`reference.linear` on the best backend. r and s come together, and with a 2-D weight."""
    backend = backend_for(groups, x, weight, r, s, bias)
    if backend is reference or backend is aten:
        return backend.linear(x, weight, r, s, bias, groups)
    return kernel_linear(x, weight, r, s, bias, groups, backend)


def kernel_linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
    kernel: Kernel,
) -> Tensor:
    if groups.index is not None:
        groups = kernel.prepare(groups)
    if torch.is_grad_enabled():
        return _apply(x, weight, r, s, bias, groups, kernel)
    return _forward(x, weight, r, s, bias, groups, kernel)


def _forward(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
    kernel: Kernel,
) -> Tensor:
    rows, shape = x.shape[0], weight.shape
    if x.dim() == 2:
        y = x.new_empty(rows, shape[-2])
    else:
        y = _empty_stacked(x, rows, groups.size, shape[-2], stack_major=len(shape) == 3)
    kernel.product(groups, x, weight, False, r, s, bias, y, None, None)
    return y


def _empty_stacked(like: Tensor, rows: int, stacks: int, width: int, stack_major: bool) -> Tensor:
    if stack_major:
        return like.new_empty_strided((rows, stacks, width), (width, rows * width, 1))
    return like.new_empty(rows, stacks, width)


class _KernelLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        r: Tensor | None,
        s: Tensor | None,
        bias: Tensor | None,
        groups: Groups,
        kernel: Kernel,
    ) -> Tensor:
        # As in nn.Linear, what no gradient needs is not kept, and may be changed in place.
        for_x, for_weight, for_r, for_s = ctx.needs_input_grad[:4]
        for_scales = for_r or for_s
        ctx.save_for_backward(
            x if for_weight or for_scales else None, weight if for_x or for_scales else None, r, s
        )
        ctx.call = groups, kernel, x.shape, x.stride(), weight.shape, weight.stride()
        return _forward(x, weight, r, s, bias, groups, kernel)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, r, s = ctx.saved_tensors
        groups, kernel, x_shape, x_strides, weight_shape, weight_strides = ctx.call
        # Stand-ins that carry a shape; no gradient that is asked for depends on their values.
        if x is None:
            x = torch.zeros((), dtype=dy.dtype, device=dy.device).expand(x_shape)
        if weight is None:
            weight = torch.zeros((), dtype=dy.dtype, device=dy.device).expand(weight_shape)
        needed = ctx.needs_input_grad[:5]
        if replay.is_needed(dy):
            bias = None
            if needed[4]:
                bias = x.new_zeros(groups.size, weight_shape[-2], requires_grad=True)
            linear = functools.partial(aten.linear, groups=groups)
            return *replay.gradients(linear, (x, weight, r, s, bias), needed, dy), None, None

        for_x, for_weight, for_r, for_s, for_bias = needed
        dx = None
        if for_x and len(x_shape) == 2:
            dx = dy.new_empty(*x_shape)
        elif for_x:  # in the order of x, which spares autograd a copy
            dx = _empty_stacked(dy, *x_shape, stack_major=x_strides[0] < x_strides[1])  # type: ignore[misc]
        outputs, inputs = weight_shape[-2:]
        dweight = None
        if for_weight and r is None and weight_strides[-2] < weight_strides[-1]:  # likewise
            dweight = dy.new_empty(*weight_shape[:-2], inputs, outputs).mT
        elif for_weight:
            dweight = dy.new_empty(*weight_shape)
        dr = dy.new_empty(groups.size, inputs) if for_r else None
        ds = dy.new_empty(groups.size, outputs) if for_s else None
        dbias = dy.new_empty(groups.size, outputs) if for_bias else None
        _fill_gradients(kernel, groups, dy, x, weight, r, s, dx, dweight, dr, ds, dbias)
        return dx, dweight, dr, ds, dbias, None, None


_apply = bare_apply(_KernelLinear)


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
