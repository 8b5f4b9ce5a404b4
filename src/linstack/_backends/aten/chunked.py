"""Reductions in torch's operators. The product z is computed in chunks, and never kept whole."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._op.description import Op, Routing
from ..._op.reference import group_of_each_row
from ..layer_plan import Kernel
from ..operands import Gradients, Operands
from .product import product

# A chunk has about this many elements. On a CPU it should stay in cache. On a GPU, computing it
# should take longer than launching its kernels.
_CHUNK_CPU = 1 << 20
_CHUNK_ACCELERATOR = 1 << 24
_MOST_CHUNKS_ACCELERATOR = 16
# A smaller chunk would make a poor matrix product. The width of every tile divides the columns.
_LEAST_ROWS, _LEAST_COLUMNS = 128, 256
# A term this far below the total counts as zero, because subnormal numbers are slow on a CPU.
_NEGLIGIBLE = -64 * math.log(2)


class Chunk(NamedTuple):
    """Some rows and columns of the result, and the rows of x that they come from."""

    rows: slice
    columns: slice
    x_rows: slice
    terms: int
    routing: Routing | None

    def of(self, operands: Operands) -> Operands:
        x, weight = operands.x[self.x_rows], operands.weight[..., self.columns, :]
        bias = None if operands.bias is None else operands.bias[:, self.columns]
        return Operands(x, weight, bias=bias, routing=self.routing)

    def of_gradients(self, whole: Gradients) -> Gradients:
        return Gradients(
            x=None if whole.x is None else whole.x[self.x_rows],
            weight=None if whole.weight is None else whole.weight[..., self.columns, :],
            bias=None if whole.bias is None else whole.bias[:, self.columns],
        )

    def of_result(self, y: Tensor) -> Tensor:
        """As (rows, 1, columns), which broadcasts with z."""
        return y[self.rows, None, self.columns]

    def gradient_of_sum(self, dy: Tensor, dtype: torch.dtype) -> Tensor:
        return self.of_result(dy).to(dtype).expand(-1, self.terms, -1)


def chunks(op: Op, operands: Operands, y: Tensor) -> list[Chunk]:
    (results, outputs), routing = y.shape, operands.routing
    if not (operands.x.numel() and y.numel()):
        return []
    terms, step = (op.groups, 1) if routing is None else (op.terms, op.terms)
    index = None if routing is None else group_of_each_row(op, operands.x, routing)
    elements = _CHUNK_CPU
    if not y.is_cpu:
        elements = max(_CHUNK_ACCELERATOR, y.numel() * terms // _MOST_CHUNKS_ACCELERATOR)
    width = max(_LEAST_COLUMNS, elements // (results * terms) // _LEAST_COLUMNS * _LEAST_COLUMNS)
    height = max(_LEAST_ROWS, elements // (min(width, outputs) * terms))
    found = []
    for row in range(0, results, height):
        rows, x_rows = slice(row, row + height), slice(row * step, (row + height) * step)
        part = None if index is None else Routing(index[x_rows])
        for column in range(0, outputs, width):
            found.append(Chunk(rows, slice(column, column + width), x_rows, terms, part))
    return found


def _fill_stacked_gradients(
    z_gradient: Callable[[Chunk], Tensor], pieces: list[Chunk], operands: Operands, into: Gradients
) -> None:
    """Carry the gradient of each chunk of z, (rows, stacks, columns), back to the operands."""
    rows_are_cut, columns_are_cut = pieces[-1].rows.start > 0, pieces[-1].columns.start > 0
    totals = Gradients(
        x=_for_sums(into.x) if columns_are_cut else into.x,
        weight=_for_sums(into.weight) if rows_are_cut else into.weight,
        bias=_for_sums(into.bias) if rows_are_cut else into.bias,
    )
    is_shared = operands.weight.dim() == 2
    x = operands.x.contiguous() if is_shared else operands.x
    conjugates = Operands(x.conj(), operands.weight.conj())

    def as_matrices(rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if is_shared else rows.transpose(0, 1)

    for chunk in pieces:
        dz, part, sums = z_gradient(chunk), chunk.of(conjugates), chunk.of_gradients(totals)
        if sums.bias is not None:
            dbias = dz.sum(0, dtype=sums.bias.dtype)
            sums.bias.add_(dbias) if chunk.rows.start else sums.bias.copy_(dbias)
        dz = as_matrices(dz)
        if sums.x is not None:
            _add_product(as_matrices(sums.x), dz, part.weight, chunk.columns.start > 0)
        if sums.weight is not None:
            _add_product(sums.weight, dz.mT, as_matrices(part.x), chunk.rows.start > 0)
    _copy_back(into, totals)


def _for_sums(gradient: Tensor | None) -> Tensor | None:
    """Memory in which to add up chunks. That is the gradient itself, unless it has 16 bits."""
    if gradient is None or gradient.element_size() > 2:
        return gradient
    return torch.empty_like(gradient, dtype=torch.float32)


def _copy_back(gradients: Gradients, totals: Gradients) -> None:
    for gradient, total in zip(gradients, totals, strict=True):
        if gradient is not None and total is not None and total is not gradient:
            gradient.copy_(total)


def _add_product(total: Tensor, a: Tensor, b: Tensor, has_begun: bool) -> None:
    if total.dtype != a.dtype:
        total.add_(a @ b) if has_begun else total.copy_(a @ b)
    elif total.dim() == 2:
        total.addmm_(a, b, beta=int(has_begun))
    else:
        total.baddbmm_(a, b, beta=int(has_begun))


def _exp_relative_to(z: Tensor, top: Tensor) -> Tensor:
    """exp(z - top), in the dtype of `top`. It may overwrite z."""
    gaps = z.to(top.dtype).sub_(top)
    if gaps.dtype != torch.float32 or not gaps.is_cpu:
        return gaps.exp_()
    return torch.threshold_(gaps.clamp_min_(_NEGLIGIBLE - 1).exp_(), math.exp(_NEGLIGIBLE), 0)


class ChunkedReduction:
    """A `Kernel` that multiplies stacked rows in torch, and routed rows on `kernel`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def forward(self, op: Op, operands: Operands, y: Tensor) -> None:
        if not (pieces := chunks(op, operands, y)):
            y.fill_(0 if op.reduce == "sum" else -math.inf)
        for chunk in pieces:
            z, result = self._z(op, operands, chunk), chunk.of_result(y)
            if op.reduce == "sum":
                result.copy_(z.sum(1, keepdim=True, dtype=y.dtype))
            else:
                top = z.real.amax(1, keepdim=True).nan_to_num_(0, 0, 0).to(y.dtype)
                torch.add(_exp_relative_to(z, top).sum(1, keepdim=True).log_(), top, out=result)

    def backward(
        self, op: Op, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients
    ) -> None:
        if y is not None:  # Where every term is -inf, this gives each a gradient of zero.
            y = y.masked_fill(y == -math.inf, 0)

        def z_gradient(chunk: Chunk) -> Tensor:
            if y is None:
                return chunk.gradient_of_sum(dy, operands.x.dtype)
            shares = _exp_relative_to(self._z(op, operands, chunk), chunk.of_result(y))
            return shares.conj().mul_(chunk.of_result(dy)).to(operands.x.dtype)

        pieces = chunks(op, operands, dy)
        if pieces and op.layout == "stacked":
            return _fill_stacked_gradients(z_gradient, pieces, operands, into)
        x, bare = operands.x, op._replace(reduce=None)
        totals = Gradients(*(t if t is None else t.zero_() for t in map(_for_sums, into)))
        conjugates = Operands(x.conj(), operands.weight.conj())
        for chunk in pieces:
            dz, sums = z_gradient(chunk).flatten(0, 1), chunk.of_gradients(totals)
            parts = Gradients(*(t if t is None else x.new_empty(t.shape) for t in sums))
            self._kernel.backward(bare, chunk.of(conjugates), None, dz, parts)
            for total, part in zip(sums, parts, strict=True):
                if total is not None and part is not None:
                    total.add_(part)
        _copy_back(into, totals)

    def _z(self, op: Op, operands: Operands, chunk: Chunk) -> Tensor:
        part = chunk.of(operands)
        if op.layout == "stacked":
            return product(op, part)
        z = part.x.new_empty(len(part.x), part.weight.shape[-2])
        self._kernel.forward(op._replace(reduce=None), part, z)
        return z.unflatten(0, (-1, chunk.terms))
