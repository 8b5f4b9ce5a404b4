"""The product. Each program takes some rows of one group to some outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.spec import Operands, Spec
from .launch import TILES, ceil_div, dot_options, launch, vectors, weight_strides
from .rows import (
    BATCH_DEPENDENT,
    group_size,
    grouping_of,
    row_strides,
    rows_at,
    rows_times_columns,
    span,
)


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
    x: tensor, x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    y: tensor, y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    weight: tensor, weight_group: tensor, weight_output: tensor, weight_input: tensor,
    input_scale: tensor, output_scale: tensor, bias: tensor,
    order: tensor, starts: tensor, groups: tensor, run: tensor, total: tensor,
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
            None if input_scale is None else input_scale + group * inputs,
            inputs,
            DEPTH,
            PRECISION,
            False,
        )
        vector = group * outputs + columns
        if output_scale is not None:
            z *= tl.load(output_scale + vector, column_inside).to(tl.float32)[None, :]
        if bias is not None:
            z += tl.load(bias + vector, column_inside).to(tl.float32)[None, :]
        at = y + group * y_group * y_unit + rows[:, None] * y_row + columns[None, :] * y_column
        tl.store(at, z, row_inside[:, None] & column_inside[None, :])


def product(spec: Spec, operands: Operands, y: Tensor) -> None:
    """If y has one stack where there are several groups, it gets their sum."""
    x, weight, r, s, bias, _ = operands
    groups, inputs, outputs = spec.groups, x.shape[-1], y.shape[-1]
    if spec.layout == "stacked" and y.shape[1] < groups:
        each = y.new_empty(y.shape[0], groups, outputs)
        product(spec, operands, each)
        torch.sum(each, 1, keepdim=True, out=y)
        return

    tile, grouping = TILES["product", x.element_size()], grouping_of(spec, operands)
    second_run = min(max(grouping.total - groups * grouping.run, 0), grouping.run)
    tiles_a_group = ceil_div(grouping.run + second_run, tile.height)
    is_routed = spec.layout == "routed"
    tiles = grouping.total // tile.height + groups if is_routed else groups * tiles_a_group
    launch(
        _product, tiles * ceil_div(outputs, tile.width), x,
        x, *row_strides(groups, x, x),
        y, *row_strides(groups, x, y),
        weight, *weight_strides(x, weight, groups, outputs, inputs),
        vectors(x, r, groups, inputs),
        vectors(x, s, groups, outputs),
        vectors(x, bias, groups, outputs),
        *grouping, inputs, outputs, tiles_a_group,
        STACKED=spec.layout == "stacked", **dot_options(tile, x),
    )  # fmt: skip
