"""Gates and ignored rows, made of plain calls of the stacked layer. So any backend has them."""

import math

import torch
from torch import Tensor

from .._op import reference
from .._torch.calls import autocast_dtype, mode_of, surely
from . import checks, rows
from .indices import IndexLike
from .routes import Routes, checked_routes
from .stacked import check_and_describe_stacked


def with_gates(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stack_subset: IndexLike | None,
    reduce: str | None,
    gates: Tensor | None,
    ignore_index: int | None,
) -> Tensor:
    """A call of the layer that has gates, an `ignore_index`, or both."""
    stacks = checks.check_stacked(x, weight, bias, stack_subset is not None)
    mode, routes = mode_of(x, weight, bias, gates if isinstance(gates, Tensor) else None), None
    if ignore_index is not None:
        ignore_index = checks.check_ignore_index(ignore_index, stack_subset is not None)
    if stack_subset is not None:
        routes = checked_routes(stack_subset, ignore_index, stacks, mode, x, weight, bias)
        checks.check_routed_rows(x, routes.shape)
        if reduce is not None:
            checks.check_stack_dimension_remains(x, routes.shape)
    if gates is not None:
        checks.check_gates(gates, x, (stacks or 1,) if routes is None else routes.shape, reduce)
    return along_routes(x, weight, bias, routes, reduce, gates)


def along_routes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes | None,
    reduce: str | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    """The layer, for valid arguments. An ignored row gives zeros, and is no term of a reduction."""
    ignored = None if routes is None else routes.ignored
    if reduce == "logsumexp" and ignored is not None:
        terms = along_routes(x, weight, bias, routes)
        return reference.logsumexp(terms.masked_fill(ignored[..., None], -math.inf)).to(terms.dtype)
    if reduce == "mean" and ignored is not None:
        kept = (~ignored).expand(rows.broadcast_shape(x, ignored.shape))
        counts = kept.sum(-1, keepdim=True)
        shares = kept.to(torch.promote_types(x.dtype, torch.float32)) / counts.clamp(min=1)
        y = along_routes(x, weight, bias, routes, "sum", shares)
        return y.masked_fill(counts == 0, math.nan)
    if routes is not None and ignored is not None and not routes.skips:
        # An ignored row runs on stack 0. Even a NaN in it must not reach that stack's gradient.
        x = torch.where(ignored.unsqueeze(-1), 0, x)
        if reduce is None:
            return _layer(x, weight, bias, routes).masked_fill(ignored[..., None], 0)
        gates = ~ignored if gates is None else gates
    if gates is None:
        return _layer(x, weight, bias, routes, reduce)
    gates = gates.to(x.dtype)
    gates = gates if ignored is None else torch.where(ignored, 0, gates)
    return _gated_sum(x, weight, bias, routes, gates.unsqueeze(-1))


def _gated_sum(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes | None,
    gates: Tensor,
) -> Tensor:
    """The gates are (..., 1). They scale the input, so that the kernel's own sum can follow."""
    outputs, inputs = weight.shape[-2:]
    # Few outputs are far smaller than a copy of the input. In float16 that copy could overflow.
    if surely(4 * outputs <= inputs) or (autocast_dtype(x) or x.dtype) is torch.float16:
        terms = _layer(x, weight, bias, routes)
        return (terms * gates.to(terms.dtype)).sum(-2, dtype=terms.dtype)
    if routes is not None:
        x = x.expand(*rows.broadcast_shape(x, routes.shape), inputs)
    elif weight.dim() == 3 or (bias is not None and bias.dim() == 2):
        x = x.expand(*x.shape[:-2], len(weight if weight.dim() == 3 else bias), inputs)  # type: ignore[arg-type]

    def summed(terms: Tensor, matrices: Tensor) -> Tensor:
        if matrices.dim() == 3:
            return _layer(terms, matrices, None, routes, "sum")
        if routes is not None and routes.ignored is not None:
            terms = terms.masked_fill(routes.ignored.unsqueeze(-1), 0)
        return _layer(terms, matrices, None, None, "sum")

    y = summed(x * gates, weight)
    # The sum of the gated biases is such a layer too, with the gates for its only input.
    return y if bias is None else y + summed(gates.expand(*x.shape[:-1], 1), bias.unsqueeze(-1))


def _layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routes: Routes | None,
    reduce: str | None = None,
) -> Tensor:
    picks, skips = (None, False) if routes is None else (routes.shape, routes.skips)
    call = check_and_describe_stacked(
        mode_of(x, weight, bias), x, (weight, bias), picks, reduce, skips
    )
    return call.run(x, weight, bias, routes)
