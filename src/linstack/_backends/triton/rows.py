"""How kernels find the rows of a group, in each layout, and multiply them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.spec import Operands, Spec
from .sort import sort_rows

# Triton compiles anew when an integer argument becomes 1 or a multiple of 16. These arguments
# change with the batch size, so the kernels tell Triton not to look at their values.
BATCH_DEPENDENT = ["run", "total", "x_group", "y_group"]


class Grouping(NamedTuple):
    """The kernels' arguments of these names. Stacked rows count as one run for each group."""

    order: Tensor | None
    starts: Tensor | None
    groups: int
    run: int
    total: int


def grouping_of(spec: Spec, operands: Operands) -> Grouping:
    groups, rows, routing = spec.groups, operands.x.shape[0], operands.routing
    if routing is not None:
        if routing.order is None:
            sort_rows(routing, groups)
        return Grouping(routing.order, routing.starts, groups, run=0, total=rows)
    if spec.layout == "stacked":
        return Grouping(None, None, groups, run=rows, total=rows * groups)
    return Grouping(None, None, groups, spec.run, total=rows)


def row_strides(groups: int, x: Tensor, rows: Tensor) -> tuple[int, int, int, int]:
    """The strides of `rows` between groups (as a count and its unit), rows and columns.

    Triton does not look at the count, so the unit is what tells it that the stride is aligned.
    """
    if rows.shape[0] != x.shape[0] or (rows.dim() == 3 and rows.shape[1] not in (1, groups)):
        raise RuntimeError(f"expected the rows of {tuple(x.shape)}, got {tuple(rows.shape)}")
    if rows.dim() == 2:
        (row, column), group = rows.stride(), 0
    else:
        row, group, column = rows.stride()
        group *= rows.shape[1] > 1
    unit = 16 if group % 16 == row % 16 == 0 else 1
    return group // unit, unit, row, column


@triton.jit
def group_size(group: tensor, starts: tensor, groups: tensor, run: tensor, total: tensor) -> tensor:
    if starts is not None:
        size = tl.load(starts + group + 1) - tl.load(starts + group)
    else:
        first = tl.minimum(tl.maximum(total - group * run, 0), run)
        size = first + tl.minimum(tl.maximum(total - (group + groups) * run, 0), run)
    return size


@triton.jit
def rows_at(
    group: tensor,
    positions: tensor,
    inside: tensor,
    order: tensor,
    starts: tensor,
    groups: tensor,
    run: tensor,
    STACKED: tl.constexpr,
) -> tensor:
    """The rows of the tensor that lie at these positions within a group."""
    if STACKED:
        rows = positions
    elif order is not None:
        rows = tl.load(order + tl.load(starts + group) + positions, inside, 0)
    else:
        rows = tl.where(positions < run, group, group + groups - 1) * run + positions
    return rows


@triton.jit
def span(tile: tensor, SIZE: tl.constexpr) -> tensor:
    return tile.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def dot(a: tensor, b: tensor, sums: tensor, PRECISION: tl.constexpr) -> tensor:
    if PRECISION == "widened":  # The interpreter cannot multiply bfloat16.
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def rows_times_columns(
    x_rows: tensor,
    row_inside: tensor,
    x_column: tensor,
    weight_columns: tensor,
    column_inside: tensor,
    weight_input: tensor,
    input_scale: tensor,
    inputs: tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ONE_STEP: tl.constexpr,
) -> tensor:
    """One tile of (x * input_scale) @ weight.T, from pointers to its rows and columns."""
    sums = tl.zeros((x_rows.shape[0], weight_columns.shape[0]), tl.float32)
    # Triton removes a loop that it knows to have one step, and pipelines the caller's loop instead.
    for first in range(0, 1 if ONE_STEP else inputs, DEPTH):
        k = first + tl.arange(0, DEPTH)
        deep, k = k < inputs, k.to(tl.int64)
        a = tl.load(x_rows[:, None] + k[None, :] * x_column, row_inside[:, None] & deep[None, :], 0)
        b_at = weight_columns[None, :] + k[:, None] * weight_input
        b = tl.load(b_at, column_inside[None, :] & deep[:, None], 0)
        if input_scale is not None:
            scale = tl.load(input_scale + k, deep, 0).to(tl.float32)
            a = (a.to(tl.float32) * scale[None, :]).to(b.dtype)
        sums = dot(a, b, sums, PRECISION)
    return sums
