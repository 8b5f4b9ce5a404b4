"""The parameters' gradients. Each program sums one tile of dy.T @ x over a share of the rows.

Shares are written apart and then added in a fixed order. With no atomics, results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.spec import Gradients, Operands, Spec
from .launch import TILES, ceil_div, dot_options, expect, launch, vectors, weight_strides
from .rows import BATCH_DEPENDENT, dot, group_size, grouping_of, row_strides, rows_at, span

_PROGRAMS = 256  # This many fill a large GPU.
_LEAST_ROWS_A_SLICE = 256
_ROUTED_ROWS_A_SLICE = 2048
_ADD_UP_BLOCK = 128
_SHARES = ["slices", "bands", "r_at", "s_at", "bias_at"]


@triton.jit
def _share(part: tensor, parts: tensor, size: tensor) -> tuple[tensor, tensor]:
    return size * part // parts, size * (part + 1) // parts


@triton.jit(do_not_specialize=[*BATCH_DEPENDENT, *_SHARES, "is_final"])
def _outer_product(
    x: tensor, x_group: tensor, x_unit: tensor, x_row: tensor, x_column: tensor,
    dy: tensor, y_group: tensor, y_unit: tensor, y_row: tensor, y_column: tensor,
    weight: tensor, weight_output: tensor, weight_input: tensor, r: tensor, s: tensor,
    order: tensor, starts: tensor, groups: tensor, run: tensor, total: tensor,
    inputs: tensor, outputs: tensor, strips: tensor, slices: tensor, bands: tensor,
    weight_grad: tensor, is_final: tensor,
    shares: tensor, r_at: tensor, s_at: tensor, bias_at: tensor,
    FOR_R: tl.constexpr, FOR_S: tl.constexpr, FOR_BIAS: tl.constexpr, STACKED: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a band of groups, a slice of the rows of each, and a tile of the weight.

    One strip of tiles past the inputs sums the bias gradient.
    """
    program, output_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, HEIGHT)
    strip, program = program % (strips + FOR_BIAS), program // (strips + FOR_BIAS)
    output_tile, share = program % output_tiles, program // output_tiles
    band, row_slice = share % bands, share // bands
    down, across = span(output_tile, HEIGHT), span(strip, WIDTH)
    down_inside, across_inside = down < outputs, across < inputs
    dy_columns, x_columns = dy + down * y_column, x + across * x_column
    first_group, end_group = _share(band, bands, groups)

    if strip == strips:
        for group in range(first_group, end_group):
            begin, end = _share(row_slice, slices, group_size(group, starts, groups, run, total))
            sums = tl.zeros((DEPTH, HEIGHT), tl.float32)
            for first in range(begin, end, DEPTH):
                positions = first + tl.arange(0, DEPTH)
                deep = positions < end
                rows = rows_at(group, positions, deep, order, starts, groups, run, STACKED)
                at = dy_columns[None, :] + (group * y_group * y_unit + rows * y_row)[:, None]
                sums += tl.load(at, deep[:, None] & down_inside[None, :], 0).to(tl.float32)
            target = shares + bias_at + (row_slice * groups + group) * outputs + down
            tl.store(target, tl.sum(sums, 0), down_inside)
    else:
        inside = down_inside[:, None] & across_inside[None, :]
        gradient = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for group in range(first_group, end_group):
            begin, end = _share(row_slice, slices, group_size(group, starts, groups, run, total))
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
                used = begin < end
                r_row = tl.load(r + group * inputs + across, across_inside & used, 0).to(tl.float32)
                s_row = tl.load(s + group * outputs + down, down_inside & used, 0).to(tl.float32)
                gradient += p * s_row[:, None] * r_row[None, :]
                if FOR_R or FOR_S:
                    w_at = weight + down[:, None] * weight_output + across[None, :] * weight_input
                    p = tl.where(inside & used, p * tl.load(w_at, inside, 0).to(tl.float32), 0)
                if FOR_R:
                    row = (row_slice * output_tiles + output_tile) * groups + group
                    dr = tl.sum(p * s_row[:, None], 0)
                    tl.store(shares + r_at + row * inputs + across, dr, across_inside)
                if FOR_S:
                    row = (row_slice * strips + strip) * groups + group
                    ds = tl.sum(p * r_row[None, :], 1)
                    tl.store(shares + s_at + row * outputs + down, ds, down_inside)
        if weight_grad is not None:
            offsets = (share * outputs + down[:, None]) * inputs + across[None, :]
            if is_final:
                tl.store(weight_grad + offsets, gradient, inside)
            else:
                tl.store(shares + offsets, gradient, inside)


@triton.jit
def _add_up_one(
    result: tensor, size: tensor, shares: tensor, count: tensor, BLOCK: tl.constexpr
) -> None:
    # Triton settles the first test as it compiles, and cannot join it with one that it does not.
    if result is not None:  # noqa: SIM102
        if (tl.program_id(0).to(tl.int64) * BLOCK < size) & (count > 0):
            at = span(tl.program_id(0), BLOCK)
            sums = tl.zeros((16, BLOCK), tl.float32)
            for first in range(0, count, 16):
                copies = (first + tl.arange(0, 16))[:, None].to(tl.int64)
                inside = (copies < count) & (at < size)[None, :]
                sums += tl.load(shares + copies * size + at[None, :], inside, 0)
            tl.store(result + at, tl.sum(sums, 0), at < size)


@triton.jit(do_not_specialize=[*_SHARES, "weight_count", "r_count", "s_count"])
def _add_up(
    shares: tensor, r_at: tensor, s_at: tensor, bias_at: tensor,
    weight_grad: tensor, r_grad: tensor, s_grad: tensor, bias_grad: tensor,
    weight_size: tensor, r_size: tensor, s_size: tensor,
    weight_count: tensor, r_count: tensor, s_count: tensor, slices: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    _add_up_one(weight_grad, weight_size, shares, weight_count, BLOCK)
    _add_up_one(r_grad, r_size, shares + r_at, r_count, BLOCK)
    _add_up_one(s_grad, s_size, shares + s_at, s_count, BLOCK)
    _add_up_one(bias_grad, s_size, shares + bias_at, slices, BLOCK)


def _cut(spec: Spec, rows: int, weight: Tensor, tiles: int) -> tuple[int, int]:
    """Into how many bands to cut the groups, and into how many slices the rows of each."""
    size, shared = spec.groups, weight.dim() == 2
    bands = min(size, ceil_div(_PROGRAMS, tiles)) if shared else size
    slices = min(ceil_div(_PROGRAMS, tiles * bands), rows // (size * _LEAST_ROWS_A_SLICE))
    if spec.layout == "routed":  # One group may have all the rows.
        outputs, inputs = weight.shape[-2:]
        as_large_as_the_batch = rows * (inputs + outputs) // (2 * bands * inputs * outputs)
        slices = max(slices, min(rows // _ROUTED_ROWS_A_SLICE, as_large_as_the_batch))
    return bands, max(slices, 1)


def outer_product(spec: Spec, operands: Operands, dy: Tensor, into: Gradients) -> None:
    """Fill every gradient but that of x. With p = dy[g].T @ x[g] for each group g:

    the weight's is p * outer(s[g], r[g]), summed over the groups if they share the weight;
    r's is s[g] @ (p * weight), s's is (p * weight) @ r[g], and the bias's is dy[g].sum(0).
    """
    x, weight, r, s, *_ = operands
    size, inputs, outputs = spec.groups, x.shape[-1], dy.shape[-1]
    _, by_output, by_input = weight_strides(dy, weight, size, outputs, inputs)
    expect(dy, x, *x.shape)
    expect(dy, into.weight, *weight.shape)
    expect(dy, into.r, size, inputs)
    for_weight, for_r, for_s, for_bias = (
        gradient is not None for gradient in (into.weight, into.r, into.s, into.bias)
    )
    tile = TILES["outer_product", dy.element_size()]
    output_tiles = ceil_div(outputs, tile.height)
    strips = ceil_div(inputs, tile.width) if for_weight or for_r or for_s else 0
    grouping = grouping_of(spec, operands)
    bands, slices = _cut(spec, grouping.total, weight, output_tiles * max(strips, 1))

    weight_size, r_size, s_size = weight.numel(), size * inputs, size * outputs
    weight_count = slices * (bands if weight.dim() == 2 else 1)
    is_final = weight_count == 1
    weight_count *= for_weight and not is_final
    r_count, s_count = slices * output_tiles * for_r, slices * strips * for_s
    r_at = weight_count * weight_size
    s_at = r_at + r_count * r_size
    bias_at = s_at + s_count * s_size
    shares = dy.new_empty(bias_at + slices * s_size * for_bias, dtype=torch.float32)
    largest = max(weight_size * (weight_count > 0), r_size, s_size)
    launch(
        _outer_product, (strips + for_bias) * output_tiles * bands * slices, dy,
        x, *row_strides(size, x, x),
        dy, *row_strides(size, x, dy),
        weight, by_output, by_input, vectors(dy, r, size, inputs), vectors(dy, s, size, outputs),
        *grouping, inputs, outputs, strips, slices, bands,
        into.weight, int(is_final), shares, r_at, s_at, bias_at,
        FOR_R=for_r, FOR_S=for_s, FOR_BIAS=int(for_bias), STACKED=spec.layout == "stacked",
        **dot_options(tile, dy),
    )  # fmt: skip
    launch(
        _add_up, ceil_div(largest, _ADD_UP_BLOCK), dy,
        shares, r_at, s_at, bias_at,
        into.weight, into.r, into.s, into.bias,
        weight_size, r_size, s_size,
        weight_count, r_count, s_count, slices,
        BLOCK=_ADD_UP_BLOCK,
    )  # fmt: skip
