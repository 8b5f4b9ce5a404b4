"""Reductions of stacked rows, in kernels that store neither the product z nor its gradient.

The forward kernel takes a tile of the result through the stacks. Each backward kernel holds a tile
of one gradient, and streams the other operand past it. All three add up z in the same steps, so
that they agree bit for bit: the exponential would magnify any difference.

What a kernel holds is the left operand of its products, which lets their results stay in registers.
So two of the three compute the transpose of z.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.memo import bounded
from ..operands import Gradients, Operands
from .launch import Launch, ceil_div, expect, launcher, vector_strides, weight_strides
from .rows import block_at, dot, row_strides, rows_times_columns, span
from .shares import add_up, room_for, share
from .tiles import PROGRAMS, Job, Target, Tile

_BATCH_DEPENDENT = ["x_group", "rows", "parts", "bands"]
# If a tile's depth does not cover the inputs, z takes steps of this many.
_STEP = 32
_MOST_OUTPUTS = (1 << 31) - (1 << 10)  # The kernels count them in 32 bits.


@triton.jit(do_not_specialize=["x_group", "rows"])
def _reduce(
    x: tensor, weight: tensor, bias: tensor, y: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor, inputs: tensor, output_units: tensor,
    rows: tensor, stacks: tensor, LOGSUMEXP: tl.constexpr, SHARED: tl.constexpr,
    UNIT: tl.constexpr, ONE_STEP: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    outputs = output_units * UNIT
    program, row_tiles = tl.program_id(0), tl.cdiv(rows, WIDTH)
    results, columns = span(program % row_tiles, WIDTH), span(program // row_tiles, HEIGHT)
    row_inside, column_inside = results < rows, columns < outputs
    largest = tl.full((HEIGHT, WIDTH), float("-inf"), tl.float32)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for stack in range(program.to(tl.int64) * 0, stacks):
        z = rows_times_columns(
            weight + (0 if SHARED else stack * weight_group) + columns * weight_output,
            column_inside, weight_input,
            x + stack * x_group * x_unit + results * x_row, row_inside, x_column,
            None, 0, inputs, STEP, PRECISION, ONE_STEP, SWAPPED=True,
        )  # fmt: skip
        if bias is not None:
            at = bias + stack * bias_group + columns * bias_output
            z += tl.load(at, column_inside, 0).to(tl.float32)[:, None]
        if LOGSUMEXP:  # The sums are relative to the largest term so far.
            leads = z > largest
            # The test for equality avoids inf - inf.
            ratio = tl.exp(tl.where(z == largest, 0, -tl.abs(z - largest)))
            sums = tl.where(leads, sums * ratio + 1, sums + ratio)
            largest = tl.where(leads, z, largest)
        else:
            sums += z
    at = y + results[None, :] * outputs + columns[:, None]
    inside = row_inside[None, :] & column_inside[:, None]
    tl.store(at, largest + tl.log(sums) if LOGSUMEXP else sums, inside)


@triton.jit
def _product_again(
    a: tensor, a_rows: tensor, a_inside: tensor, a_input: tensor,
    b: tensor, b_rows: tensor, b_inside: tensor, b_input: tensor, inputs: tensor,
    ONE_STEP: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr, SWAPPED: tl.constexpr,
) -> tensor:  # fmt: skip
    """A tile of a @ b.T. With one step, the tiles that the caller has loaded are the whole rows."""
    if ONE_STEP:
        z = dot(a, tl.trans(b), tl.zeros((a.shape[0], b.shape[0]), tl.float32), PRECISION, SWAPPED)
    else:
        z = rows_times_columns(
            a_rows, a_inside, a_input, b_rows, b_inside, b_input,
            None, 0, inputs, STEP, PRECISION, False, SWAPPED,
        )  # fmt: skip
    return z


@triton.jit
def _totals(y: tensor, inside: tensor) -> tensor:
    """Where every term is -inf, a total of 0 gives each a gradient of zero."""
    totals = tl.load(y, inside, 0)
    return tl.where(totals == float("-inf"), 0, totals)


@triton.jit(do_not_specialize=_BATCH_DEPENDENT)
def _x_gradient(
    x: tensor, weight: tensor, bias: tensor, y: tensor, dy: tensor, dx: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor, inputs: tensor, output_units: tensor,
    rows: tensor, groups: tensor, terms: tensor, parts: tensor,
    UNIT: tl.constexpr, ONE_STEP: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some rows of one group, some of their inputs, and a part of the outputs."""
    outputs = output_units * UNIT
    program, strips, row_tiles = tl.program_id(0), tl.cdiv(inputs, DEPTH), tl.cdiv(rows, HEIGHT)
    k, program = span(0 * program if ONE_STEP else program % strips, DEPTH), program // strips
    group, program = (program % groups).to(tl.int64), program // groups
    positions, part = span(program % row_tiles, HEIGHT), (program // row_tiles).to(tl.int64)
    y_rows, row_inside, deep = (positions // terms * outputs)[:, None], positions < rows, k < inputs
    x_rows = x + group * x_group * x_unit + positions * x_row
    a = block_at(x_rows, row_inside, k * x_column, deep)
    sums = tl.zeros((HEIGHT, DEPTH), tl.float32)
    begin, end = share(part, parts, tl.cdiv(outputs, WIDTH))
    for tile in range(begin.to(tl.int32), end.to(tl.int32)):
        columns = tile * WIDTH + tl.arange(0, WIDTH)
        column_inside, columns = columns < outputs, columns.to(tl.int64)
        inside = row_inside[:, None] & column_inside[None, :]
        weight_columns = weight + group * weight_group + columns * weight_output
        b = block_at(weight_columns, column_inside, k * weight_input, deep)
        dz = tl.load(dy + y_rows + columns[None, :], inside, 0).to(tl.float32)
        if y is not None:
            z = _product_again(
                a, x_rows, row_inside, x_column, b, weight_columns, column_inside, weight_input,
                inputs, ONE_STEP, STEP, PRECISION, False,
            )  # fmt: skip
            if bias is not None:
                at = bias + group * bias_group + columns * bias_output
                z += tl.load(at, column_inside, 0).to(tl.float32)[None, :]
            dz = tl.where(
                inside, dz * tl.exp(z - _totals(y + y_rows + columns[None, :], inside)), 0
            )
        sums = dot(dz.to(b.dtype), b, sums, PRECISION)
    target = dx + (((part * rows + positions) * groups + group) * inputs)[:, None] + k[None, :]
    tl.store(target, sums, row_inside[:, None] & deep[None, :])


@triton.jit(do_not_specialize=_BATCH_DEPENDENT)
def _weight_gradient(
    x: tensor, weight: tensor, bias: tensor, y: tensor, dy: tensor, dweight: tensor, dbias: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight_group: tensor, weight_output: tensor, weight_input: tensor,
    bias_group: tensor, bias_output: tensor, inputs: tensor, output_units: tensor,
    rows: tensor, stacks: tensor, bands: tensor, parts: tensor, ONE_STACK: tl.constexpr,
    UNIT: tl.constexpr, ONE_STEP: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a tile of one weight, a band of the stacks that use it, and some rows.

    It can sum the bias gradient only if each band is `ONE_STACK`.
    """
    outputs = output_units * UNIT
    program, column_tiles = tl.program_id(0), tl.cdiv(outputs, HEIGHT)
    strips = 1 if ONE_STEP or dweight is None else tl.cdiv(inputs, DEPTH)
    strip, program = program % strips, program // strips
    band, program = (program % bands).to(tl.int64), program // bands
    columns, part = span(program % column_tiles, HEIGHT), (program // column_tiles).to(tl.int64)
    k = span(strip, DEPTH)
    column_inside, deep = columns < outputs, k < inputs
    weight_columns = weight + band * weight_group + columns * weight_output
    a = block_at(weight_columns, column_inside, k * weight_input, deep)
    sums, bias_sums = tl.zeros((HEIGHT, DEPTH), tl.float32), tl.zeros((HEIGHT,), tl.float32)
    first_stack, end_stack = share(band, bands, stacks)
    begin, end = share(part, parts, tl.cdiv(rows, WIDTH))
    for tile in range(begin.to(rows.dtype), end.to(rows.dtype)):
        results = tile * WIDTH + tl.arange(0, WIDTH)
        row_inside, results = results < rows, results.to(tl.int64)
        inside = column_inside[:, None] & row_inside[None, :]
        offsets = (results * outputs)[None, :] + columns[:, None]
        upstream = tl.load(dy + offsets, inside, 0).to(tl.float32)
        if y is not None:
            totals = _totals(y + offsets, inside)
        # Triton removes a loop that it knows to have one step, and pipelines the outer one instead.
        for later in range(0, 1 if ONE_STACK else (end_stack - first_stack).to(tl.int32)):
            stack, dz = first_stack + later, upstream
            x_rows = x + stack * x_group * x_unit + results * x_row
            b = block_at(x_rows, row_inside, k * x_column, deep)
            if y is not None:
                z = _product_again(
                    a, weight_columns, column_inside, weight_input, b, x_rows, row_inside, x_column,
                    inputs, ONE_STEP, STEP, PRECISION, True,
                )  # fmt: skip
                if bias is not None:
                    at = bias + stack * bias_group + columns * bias_output
                    z += tl.load(at, column_inside, 0).to(tl.float32)[:, None]
                dz = tl.where(row_inside[None, :], dz * tl.exp(z - totals), 0)
            if dweight is not None:
                sums = dot(dz.to(b.dtype), b, sums, PRECISION)
            if dbias is not None:
                bias_sums += tl.sum(dz, 1)
    places = (part * bands + band) * outputs + columns
    if dbias is not None:
        # Triton 3.9's interpreter cannot make a mask of a comparison of scalars.
        tl.store(dbias + places, bias_sums, columns < tl.where(strip == 0, outputs, 0))
    if dweight is not None:
        target = dweight + (places * inputs)[:, None] + k[None, :]
        tl.store(target, sums, column_inside[:, None] & deep[None, :])


class Sizes(NamedTuple):
    """How the three kernels cut their work."""

    forward: Tile
    backward: Tile
    # These are the kernels' UNIT, ONE_STEP, STEP and PRECISION. Triton sees that a size is aligned
    # only if it is a multiple of 16, so we tell it of any smaller unit of the outputs.
    constants: tuple[int, bool, int, str]
    strips: int


@bounded
def sizes_for(target: Target, outputs: int, inputs: int) -> Sizes:
    if outputs > _MOST_OUTPUTS:
        raise RuntimeError(
            f"expected at most {_MOST_OUTPUTS} outputs in a reduction, got {outputs}"
        )
    is_aligned = inputs % 16 == outputs % 4 == 0
    tile, step = target.tile("head", is_aligned), _STEP
    if is_one_step := inputs <= tile.depth:
        step = max(triton.next_power_of_2(inputs), 16)
        tile = tile._replace(depth=step)
    constants = math.gcd(outputs, 8), is_one_step, step, target.dot_precision
    return Sizes(target.tile("reduce", is_aligned), tile, constants, ceil_div(inputs, tile.depth))


def _described(
    call: Job, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor
) -> tuple[Sizes, list[int]]:
    """With them come the arguments that all three kernels take after their tensors."""
    stacks, (rows, outputs), inputs = call[0].groups, y.shape, x.shape[2]
    expect(x, x, rows, stacks, inputs)
    sizes = sizes_for(call[1], outputs, inputs)
    return sizes, [
        *row_strides(stacks, y, x), *weight_strides(x, weight, stacks, outputs, inputs),
        *vector_strides(x, bias, stacks, outputs), inputs, outputs // sizes.constants[0],
    ]  # fmt: skip


@launcher(_reduce)
def forward(call: Job, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> Launch:
    (sizes, common), op, (rows, outputs) = _described(call, x, weight, bias, y), call[0], y.shape
    tile, flags = sizes.forward, (op.reduce == "logsumexp", weight.dim() == 2)
    numbers = *common, rows, op.groups, *flags, *sizes.constants, tile.height, tile.width
    programs = ceil_div(rows, tile.width) * ceil_div(outputs, tile.height)
    return Launch(programs, numbers, tile.warps, tile.stages)


class _Cut(NamedTuple):
    """How many programs share each tile of a gradient, so that there are enough to fill a GPU."""

    output_parts: int  # For x.
    bands: int  # For the weight, as are the next.
    row_parts: int


@bounded
def _cut(target: Target, shape: tuple[int, ...], outputs: int, is_shared: bool) -> _Cut:
    rows, stacks, inputs = shape
    _, tile, _, strips = sizes_for(target, outputs, inputs)
    x_tiles = ceil_div(rows * stacks, tile.height) * strips
    weight_tiles = ceil_div(outputs, tile.height) * strips
    output_parts = min(ceil_div(PROGRAMS, x_tiles), ceil_div(outputs, tile.width))
    row_tiles = ceil_div(rows, tile.width)
    row_parts = min(ceil_div(PROGRAMS, weight_tiles * (1 if is_shared else stacks)), row_tiles)
    bands = min(ceil_div(PROGRAMS, weight_tiles * row_parts), stacks) if is_shared else stacks
    return _Cut(output_parts, bands, row_parts)


@launcher(_x_gradient)
def _for_x(
    setting: tuple[Job, int], x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tensor
) -> Launch:
    (call, parts), (y, dy, _), (rows, groups, _) = setting, rest, x.shape
    (sizes, common), terms = _described(call, x, weight, bias, dy), 1
    expect(dy, y, *dy.shape)
    # Where the stacks have no parameter of their own, all their rows can form one group. A tile
    # then has `terms` rows for each row of y, and so reads less of y.
    if weight.dim() == 2 and bias is None and x.stride(0) == groups * x.stride(1):
        rows, groups, terms, common[2] = rows * groups, 1, groups, x.stride(1)
    tile = sizes.backward
    programs = groups * ceil_div(rows, tile.height) * sizes.strips * parts
    numbers = *common, rows, groups, terms, parts, *sizes.constants, *tile[:3]
    return Launch(programs, numbers, tile.warps, tile.stages)


@launcher(_weight_gradient)
def _for_weight(
    setting: tuple[Job, int, int], x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tensor
) -> Launch:
    (call, bands, parts), (y, dy, dweight, _), (rows, stacks, _) = setting, rest, x.shape
    sizes, common = _described(call, x, weight, bias, dy)
    expect(dy, y, *dy.shape)
    tile, strips = sizes.backward, 1 if dweight is None else sizes.strips
    programs = strips * bands * ceil_div(dy.shape[1], tile.height) * parts
    is_one_stack = weight.dim() == 3 or dweight is None
    numbers = *common, rows, stacks, bands, parts, is_one_stack, *sizes.constants, *tile[:3]
    return Launch(programs, numbers, tile.warps, tile.stages)


def backward(call: Job, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients) -> None:
    """The gradients are contiguous. Without y, the reduction was a sum."""
    (x, weight, _, _, bias, _), stacks, outputs = operands, call[0].groups, dy.shape[1]
    expect(x, into.x, *x.shape)
    expect(x, into.weight, *weight.shape)
    expect(x, into.bias, stacks, outputs)
    tensors, is_shared = (x, weight, bias, y, dy.contiguous()), weight.dim() == 2
    output_parts, bands, row_parts = _cut(call[1], x.shape, outputs, is_shared)
    dx = room_for(into.x, output_parts)
    dweight = room_for(into.weight, row_parts * (bands if is_shared else 1))
    dbias = into.bias if is_shared else room_for(into.bias, row_parts)
    if dx is not None:
        _for_x((call, output_parts), *tensors, dx)
    if is_shared and dweight is not None:
        _for_weight((call, bands, row_parts), *tensors, dweight, None)
    if is_shared and dbias is not None:
        _for_weight((call, stacks, 1), *tensors, None, dbias)
    if not is_shared and (dweight is not None or dbias is not None):
        _for_weight((call, stacks, row_parts), *tensors, dweight, dbias)
    add_up((into.x, dx), (into.weight, dweight), (into.bias, dbias))
