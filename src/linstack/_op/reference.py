"""The equations in plain torch. They are the specification, and what transforms and exporters see.

Nothing here branches on the size of the batch or on the values of an index.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from .spec import Operands, Routing, Spec

_Scale = TypeVar("_Scale", bound=Tensor | None)


def product(spec: Spec, operands: Operands) -> Tensor:
    x, weight, r, s, bias, routing = operands
    if spec.layout != "stacked":
        groups = group_of_each_row(spec, x, routing)
        r, s, bias = gathered(groups, r, s, bias)
        weight = weight if weight.dim() == 2 else weight.index_select(0, groups)
    z = x if r is None else x * r
    if weight.dim() == 2:
        z = F.linear(z, weight)
    elif spec.layout == "stacked":
        z = (z.transpose(0, 1) @ weight.transpose(1, 2)).transpose(0, 1)
    else:
        z = (z.unsqueeze(1) @ weight.transpose(1, 2)).squeeze(1)
    z = z if s is None else z * s
    return z if bias is None else z + bias


def finish(spec: Spec, z: Tensor) -> Tensor:
    """Apply the epilogue to the product z."""
    if spec.epilogue.fold is None:
        return z
    z = terms_of(spec, z)
    if spec.epilogue.fold != "logsumexp":
        # The dtype is explicit because autocast on a GPU would widen a sum to float32.
        return getattr(z, spec.epilogue.fold)(1, dtype=z.dtype)
    return logsumexp(z)


def logsumexp(z: Tensor) -> Tensor:
    """Over dim -2. Where every term is -inf, torch's own gradient is NaN. Ours is zero."""
    masked = (z == -math.inf).all(-2)
    return z.masked_fill(masked.unsqueeze(-2), 0).logsumexp(-2).masked_fill(masked, -math.inf)


def terms_of(spec: Spec, z: Tensor) -> Tensor:
    """The product as (results, terms, O)."""
    return z.unflatten(0, (spec.results, spec.terms)) if spec.layout == "routed" else z


def group_of_each_row(spec: Spec, x: Tensor, routing: Routing | None) -> Tensor:
    """For blocked or routed rows."""
    if routing is None:
        return torch.arange(x.shape[0], device=x.device) // spec.run % spec.groups
    return settled(routing, spec.groups)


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
