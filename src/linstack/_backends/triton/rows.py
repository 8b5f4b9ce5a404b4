"""How kernels find the rows of a group, in each layout of `Groups`, and multiply them."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._groups import Groups

# Triton compiles anew when an integer argument becomes 1 or a multiple of 16. These follow the
# batch size, so they are exempt.
BATCH_DEPENDENT = ["run", "total", "x_group", "y_group"]


def layout(groups: Groups, x: Tensor) -> tuple[Any, ...]:
    """The arguments order, starts, groups, run and total. Stacked rows are one run a group."""
    if x.dim() == 3:
        return None, None, groups.size, x.shape[0], x.shape[0] * groups.size
    return groups.order, groups.starts, groups.size, groups.run, x.shape[0]


def row_strides(groups: Groups, x: Tensor, rows: Tensor) -> tuple[int, int, int, int]:
    """From group to group, as a count and its unit; from row to row; from column to column.

    The unit tells Triton that the stride is aligned, though the count is exempt.
    """
    if rows.shape[0] != x.shape[0] or (rows.dim() == 3 and rows.shape[1] not in (1, groups.size)):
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
    if PRECISION == "widened":  # the interpreter cannot multiply bfloat16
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
    # A loop of one known step vanishes, and Triton then pipelines the caller's loop instead.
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
