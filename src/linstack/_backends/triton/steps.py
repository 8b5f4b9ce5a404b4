"""The steps between two products of a chain, as one kernel for each pass.

A program takes a slice of the rows of one group through all the steps, a block at a time. The
backward kernel repeats the steps, and so needs only their input.

Triton 3.6 cannot take the length of a tuple that holds None, so the steps are counted by `numbers`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.description import Step
from .equations import activation, is_kept
from .launch import Launch, ceil_div, expect, launcher
from .rows import block_at, row_strides, span
from .shares import share

_BLOCK = 1024  # A thread then holds few enough values of each step to keep them in registers.
_WIDEST_STRIP = 256
_BATCH_DEPENDENT = ["x_group", "y_group", "dy_group", "rows", "slices"]


class Stretch(NamedTuple):
    """Some neighbouring steps of a chain, and how their rows are cut."""

    steps: tuple[Step, ...]
    in_blocks: bool  # Whether the groups are blocks of the user's rows, which numbers the rows.
    groups: int
    slices: int


@triton.jit
def _vector(
    vectors: tensor, strides: tl.tuple, group: tensor, columns: tensor, column_inside: tensor
) -> tensor:
    at = vectors + group * strides[0] + columns * strides[1]
    return tl.load(at, column_inside, 0).to(tl.float32)[None, :]


@triton.jit
def _step(
    x: tensor, given: tensor, strides: tl.tuple, number: tensor, threshold: tensor,
    group: tensor, row_numbers: tensor, columns: tensor, width: tensor,
    KIND: tl.constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """The step's result, and its slope. That of a norm is the inverse of the deviation."""
    column_inside = columns < width
    if KIND == "scale":
        slope = _vector(given, strides, group, columns, column_inside)
        y = x * slope
    elif KIND == "shift":
        y, slope = x, tl.full((1, 1), 1, tl.float32)
        if given is not None:
            y += _vector(given, strides, group, columns, column_inside)
    elif KIND == "norm":
        mean = tl.sum(tl.where(column_inside[None, :], x, 0), 1) / width
        centred = tl.where(column_inside[None, :], x - mean[:, None], 0)
        slope = 1 / tl.sqrt(tl.sum(centred * centred, 1) / width + number)[:, None]
        y = centred * slope
    elif KIND == "seeded dropout":
        slope = tl.where(is_kept(given, row_numbers, columns, threshold), number, 0)
        y = x * slope
    else:
        y, slope = activation(x, number, KIND)
    return y, slope


@triton.jit(do_not_specialize=["x_group", "y_group", "rows", "slices"])
def _steps(
    x: tensor, y: tensor, tensors: tl.tuple,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    strides: tl.tuple, numbers: tl.tuple, thresholds: tl.tuple,
    rows: tensor, groups: tensor, width: tensor, slices: tensor,
    KINDS: tl.constexpr, IN_BLOCKS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, WIDTH)
    columns, program = span(program % strips, WIDTH), program // strips
    group, column_inside = program % groups, columns < width
    begin, end = share(program // groups, slices, rows)
    for first in range(begin, end, HEIGHT):
        positions = first + tl.arange(0, HEIGHT).to(tl.int64)
        row_inside = positions < end
        row_numbers = group * rows + positions if IN_BLOCKS else positions * groups + group
        x_rows = x + group * x_group * x_unit + positions * x_row
        values = block_at(x_rows, row_inside, columns * x_column, column_inside).to(tl.float32)
        for i in tl.static_range(len(numbers)):
            values = _step(
                values, tensors[i], strides[i], numbers[i], thresholds[i],
                group, row_numbers, columns, width, tl.constexpr(KINDS[i]),
            )[0]  # fmt: skip
        at = (y + group * y_group * y_unit + positions * y_row)[:, None] + columns * y_column
        tl.store(at, values, row_inside[:, None] & column_inside[None, :])


@triton.jit(do_not_specialize=_BATCH_DEPENDENT)
def _steps_backward(
    x: tensor, dy: tensor, dx: tensor, y: tensor, tensors: tl.tuple, gradients: tl.tuple,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    dy_group: tensor, dy_unit: tensor, dy_row: tensor, dy_column: tensor,
    y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    strides: tl.tuple, numbers: tl.tuple, thresholds: tl.tuple,
    rows: tensor, groups: tensor, width: tensor, slices: tensor,
    KINDS: tl.constexpr, IN_BLOCKS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Fills whichever are there of dx, the gradients and y. dx has the strides of y."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, WIDTH)
    columns, program = span(program % strips, WIDTH), program // strips
    group, column_inside = program % groups, columns < width
    begin, end = share(program // groups, slices, rows)
    # Triton has tuples, but can neither unpack one into another nor assign to an entry.
    sums = ()
    for _ in tl.static_range(len(numbers)):
        sums = sums + (tl.zeros((HEIGHT, WIDTH), tl.float32),)  # noqa: RUF005
    for first in range(begin, end, HEIGHT):
        positions = first + tl.arange(0, HEIGHT).to(tl.int64)
        row_inside = positions < end
        row_numbers = group * rows + positions if IN_BLOCKS else positions * groups + group
        inside = row_inside[:, None] & column_inside[None, :]
        x_rows = x + group * x_group * x_unit + positions * x_row
        values = (block_at(x_rows, row_inside, columns * x_column, column_inside).to(tl.float32),)
        slopes = ()
        for i in tl.static_range(len(numbers)):
            found = _step(
                values[i], tensors[i], strides[i], numbers[i], thresholds[i],
                group, row_numbers, columns, width, tl.constexpr(KINDS[i]),
            )  # fmt: skip
            values, slopes = values + (found[0],), slopes + (found[1],)  # noqa: RUF005
        offsets = (group * y_group * y_unit + positions * y_row)[:, None] + columns * y_column
        if y is not None:
            tl.store(y + offsets, values[len(numbers)], inside)

        dy_rows = dy + group * dy_group * dy_unit + positions * dy_row
        d = block_at(dy_rows, row_inside, columns * dy_column, column_inside).to(tl.float32)
        new_sums = ()
        for i in tl.static_range(len(numbers) - 1, -1, -1):
            total = sums[i]
            if gradients[i] is not None:
                total += tl.where(inside, d * values[i] if KINDS[i] == "scale" else d, 0)
            new_sums = (total,) + new_sums  # noqa: RUF005
            if KINDS[i] == "norm":
                d = tl.where(inside, d, 0)
                along = tl.sum(d * values[i + 1], 1)[:, None]
                d -= (tl.sum(d, 1)[:, None] + values[i + 1] * along) / width
            # As in torch, a ReLU that is off lets nothing through, not even NaN.
            d = tl.where(slopes[i] > 0, d, 0) if KINDS[i] == "relu" else d * slopes[i]
        sums = new_sums
        if dx is not None:
            tl.store(dx + offsets, d, inside)
    for i in tl.static_range(len(numbers)):
        if gradients[i] is not None:
            tl.store(gradients[i] + program * width + columns, tl.sum(sums[i], 0), column_inside)


def _described(stretch: Stretch, tensors: tuple[Tensor | None, ...], *batches: Tensor) -> Launch:
    """Each of the `batches` is (rows, groups or 1, width)."""
    (steps, in_blocks, groups, slices), x = stretch, batches[0]
    rows, width = len(x), x.shape[2]
    strides: list[tuple[int, ...]] = []
    for step, given in zip(steps, tensors, strict=True):
        if given is None or step.kind == "seeded dropout":
            strides.append((0, 0))
        else:
            expect(x, given, *([] if step.members is None else [groups]), width)
            strides.append((0, *given.stride())[-2:])
    for batch in batches:
        expect(x, batch, rows, batch.shape[1], width)
    rates = [step.number if step.kind == "seeded dropout" else None for step in steps]
    block_width = triton.next_power_of_2(width)
    if all(step.kind != "norm" for step in steps):
        block_width = min(block_width, _WIDEST_STRIP)
    numbers = (
        *(stride for batch in batches for stride in row_strides(groups, x, batch)),
        tuple(strides),
        tuple(s.number if p is None else 1 / (1 - p) for s, p in zip(steps, rates, strict=True)),
        tuple(int((p or 0) * (1 << 31)) for p in rates),
        rows, groups, width, slices,
        tuple(step.kind for step in steps), in_blocks,
        max(_BLOCK // block_width, 1), block_width,
    )  # fmt: skip
    warps = 8 if block_width <= 2 * _BLOCK else 16
    return Launch(ceil_div(width, block_width) * groups * slices, numbers, warps)


@launcher(_steps)
def forward(stretch: Stretch, x: Tensor, y: Tensor, tensors: tuple[Tensor | None, ...]) -> Launch:
    return _described(stretch, tensors, x, y)


@launcher(_steps_backward)
def backward(
    stretch: Stretch,
    x: Tensor,
    dy: Tensor,
    dx: Tensor | None,
    y: Tensor | None,
    tensors: tuple[Tensor | None, ...],
    gradients: tuple[Tensor | None, ...],
) -> Launch:
    """Each gradient gets a share for each slice and group."""
    return _described(stretch, tensors, x, dy, next(t for t in (dx, y, dy) if t is not None))
