"""Folds of stacked rows, in kernels that store neither the product z nor its gradient.

The forward kernel takes a tile of the result through the stacks. Each backward kernel holds a tile
of one gradient, and streams the other operand past it. All three compute z in the same tiles and
steps, so that they agree bit for bit: the exponential would magnify any difference.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op import caches
from ..._op.spec import Gradients
from .launch import Launch, ceil_div, expect, launcher, vector_strides, weight_strides
from .rows import block_at, dot, row_strides, rows_times_columns, span
from .shares import add_up, room_for, share
from .tiles import PROGRAMS, Call, Tile

_BATCH_DEPENDENT = ["x_group", "rows", "parts", "bands"]
# If a tile's depth does not cover the inputs, z takes steps of this many.
_STEP = 32


@triton.jit(do_not_specialize=["x_group", "rows"])
def _fold(
    x: tensor, weight: tensor, bias: tensor, y: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor,
    rows: tensor, stacks: tensor, inputs: tensor, outputs: tensor,
    LOGSUMEXP: tl.constexpr, SHARED: tl.constexpr, ONE_STEP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program, row_tiles = tl.program_id(0), tl.cdiv(rows, HEIGHT)
    results, columns = span(program % row_tiles, HEIGHT), span(program // row_tiles, WIDTH)
    row_inside, column_inside = results < rows, columns < outputs
    largest = tl.full((HEIGHT, WIDTH), float("-inf"), tl.float32)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for stack in range(program.to(tl.int64) * 0, stacks):
        z = rows_times_columns(
            x + stack * x_group * x_unit + results * x_row, row_inside, x_column,
            weight + (0 if SHARED else stack * weight_group) + columns * weight_output,
            column_inside, weight_input, None, 0, inputs, STEP, PRECISION, ONE_STEP,
        )  # fmt: skip
        if bias is not None:
            at = bias + stack * bias_group + columns * bias_output
            z += tl.load(at, column_inside, 0).to(tl.float32)[None, :]
        if LOGSUMEXP:  # The sums are relative to the largest term so far.
            leads = z > largest
            # The test for equality avoids inf - inf.
            ratio = tl.exp(tl.where(z == largest, 0, -tl.abs(z - largest)))
            sums = tl.where(leads, sums * ratio + 1, sums + ratio)
            largest = tl.where(leads, z, largest)
        else:
            sums += z
    at = y + results[:, None] * outputs + columns[None, :]
    inside = row_inside[:, None] & column_inside[None, :]
    tl.store(at, largest + tl.log(sums) if LOGSUMEXP else sums, inside)


@triton.jit
def _z_gradient(
    a: tensor, b: tensor, x_rows: tensor, x_column: tensor,
    weight_columns: tensor, weight_input: tensor, bias_columns: tensor,
    y: tensor, dy: tensor, dy_row: tensor, dy_column: tensor,
    results: tensor, row_inside: tensor, columns: tensor, inputs: tensor, outputs: tensor,
    ONE_STEP: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> tensor:  # fmt: skip
    """A tile of it. With one step, a and b are the loaded tiles of x and the weight."""
    column_inside = columns < outputs
    dz = block_at(dy + results * dy_row, row_inside, columns * dy_column, column_inside)
    dz = dz.to(tl.float32)
    if y is not None:
        if ONE_STEP:
            z = dot(a, tl.trans(b), tl.zeros(dz.shape, tl.float32), PRECISION)
        else:
            z = rows_times_columns(
                x_rows, row_inside, x_column, weight_columns, column_inside, weight_input,
                None, 0, inputs, STEP, PRECISION, False,
            )  # fmt: skip
        if bias_columns is not None:
            z += tl.load(bias_columns, column_inside, 0).to(tl.float32)[None, :]
        total = block_at(y + results * outputs, row_inside, columns, column_inside)
        # Where every term is -inf, each gets a gradient of zero.
        dz *= tl.exp(z - tl.where(total == float("-inf"), 0, total))
        dz = tl.where(row_inside[:, None] & column_inside[None, :], dz, 0)
    return dz


@triton.jit(do_not_specialize=_BATCH_DEPENDENT)
def _x_gradient(
    x: tensor, weight: tensor, bias: tensor, y: tensor, dy: tensor, dx: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor, dy_row: tensor, dy_column: tensor,
    rows: tensor, groups: tensor, terms: tensor, inputs: tensor, outputs: tensor, parts: tensor,
    ONE_STEP: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some rows of one group, some of their inputs, and a part of the outputs."""
    program, strips, row_tiles = tl.program_id(0), tl.cdiv(inputs, DEPTH), tl.cdiv(rows, HEIGHT)
    k, program = span(0 * program if ONE_STEP else program % strips, DEPTH), program // strips
    group, program = (program % groups).to(tl.int64), program // groups
    positions, part = span(program % row_tiles, HEIGHT), (program // row_tiles).to(tl.int64)
    row_inside, deep = positions < rows, k < inputs
    x_rows = x + group * x_group * x_unit + positions * x_row
    a = block_at(x_rows, row_inside, k * x_column, deep)
    sums = tl.zeros((HEIGHT, DEPTH), tl.float32)
    begin, end = share(part, parts, tl.cdiv(outputs, WIDTH))
    for tile in range(begin, end):
        columns = tile * WIDTH + tl.arange(0, WIDTH).to(tl.int64)
        weight_columns = weight + group * weight_group + columns * weight_output
        b = block_at(weight_columns, columns < outputs, k * weight_input, deep)
        dz = _z_gradient(
            a, b, x_rows, x_column, weight_columns, weight_input,
            None if bias is None else bias + group * bias_group + columns * bias_output,
            y, dy, dy_row, dy_column, positions // terms, row_inside, columns, inputs, outputs,
            ONE_STEP, STEP, PRECISION,
        )  # fmt: skip
        sums = dot(dz.to(b.dtype), b, sums, PRECISION)
    at = dx + (((part * rows + positions) * groups + group) * inputs)[:, None] + k[None, :]
    tl.store(at, sums, row_inside[:, None] & deep[None, :])


@triton.jit(do_not_specialize=_BATCH_DEPENDENT)
def _weight_gradient(
    x: tensor, weight: tensor, bias: tensor, y: tensor, dy: tensor, dweight: tensor, dbias: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor, dy_row: tensor, dy_column: tensor,
    rows: tensor, groups: tensor, terms: tensor, inputs: tensor, outputs: tensor,
    parts: tensor, bands: tensor,
    ONE_STEP: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a tile of one weight, a band of the groups that use it, and some rows."""
    program, column_tiles = tl.program_id(0), tl.cdiv(outputs, WIDTH)
    strips = 1 if ONE_STEP or dweight is None else tl.cdiv(inputs, DEPTH)
    strip, program = program % strips, program // strips
    band, program = (program % bands).to(tl.int64), program // bands
    columns, part = span(program % column_tiles, WIDTH), (program // column_tiles).to(tl.int64)
    k = span(strip, DEPTH)
    column_inside, deep = columns < outputs, k < inputs
    weight_columns = weight + band * weight_group + columns * weight_output
    b = block_at(weight_columns, column_inside, k * weight_input, deep)
    sums = tl.zeros((WIDTH, DEPTH), tl.float32)
    first_group, end_group = share(band, bands, groups)
    begin, end = share(part, parts, tl.cdiv(rows, HEIGHT))
    for group in range(first_group, end_group):
        bias_sums = tl.zeros((WIDTH,), tl.float32)
        for tile in range(begin, end):
            positions = tile * HEIGHT + tl.arange(0, HEIGHT).to(tl.int64)
            row_inside = positions < rows
            x_rows = x + group * x_group * x_unit + positions * x_row
            a = block_at(x_rows, row_inside, k * x_column, deep)
            # Dividing takes many instructions, and far more in 64 bits.
            results = (positions.to(rows.dtype) // terms).to(tl.int64)
            dz = _z_gradient(
                a, b, x_rows, x_column, weight_columns, weight_input,
                None if bias is None else bias + group * bias_group + columns * bias_output,
                y, dy, dy_row, dy_column, results, row_inside, columns, inputs, outputs,
                ONE_STEP, STEP, PRECISION,
            )  # fmt: skip
            if dweight is not None:
                sums = dot(tl.trans(dz.to(a.dtype)), a, sums, PRECISION)
            if dbias is not None:
                bias_sums += tl.sum(dz, 0)
        if dbias is not None:
            at = dbias + (part * groups + group) * outputs + columns
            tl.store(at, bias_sums, column_inside & (strip == 0))
    if dweight is not None:
        target = dweight + (((part * bands + band) * outputs + columns) * inputs)[:, None]
        tl.store(target + k[None, :], sums, column_inside[:, None] & deep[None, :])


def _tile(call: Call, inputs: int) -> tuple[Tile, int]:
    """The tile, and how many inputs each step of z takes."""
    tile = call[1].tile("head")
    if inputs > tile.depth:
        return tile, _STEP
    depth = max(triton.next_power_of_2(inputs), 16)
    return tile._replace(depth=depth), depth


def _parameter_strides(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int
) -> tuple[int, ...]:
    stacks = call[0].groups
    expect(x, x, len(x), stacks, x.shape[2])
    by_weight = weight_strides(x, weight, stacks, outputs, x.shape[2])
    return *by_weight, *vector_strides(x, bias, stacks, outputs)


@launcher(_fold)
def fold(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> Launch:
    (spec, target), (rows, outputs), inputs = call, y.shape, x.shape[2]
    tile, step = _tile(call, inputs)
    numbers = (
        *row_strides(spec.groups, y, x), *_parameter_strides(call, x, weight, bias, outputs),
        rows, spec.groups, inputs, outputs,
        spec.epilogue.fold == "logsumexp", weight.dim() == 2, inputs <= tile.depth,
        tile.height, tile.width, step, target.dot_precision,
    )  # fmt: skip
    programs = ceil_div(rows, tile.height) * ceil_div(outputs, tile.width)
    return Launch(programs, numbers, tile.warps, tile.stages)


class _Cut(NamedTuple):
    """How the backward pass shares out its work."""

    # Where the stacks have no parameter of their own, all their rows form one group. A tile then
    # has `terms` rows for each row of y, and so reads less of y.
    groups: int
    terms: int
    output_parts: int
    bands: int
    row_parts: int


@caches.bounded
def _cut(
    call: Call, shape: tuple[int, ...], outputs: int, is_shared: bool, is_one_group: bool
) -> _Cut:
    (rows, stacks, inputs), (tile, _) = shape, _tile(call, shape[2])
    groups, terms = (1, stacks) if is_one_group else (stacks, 1)
    row_tiles, column_tiles = ceil_div(rows * terms, tile.height), ceil_div(outputs, tile.width)
    strips = ceil_div(inputs, tile.depth)
    output_parts = min(ceil_div(PROGRAMS, groups * row_tiles * strips), column_tiles)
    bands = min(groups, ceil_div(PROGRAMS, column_tiles * strips)) if is_shared else groups
    row_parts = min(ceil_div(PROGRAMS, bands * column_tiles * strips), row_tiles)
    return _Cut(groups, terms, output_parts, bands, row_parts)


def _backward_launch(
    call: Call, cut: _Cut, programs: int, tensors: tuple[Tensor, ...], *counts: int
) -> Launch:
    x, weight, bias, y, dy = tensors
    (rows, stacks, inputs), outputs = x.shape, dy.shape[1]
    expect(dy, y, rows, outputs)
    tile, step = _tile(call, inputs)
    group, unit, row, column = row_strides(stacks, dy, x)
    numbers = (
        group, unit, x.stride(1) if cut.terms > 1 else row, column,
        *_parameter_strides(call, x, weight, bias, outputs), *dy.stride(),
        rows * cut.terms, cut.groups, cut.terms, inputs, outputs, *counts,
        inputs <= tile.depth, tile.height, tile.width, tile.depth, step, call[1].dot_precision,
    )  # fmt: skip
    return Launch(programs, numbers, tile.warps, tile.stages)


@launcher(_x_gradient)
def _launch_for_x(setting: tuple[Call, _Cut], *tensors: Tensor) -> Launch:
    (call, cut), (rows, _, inputs) = setting, tensors[0].shape
    tile, _ = _tile(call, inputs)
    tiles = cut.groups * ceil_div(rows * cut.terms, tile.height) * ceil_div(inputs, tile.depth)
    return _backward_launch(call, cut, tiles * cut.output_parts, tensors[:5], cut.output_parts)


@launcher(_weight_gradient)
def _launch_for_weight(setting: tuple[Call, _Cut], *tensors: Tensor) -> Launch:
    (call, cut), (outputs, inputs) = setting, tensors[1].shape[-2:]
    tile, _ = _tile(call, inputs)
    strips = 1 if tensors[5] is None else ceil_div(inputs, tile.depth)
    programs = strips * cut.bands * ceil_div(outputs, tile.width) * cut.row_parts
    return _backward_launch(call, cut, programs, tensors[:5], cut.row_parts, cut.bands)


def backward(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    y: Tensor | None,
    dy: Tensor,
    into: Gradients,
) -> None:
    """The gradients are contiguous. Without y, the fold was a sum."""
    expect(x, into.x, *x.shape)
    expect(x, into.weight, *weight.shape)
    expect(x, into.bias, call[0].groups, dy.shape[1])
    is_shared = weight.dim() == 2
    is_one_group = is_shared and bias is None and x.stride(0) == x.shape[1] * x.stride(1)
    cut = _cut(call, x.shape, dy.shape[1], is_shared, is_one_group)
    dx, dbias = room_for(into.x, cut.output_parts), room_for(into.bias, cut.row_parts)
    dweight = room_for(into.weight, cut.row_parts * (cut.bands if is_shared else 1))
    if dx is not None:
        _launch_for_x((call, cut), x, weight, bias, y, dy, dx)
    if dweight is not None or dbias is not None:
        _launch_for_weight((call, cut), x, weight, bias, y, dy, dweight, dbias)
    add_up((into.x, dx), (into.weight, dweight), (into.bias, dbias))
