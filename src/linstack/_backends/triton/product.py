"""The product. Each program takes some rows of one group to some outputs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Launch, ceil_div, launcher, vector_strides, weight_strides
from .rows import (
    BATCH_DEPENDENT,
    group_size,
    grouping_of,
    row_strides,
    rows_at,
    rows_times_columns,
    span,
)
from .tiles import Job


@triton.jit
def _routed_tile(
    tile: tensor, starts: tensor, groups: tensor, HEIGHT: tl.constexpr
) -> tuple[tensor, tensor]:
    """The group of a tile, and the tile's number within it.

    The tiles of group g begin at starts[g] // HEIGHT + g, which leaves room for all of them. So the
    host can size the grid without knowing the groups' sizes.
    """
    low, high = tile * 0, tile * 0 + groups
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(starts + middle) // HEIGHT + middle <= tile
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low, tile - tl.load(starts + low) // HEIGHT - low


@triton.jit(do_not_specialize=[*BATCH_DEPENDENT, "tiles_a_group"])
def _product(
    x: tensor, y: tensor, weight: tensor, r: tensor, s: tensor, bias: tensor,
    order: tensor, starts: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    r_group: tensor, r_input: tensor, s_group: tensor, s_output: tensor,
    bias_group: tensor, bias_output: tensor, groups: tensor, run: tensor, total: tensor,
    inputs: tensor, outputs: tensor, tiles_a_group: tensor,
    STACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    strips = tl.cdiv(outputs, WIDTH)
    program = tl.program_id(0).to(tl.int64)
    tile, columns = program // strips, span(program % strips, WIDTH)
    if starts is not None:
        group, tile = _routed_tile(tile, starts, groups, HEIGHT)
    else:
        group, tile = tile // tiles_a_group, tile % tiles_a_group
    size = group_size(group, starts, groups, run, total)
    if tile * HEIGHT < size:
        positions = span(tile, HEIGHT)
        row_inside, column_inside = positions < size, columns < outputs
        rows = rows_at(group, positions, row_inside, order, starts, groups, run, STACKED)
        z = rows_times_columns(
            x + group * x_group * x_unit + rows * x_row,
            row_inside,
            x_column,
            weight + group * weight_group + columns * weight_output,
            column_inside,
            weight_input,
            None if r is None else r + group * r_group,
            r_input,
            inputs,
            DEPTH,
            PRECISION,
        )
        if s is not None:
            scale = tl.load(s + group * s_group + columns * s_output, column_inside)
            z *= scale.to(tl.float32)[None, :]
        if bias is not None:
            shift = tl.load(bias + group * bias_group + columns * bias_output, column_inside)
            z += shift.to(tl.float32)[None, :]
        at = y + group * y_group * y_unit + rows[:, None] * y_row + columns[None, :] * y_column
        tl.store(at, z, row_inside[:, None] & column_inside[None, :])


@launcher(_product)
def product(call: Job, x: Tensor, y: Tensor, weight: Tensor, *rest: Tensor | None) -> Launch:
    (op, target), (r, s, bias, _, _) = call, rest
    inputs, outputs = x.shape[-1], y.shape[-1]
    tile = target.tile("product", inputs % 16 == outputs % 16 == 0)
    groups, run, total = grouping_of(op, len(x))
    tiles_a_group = ceil_div(run + min(max(total - groups * run, 0), run), tile.height)
    tiles = total // tile.height + groups if op.layout == "routed" else groups * tiles_a_group
    numbers = (
        *row_strides(groups, x, x), *row_strides(groups, x, y),
        *weight_strides(x, weight, groups, outputs, inputs), *vector_strides(x, r, groups, inputs),
        *vector_strides(x, s, groups, outputs), *vector_strides(x, bias, groups, outputs),
        groups, run, total, inputs, outputs, tiles_a_group,
        op.layout == "stacked", tile.height, tile.width, tile.depth, target.dot_precision,
    )  # fmt: skip
    return Launch(tiles * ceil_div(outputs, tile.width), numbers, tile.warps, tile.stages)
