"""The definition of the op, in plain torch. Transforms and exporters see these equations.

Nothing here branches on the size of the batch or on the values of an index.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from .description import Op, Routing, StepKind, Tensors
from .masks import kept_by_mask, kept_by_seed

_Scale = TypeVar("_Scale", bound=Tensor | None)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dim() == 2:
        return F.linear(x, weight)
    if x.dim() == 2:  # Each row has a weight of its own.
        return (x.unsqueeze(1) @ weight.transpose(1, 2)).squeeze(1)
    return (x.transpose(0, 1) @ weight.transpose(1, 2)).transpose(0, 1)


def _ramp(x: Tensor, slope: Tensor, offset: Tensor, floor: Tensor, ceiling: Tensor) -> Tensor:
    line = torch.addcmul(offset, slope, x)
    return torch.where(line < floor, floor, torch.where(line > ceiling, ceiling, line))


# Each takes x, the step's tensor and the step's number.
_EQUATIONS: dict[StepKind, Callable[[Tensor, Any, float], Tensor]] = {
    "product": lambda x, weight, _: _product(x, weight),
    "transposed product": lambda x, weight, _: _product(x, weight.mT),
    "scale": lambda x, scale, _: x if scale is None else x * scale,
    "shift": lambda x, shift, _: x if shift is None else x + shift,
    "norm": lambda x, _, eps: F.layer_norm(x, x.shape[-1:], eps=eps),
    "masked dropout": lambda x, mask, p: x * (mask / (1 - p)),
    "relu": lambda x, _, __: F.relu(x),
    "leaky relu": lambda x, _, slope: F.leaky_relu(x, slope),
    "elu": lambda x, _, alpha: F.elu(x, alpha),
    "gelu": lambda x, _, __: F.gelu(x),
    "tanh gelu": lambda x, _, __: F.gelu(x, approximate="tanh"),
    "silu": lambda x, _, __: F.silu(x),
    "mish": lambda x, _, __: F.mish(x),
    "tanh": lambda x, _, __: x.tanh(),
    "ramp": lambda x, ramps, _: _ramp(x, *ramps.unbind(-2)),
}


def plain(op: Op, x: Tensor, tensors: Tensors, routing: Routing | None) -> Tensor:
    if op.is_chain:
        return _chain(op, x, tensors)
    return reduced(op, unreduced(op, x, tensors, routing))


def unreduced(op: Op, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
    """For a layer."""
    if op.layout != "stacked":
        groups, (r, weight, s, bias) = group_of_each_row(op, x, routing), tensors
        r, s, bias = gathered(groups, r, s, bias)
        tensors = r, weight if weight.dim() == 2 else weight.index_select(0, groups), s, bias
    for step, tensor in zip(op.steps, tensors, strict=True):
        x = _EQUATIONS[step.kind](x, tensor, step.number)
    return x


def _chain(op: Op, x: Tensor, tensors: Tensors) -> Tensor:
    """Like the kernels, it computes in float32.

    Rounding each step to 16 bits would switch other units off than the forward pass did, and so
    give the gradient of another function.
    """
    y = op.grouped(x.float()).expand(-1, op.groups, -1)
    for position, (step, tensor) in enumerate(zip(op.steps, tensors, strict=True)):
        kind, number, (rows, groups, width) = step.kind, step.number, y.shape
        if kind == "masked dropout" and tensor is not None:
            spacing = (1, rows) if op.lies_by_group(position) else (groups, 1)
            tensor = kept_by_mask(tensor, y.shape, (spacing[0] * width, spacing[1] * width, 1))
        elif kind == "seeded dropout" and tensor is not None:
            mask = kept_by_seed(tensor, op.shape_of(x.shape, width), number)
            kind, tensor = "masked dropout", op.grouped(mask)
        y = _EQUATIONS[kind](y, None if tensor is None else tensor.float(), number)
    y = y if op.layout == "stacked" else y.transpose(0, 1)
    return y.to(op.result_dtype or x.dtype).reshape(op.shape_of(x.shape, y.shape[-1]))


def reduced(op: Op, z: Tensor) -> Tensor:
    if op.reduce is None:
        return z
    z = terms_of(op, z)
    # The dtype is explicit because autocast on a GPU would widen a sum to float32.
    return logsumexp(z) if op.reduce == "logsumexp" else getattr(z, op.reduce)(1, dtype=z.dtype)


def logsumexp(z: Tensor) -> Tensor:
    """Over dim -2. Where every term is -inf, torch's own gradient is NaN. Ours is zero."""
    masked = (z == -math.inf).all(-2)
    return z.masked_fill(masked.unsqueeze(-2), 0).logsumexp(-2).masked_fill(masked, -math.inf)


def terms_of(op: Op, z: Tensor) -> Tensor:
    """The product as (results, terms, O)."""
    return z.unflatten(0, (op.results, op.terms)) if op.layout == "routed" else z


def group_of_each_row(op: Op, x: Tensor, routing: Routing | None) -> Tensor:
    """For blocked or routed rows."""
    if routing is None:
        return torch.arange(x.shape[0], device=x.device) // op.block_rows % op.groups
    return settled(routing, op.groups)


def settled(routing: Routing, groups: int) -> Tensor:
    """The index, which is from now on a checked copy with no negative entries."""
    if routing.is_raw:
        routing.index = torch.arange(groups, device=routing.index.device)[routing.index]
        routing.is_raw = False
    return routing.index


def gathered(
    groups: Tensor, r: _Scale, s: _Scale, bias: Tensor | None
) -> tuple[_Scale, _Scale, Tensor | None]:
    """r, s and the bias with one row for each entry of `groups`."""
    return tuple(p if p is None else p.index_select(0, groups) for p in (r, s, bias))  # type: ignore[return-value]
