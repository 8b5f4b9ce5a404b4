"""Folds of stacked rows. Each program takes one tile of the result through the stacks.

The backward pass recomputes z a chunk at a time, writes its gradient, and leaves the two products
that follow to cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.spec import Gradients, Operands, Spec
from ..aten.chunked import Chunk, chunks, fill_stacked_gradients
from .launch import TILES, ceil_div, dot_options, expect, launch, vectors, weight_strides
from .rows import row_strides, rows_times_columns, span

# A chunk of the backward pass has few tiles, so its stacks are shared out among programs too.
_STACKS_A_PROGRAM = 8


@triton.jit(do_not_specialize=["x_group", "first_row", "rows", "first_strip", "strips"])
def _reduction(
    x: tensor, x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    weight: tensor, weight_group: tensor, weight_output: tensor, weight_input: tensor, bias: tensor,
    y: tensor, dy: tensor, dy_row: tensor, dy_column: tensor, dz: tensor,
    stacks: tensor, inputs: tensor, outputs: tensor, stacks_a_program: tensor,
    first_row: tensor, rows: tensor, first_strip: tensor, strips: tensor,
    LOGSUMEXP: tl.constexpr, SHARED: tl.constexpr, ONE_STEP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Fills y or, given dy, a chunk dz of (rows, stacks, strips * WIDTH).

    One kernel does both, so that the backward pass gets the forward's z bit for bit.
    """
    program, row_tiles = tl.program_id(0), tl.cdiv(rows, HEIGHT)
    positions, program = span(program % row_tiles, HEIGHT), program // row_tiles
    strip, first_stack = program % strips, (program // strips).to(tl.int64) * stacks_a_program
    results, columns = first_row + positions, span(first_strip + strip, WIDTH)
    row_inside, column_inside = positions < rows, columns < outputs
    inside = row_inside[:, None] & column_inside[None, :]
    y += results[:, None] * outputs + columns[None, :]

    if dy is None:
        largest = tl.full((HEIGHT, WIDTH), float("-inf"), tl.float32)
        sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    else:
        total = tl.load(y, inside, 0)
        total = tl.where(total == float("-inf"), 0, total)  # Then each term's gradient is zero.
        upstream = tl.load(dy + results[:, None] * dy_row + columns[None, :] * dy_column, inside, 0)
        dz_stack = strips.to(tl.int64) * WIDTH
        dz += positions[:, None] * stacks * dz_stack + span(strip, WIDTH)[None, :]

    for stack in range(first_stack, tl.minimum(first_stack + stacks_a_program, stacks)):
        z = rows_times_columns(
            x + stack * x_group * x_unit + results * x_row,
            row_inside,
            x_column,
            weight + (0 if SHARED else stack * weight_group) + columns * weight_output,
            column_inside,
            weight_input,
            None,
            inputs,
            DEPTH,
            PRECISION,
            ONE_STEP,
        )
        if bias is not None:
            z += tl.load(bias + stack * outputs + columns, column_inside, 0).to(tl.float32)[None, :]
        if dy is not None:
            tl.store(dz + stack * dz_stack, upstream * tl.exp(z - total), row_inside[:, None])
        elif LOGSUMEXP:  # The sums are relative to the largest term so far.
            leads = z > largest
            # The test for equality avoids inf - inf.
            ratio = tl.exp(tl.where(z == largest, 0, -tl.abs(z - largest)))
            sums = tl.where(leads, sums * ratio + 1, sums + ratio)
            largest = tl.where(leads, z, largest)
        else:
            sums += z

    if dy is None:
        tl.store(y, largest + tl.log(sums) if LOGSUMEXP else sums, inside)


def fold(spec: Spec, operands: Operands, y: Tensor) -> None:
    _launch(spec, operands, y, range(y.shape[0]), range(y.shape[1]))


def fold_backward(
    spec: Spec, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients
) -> None:
    x, (results, outputs) = operands.x, dy.shape
    expect(x, x, results, spec.groups, x.shape[-1])
    width = TILES["reduction", x.element_size()].width

    def z_gradient(chunk: Chunk) -> Tensor:
        if y is None:
            return chunk.gradient_of_sum(dy, x.dtype)
        rows, columns = range(results)[chunk.rows], range(outputs)[chunk.columns]
        dz = x.new_empty(len(rows), spec.groups, ceil_div(len(columns), width) * width)
        _launch(spec, operands, y, rows, columns, dy=dy, dz=dz)
        return dz[..., : len(columns)]

    fill_stacked_gradients(z_gradient, chunks(spec, operands, dy), operands, into)


def _launch(
    spec: Spec,
    operands: Operands,
    y: Tensor,
    rows: range,
    columns: range,
    dy: Tensor | None = None,
    dz: Tensor | None = None,
) -> None:
    x, weight, stacks = operands.x, operands.weight, spec.groups
    inputs, outputs, tile = x.shape[2], y.shape[1], TILES["reduction", x.element_size()]
    strips = ceil_div(len(columns), tile.width)
    stacks_a_program = stacks if dy is None else _STACKS_A_PROGRAM
    programs = ceil_div(len(rows), tile.height) * strips * ceil_div(stacks, stacks_a_program)
    launch(
        _reduction, programs, x,
        x, *row_strides(stacks, x, x),
        weight, *weight_strides(x, weight, stacks, outputs, inputs),
        vectors(x, operands.bias, stacks, outputs),
        y, dy, *((0, 0) if dy is None else dy.stride()), dz,
        stacks, inputs, outputs, stacks_a_program,
        rows.start, len(rows), columns.start // tile.width, strips,
        LOGSUMEXP=spec.epilogue.fold == "logsumexp", SHARED=weight.dim() == 2,
        ONE_STEP=inputs <= tile.depth, **dot_options(tile, x),
    )  # fmt: skip
