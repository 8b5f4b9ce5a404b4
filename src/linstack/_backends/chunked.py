"""Reductions over stacks in torch's own operators, a chunk of the wide tensor z at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._groups import Groups
from . import aten
from .kernel import Kernel

# Elements of a chunk: on a CPU it should stay in cache, on a GPU outlast the launch of its kernels.
_CHUNK_CPU = 1 << 20
_CHUNK_ACCELERATOR = 1 << 24
_LEAST_ROWS, _LEAST_COLUMNS = 128, 256  # fewer would make a poor matrix product
_MOST_CHUNKS_ACCELERATOR = 16
# A term this far below the total counts as zero, for subnormal numbers are slow on a CPU.
_NEGLIGIBLE = -64 * math.log(2)

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of x, the weight and the bias


class Chunk(NamedTuple):
    rows: slice  # of the result
    columns: slice
    x_rows: slice
    groups: Groups
    terms: int

    def of(self, x: Any, weight: Any, bias: Any) -> list[Any]:
        """This chunk's part of the operands, or of their gradients."""
        places = self.x_rows, (..., self.columns, slice(None)), (..., self.columns)
        return [t if t is None else t[at] for t, at in zip((x, weight, bias), places, strict=True)]

    def of_result(self, y: Tensor) -> Tensor:
        """(rows, 1, columns), to broadcast with z."""
        return y[self.rows, None, self.columns]

    def gradient_of_sum(self, dy: Tensor, dtype: torch.dtype) -> Tensor:
        return self.of_result(dy).to(dtype).expand(-1, self.terms, -1)


def chunks(groups: Groups, x: Tensor, y: Tensor, kernel: Kernel | None = None) -> list[Chunk]:
    """Routed rows need the kernel that is to take them."""
    results, outputs = y.shape
    step = x.shape[0] // results
    terms = groups.size if groups.index is None else step
    elements = _CHUNK_CPU
    if not x.is_cpu:
        elements = max(_CHUNK_ACCELERATOR, y.numel() * terms // _MOST_CHUNKS_ACCELERATOR)
    # A multiple of the width of any tile.
    width = max(_LEAST_COLUMNS, elements // (results * terms) // _LEAST_COLUMNS * _LEAST_COLUMNS)
    height = max(_LEAST_ROWS, elements // (min(width, outputs) * terms))
    found = []
    for row in range(0, results, height):
        rows, x_rows = slice(row, row + height), slice(row * step, (row + height) * step)
        part = groups
        if kernel is not None and groups.index is not None:
            part = kernel.prepare(Groups(groups.size, index=groups.index[x_rows]))
        for column in range(0, outputs, width):
            found.append(Chunk(rows, slice(column, column + width), x_rows, part, terms))
    return found


def fill_stacked_gradients(
    z_gradient: Callable[[Chunk], Tensor],
    pieces: list[Chunk],
    x: Tensor,
    weight: Tensor,
    gradients: Gradients,
) -> None:
    """Take the gradient of each chunk of z, (rows, stacks, columns), on to the operands."""
    last = pieces[-1]
    many_bands, many_strips = last.rows.start > 0, last.columns.start > 0
    summed = many_strips, many_bands, many_bands
    totals = [_for_sums(g) if many else g for g, many in zip(gradients, summed, strict=True)]
    shared = weight.dim() == 2
    x, weight = (x.contiguous() if shared else x).conj(), weight.conj()

    def as_matrices(rows: Tensor) -> Tensor:
        return rows.flatten(0, 1) if shared else rows.transpose(0, 1)

    for chunk in pieces:
        dz = z_gradient(chunk)
        x_part, weight_part, _ = chunk.of(x, weight, None)
        dx, dweight, dbias = chunk.of(*totals)
        if dbias is not None:
            sums = dz.sum(0, dtype=dbias.dtype)
            dbias.add_(sums) if chunk.rows.start else dbias.copy_(sums)
        dz = as_matrices(dz)
        if dx is not None:
            _add_product(as_matrices(dx), dz, weight_part, chunk.columns.start > 0)
        if dweight is not None:
            _add_product(dweight, dz.mT, as_matrices(x_part), chunk.rows.start > 0)
    _copy_back(gradients, totals)


def _for_sums(gradient: Tensor | None) -> Tensor | None:
    """Memory in which to add up chunks: the gradient itself, unless it has only 16 bits."""
    if gradient is None or gradient.element_size() > 2:
        return gradient
    return torch.empty_like(gradient, dtype=torch.float32)


def _copy_back(gradients: Gradients, totals: list[Tensor | None]) -> None:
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
    """exp(z - top) in top's dtype. It may overwrite z."""
    gaps = z.to(top.dtype).sub_(top)
    if gaps.dtype != torch.float32 or not gaps.is_cpu:
        return gaps.exp_()
    return torch.threshold_(gaps.clamp_min_(_NEGLIGIBLE - 1).exp_(), math.exp(_NEGLIGIBLE), 0)


class ChunkedReducer:
    """A `Reducer` that leaves stacked rows to `aten`, and routed rows to a kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def _z(self, chunk: Chunk, *operands: Tensor | None) -> Tensor:
        x, weight, bias = chunk.of(*operands)
        if chunk.groups.index is None:
            return aten.linear(x, weight, None, None, bias, chunk.groups)
        z = x.new_empty(len(x), weight.shape[-2])
        self._kernel.product(chunk.groups, x, weight, False, None, None, bias, z, None, None)
        return z.unflatten(0, (-1, chunk.terms))

    def reduce(
        self,
        groups: Groups,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        logsumexp: bool,
        y: Tensor,
    ) -> None:
        for chunk in chunks(groups, x, y, self._kernel):
            z, result = self._z(chunk, x, weight, bias), chunk.of_result(y)
            if logsumexp:
                top = z.real.amax(1, keepdim=True).nan_to_num_(0, 0, 0).to(y.dtype)
                torch.add(_exp_relative_to(z, top).sum(1, keepdim=True).log_(), top, out=result)
            else:
                result.copy_(z.sum(1, keepdim=True, dtype=y.dtype))

    def reduce_backward(
        self,
        groups: Groups,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        logsumexp: bool,
        y: Tensor,
        dy: Tensor,
        x_grad: Tensor | None,
        weight_grad: Tensor | None,
        bias_grad: Tensor | None,
    ) -> None:
        if logsumexp:  # where every term is -inf, each gets a gradient of zero
            y = y.masked_fill(y == -math.inf, 0)

        def z_gradient(chunk: Chunk) -> Tensor:
            if not logsumexp:
                return chunk.gradient_of_sum(dy, x.dtype)
            shares = _exp_relative_to(self._z(chunk, x, weight, bias), chunk.of_result(y))
            return shares.conj().mul_(chunk.of_result(dy)).to(x.dtype)

        fill = fill_stacked_gradients if groups.index is None else self._fill_routed_gradients
        pieces = chunks(groups, x, y, self._kernel)
        fill(z_gradient, pieces, x, weight, (x_grad, weight_grad, bias_grad))

    def _fill_routed_gradients(
        self,
        z_gradient: Callable[[Chunk], Tensor],
        pieces: list[Chunk],
        x: Tensor,
        weight: Tensor,
        gradients: Gradients,
    ) -> None:
        totals = [t if t is None else t.zero_() for t in map(_for_sums, gradients)]
        kernel, x, weight = self._kernel, x.conj(), weight.conj()
        for chunk in pieces:
            groups, dz, sums = chunk.groups, z_gradient(chunk).flatten(0, 1), chunk.of(*totals)
            rows, matrices, _ = chunk.of(x, weight, None)
            dx, dweight, dbias = parts = [t if t is None else x.new_empty(t.shape) for t in sums]
            if dx is not None:
                kernel.product(groups, dz, matrices, True, None, None, None, dx, None, None)
            if dweight is not None or dbias is not None:
                kernel.outer_product(
                    groups, rows, dz, matrices, None, None, dweight, None, None, dbias
                )
            for total, part in zip(sums, parts, strict=True):
                if part is not None:
                    total.add_(part)
        _copy_back(gradients, totals)
