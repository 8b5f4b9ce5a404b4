"""The equations in plain torch: the specification, and what transforms and exporters see.

Nothing here branches on the size of the batch or on the values of an index.
"""

import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

from .._groups import Groups


def linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    """y[g] = ((x[g] * r[g]) @ weight[g].T) * s[g] + bias[g], where a 2-D weight serves every g."""

    def multiply(rows: Tensor) -> Tensor:
        if weight.dim() == 2:
            return F.linear(rows, weight)
        if rows.dim() == 3:
            return (rows.transpose(0, 1) @ weight.transpose(1, 2)).transpose(0, 1)
        return (
            rows.unsqueeze(1) @ weight.index_select(0, groups.of_rows(rows)).transpose(1, 2)
        ).squeeze(1)

    return around(multiply, x, r, s, bias, groups)


def reduced(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: Groups,
    shape: tuple[int, int],
    logsumexp: bool,
) -> Tensor:
    """Fold the rows of `linear`, of which there are `shape` = (results, terms of each result)."""
    return fold(linear(x, weight, None, None, bias, groups), shape, logsumexp)


def fold(z: Tensor, shape: tuple[int, int], logsumexp: bool) -> Tensor:
    z = z if z.dim() == 3 else z.unflatten(0, shape)
    if not logsumexp:
        return z.sum(1)
    # Where every term is -inf, torch's own gradient is NaN. Here it is zero.
    masked = (z == -math.inf).all(1)
    return z.masked_fill(masked.unsqueeze(1), 0).logsumexp(1).masked_fill(masked, -math.inf)


def around(
    multiply: Callable[[Tensor], Tensor],
    x: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    """The same equation around any function that stands for the product with the weight."""
    group = None if x.dim() == 3 else groups.of_rows(x)

    def for_rows(parameter: Tensor) -> Tensor:
        return parameter if group is None else parameter.index_select(0, group)

    y = multiply(x if r is None else x * for_rows(r))
    if s is not None:
        y = y * for_rows(s).to(y.dtype)
    return y if bias is None else y + for_rows(bias).to(y.dtype)
