"""The parameters' gradients. Each program sums one tile of dy.T @ x over a share of the rows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.memo import bounded
from ..operands import Gradients
from .launch import Launch, ceil_div, expect, launcher, vector_strides, weight_strides
from .rows import BATCH_DEPENDENT, dot, group_size, grouping_of, row_strides, rows_at, span
from .shares import add_up, room_for, share
from .tiles import PROGRAMS, Job

_LEAST_ROWS_A_SLICE = 256
_ROUTED_ROWS_A_SLICE = 2048


@triton.jit(do_not_specialize=[*BATCH_DEPENDENT, "slices", "bands"])
def _outer_product(
    x: tensor, dy: tensor, weight: tensor, r: tensor, s: tensor, order: tensor, starts: tensor,
    dweight: tensor, dr: tensor, ds: tensor, dbias: tensor,
    x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    weight_output: tensor, weight_input: tensor,
    r_group: tensor, r_input: tensor, s_group: tensor, s_output: tensor,
    groups: tensor, run: tensor, total: tensor,
    inputs: tensor, outputs: tensor, strips: tensor, slices: tensor, bands: tensor,
    STACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a band of groups, a slice of the rows of each, and a tile of the weight.

    One strip of tiles past the inputs sums the bias gradient.
    """
    program, output_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, HEIGHT)
    all_strips = strips if dbias is None else strips + 1
    strip, program = program % all_strips, program // all_strips
    output_tile, part = program % output_tiles, program // output_tiles
    band, row_slice = part % bands, part // bands
    down, across = span(output_tile, HEIGHT), span(strip, WIDTH)
    down_inside, across_inside = down < outputs, across < inputs
    dy_columns, x_columns = dy + down * y_column, x + across * x_column
    first_group, end_group = share(band, bands, groups)

    if strip == strips:
        for group in range(first_group, end_group):
            begin, end = share(row_slice, slices, group_size(group, starts, groups, run, total))
            sums = tl.zeros((DEPTH, HEIGHT), tl.float32)
            for first in range(begin, end, DEPTH):
                positions = first + tl.arange(0, DEPTH)
                deep = positions < end
                rows = rows_at(group, positions, deep, order, starts, groups, run, STACKED)
                at = dy_columns[None, :] + (group * y_group * y_unit + rows * y_row)[:, None]
                sums += tl.load(at, deep[:, None] & down_inside[None, :], 0).to(tl.float32)
            if dbias is not None:
                target = dbias + (row_slice * groups + group) * outputs + down
                tl.store(target, tl.sum(sums, 0), down_inside)
    else:
        inside = down_inside[:, None] & across_inside[None, :]
        gradient = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for group in range(first_group, end_group):
            begin, end = share(row_slice, slices, group_size(group, starts, groups, run, total))
            p = gradient if r is None else tl.zeros((HEIGHT, WIDTH), tl.float32)
            for first in range(begin, end, DEPTH):
                positions = first + tl.arange(0, DEPTH)
                deep = positions < end
                rows = rows_at(group, positions, deep, order, starts, groups, run, STACKED)
                a_at = dy_columns[:, None] + (group * y_group * y_unit + rows * y_row)[None, :]
                b_at = x_columns[None, :] + (group * x_group * x_unit + rows * x_row)[:, None]
                a = tl.load(a_at, deep[None, :] & down_inside[:, None], 0)
                b = tl.load(b_at, deep[:, None] & across_inside[None, :], 0)
                p = dot(a, b, p, PRECISION)
            if r is None:
                gradient = p
            else:
                # A member with no rows here adds nothing, even if its scales are not finite.
                used_inputs = across < tl.where(begin < end, inputs, 0)
                used_outputs = down < tl.where(begin < end, outputs, 0)
                r_row = tl.load(r + group * r_group + across * r_input, used_inputs, 0)
                s_row = tl.load(s + group * s_group + down * s_output, used_outputs, 0)
                r_row, s_row = r_row.to(tl.float32), s_row.to(tl.float32)
                gradient += p * s_row[:, None] * r_row[None, :]
                if dr is not None or ds is not None:
                    w_at = weight + down[:, None] * weight_output + across[None, :] * weight_input
                    used = used_outputs[:, None] & used_inputs[None, :]
                    p = tl.where(used, p * tl.load(w_at, inside, 0).to(tl.float32), 0)
                if dr is not None:
                    row = (row_slice * output_tiles + output_tile) * groups + group
                    r_sums = tl.sum(p * s_row[:, None], 0)
                    tl.store(dr + row * inputs + across, r_sums, across_inside)
                if ds is not None:
                    row = (row_slice * strips + strip) * groups + group
                    tl.store(ds + row * outputs + down, tl.sum(p * r_row[None, :], 1), down_inside)
        if dweight is not None:
            offsets = (part * outputs + down[:, None]) * inputs + across[None, :]
            tl.store(dweight + offsets, gradient, inside)


class _Cut(NamedTuple):
    output_tiles: int
    strips: int
    bands: int  # Of the groups.
    slices: int  # Of the rows of each.


@bounded
def _cut(call: Job, rows: int, weight_shape: tuple[int, ...], multiplies: bool) -> _Cut:
    (op, target), (outputs, inputs) = call, weight_shape[-2:]
    tile = target.tile("outer_product", inputs % 16 == outputs % 16 == 0)
    groups, _, total = grouping_of(op, rows)
    output_tiles, strips = ceil_div(outputs, tile.height), ceil_div(inputs, tile.width) * multiplies
    tiles = output_tiles * max(strips, 1)
    bands = min(groups, ceil_div(PROGRAMS, tiles)) if len(weight_shape) == 2 else groups
    slices = min(ceil_div(PROGRAMS, tiles * bands), total // (groups * _LEAST_ROWS_A_SLICE))
    if op.layout == "routed":  # One group may have all the rows.
        as_large_as_the_batch = total * (inputs + outputs) // (2 * bands * inputs * outputs)
        slices = max(slices, min(total // _ROUTED_ROWS_A_SLICE, as_large_as_the_batch))
    return _Cut(output_tiles, strips, bands, max(slices, 1))


@launcher(_outer_product)
def _launch(
    setting: tuple[Job, _Cut], x: Tensor, dy: Tensor, weight: Tensor, *rest: Tensor | None
) -> Launch:
    ((op, target), cut), (r, s, *_, dbias) = setting, rest
    groups, inputs, outputs = op.groups, x.shape[-1], dy.shape[-1]
    expect(dy, x, *x.shape)
    for gradient, shape in zip(rest[4:6], (weight.shape, (groups, inputs)), strict=True):
        if gradient is not None and gradient.shape[-len(shape) :] != shape:
            expect(dy, gradient, *shape)
    tile = target.tile("outer_product", inputs % 16 == outputs % 16 == 0)
    numbers = (
        *row_strides(groups, x, x), *row_strides(groups, x, dy),
        *weight_strides(dy, weight, groups, outputs, inputs)[1:],
        *vector_strides(dy, r, groups, inputs), *vector_strides(dy, s, groups, outputs),
        *grouping_of(op, len(x)), inputs, outputs, cut.strips, cut.slices, cut.bands,
        op.layout == "stacked", tile.height, tile.width, tile.depth, target.dot_precision,
    )  # fmt: skip
    programs = (cut.strips + (dbias is not None)) * cut.output_tiles * cut.bands * cut.slices
    return Launch(programs, numbers, tile.warps, tile.stages)


def outer_product(
    call: Job, x: Tensor, dy: Tensor, weight: Tensor, *rest: Tensor | None, into: Gradients
) -> None:
    """Fill every gradient but that of x. `rest` is r, s, and the routing's order and starts.

    With p = dy[g].T @ x[g] for each group g:
    the weight's is p * outer(s[g], r[g]), summed over the groups if they share the weight;
    r's is s[g] @ (p * weight), s's is (p * weight) @ r[g], and the bias's is dy[g].sum(0).
    """
    multiplies = into.weight is not None or into.r is not None or into.s is not None
    if not multiplies and into.bias is None:
        return
    cut = output_tiles, strips, bands, slices = _cut(call, x.shape[0], weight.shape, multiplies)
    if slices == 1 and weight.dim() == 3:
        return _launch((call, cut), x, dy, weight, *rest, *into[1:])
    counts = bands if weight.dim() == 2 else 1, output_tiles, strips, 1
    shares = [room_for(each, slices * count) for each, count in zip(into[1:], counts, strict=True)]
    _launch((call, cut), x, dy, weight, *rest, *shares)
    add_up(*zip(into[1:], shares, strict=True))
