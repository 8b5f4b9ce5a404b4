"""Reductions over stacks, a chunk of the wide tensor at a time. This module is a `Reducer`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._groups import Groups
from .linear import linear

# Elements of a chunk: on a CPU it should stay in cache, on a GPU outlast the launch of its kernels.
_CHUNK_CPU = 1 << 20
_CHUNK_ACCELERATOR = 1 << 24
_LEAST_ROWS, _LEAST_COLUMNS = 128, 256  # fewer would make a poor matrix product
# A term this far below the total counts as zero, for subnormal numbers are slow on a CPU.
_NEGLIGIBLE = -64 * math.log(2)


class _Chunk(NamedTuple):
    rows: slice  # of the result
    columns: slice
    x_rows: slice
    groups: Groups
    terms: int

    def of(self, x: Any, weight: Any, bias: Any) -> list[Any]:
        """This chunk's part of the operands, or of their gradients."""
        places = self.x_rows, (..., self.columns, slice(None)), (..., self.columns)
        return [t if t is None else t[at] for t, at in zip((x, weight, bias), places, strict=True)]

    def z(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        z = linear(x, weight, None, None, bias, self.groups)
        return z if z.dim() == 3 else z.unflatten(0, (-1, self.terms))


def _chunks(groups: Groups, x: Tensor, y: Tensor) -> Iterator[_Chunk]:
    results, outputs = y.shape
    step = x.shape[0] // results
    terms = groups.size if groups.index is None else step
    elements = _CHUNK_CPU if x.is_cpu else _CHUNK_ACCELERATOR
    width = min(outputs, max(_LEAST_COLUMNS, elements // (results * terms)))
    height = max(_LEAST_ROWS, elements // (width * terms))
    for row in range(0, results, height):
        x_rows = slice(row * step, (row + height) * step)
        part = groups if groups.index is None else Groups(groups.size, index=groups.index[x_rows])
        for column in range(0, outputs, width):
            yield _Chunk(
                slice(row, row + height), slice(column, column + width), x_rows, part, terms
            )


def _exp_relative_to(z: Tensor, top: Tensor) -> Tensor:
    """exp(z - top) in top's dtype. It may overwrite z."""
    gaps = z.to(top.dtype).sub_(top)
    if gaps.dtype != torch.float32 or not gaps.is_cpu:
        return gaps.exp_()
    return torch.threshold_(gaps.clamp_min_(_NEGLIGIBLE - 1).exp_(), math.exp(_NEGLIGIBLE), 0)


def prepare(groups: Groups) -> Groups:
    return groups


def reduce(
    groups: Groups, x: Tensor, weight: Tensor, bias: Tensor | None, logsumexp: bool, y: Tensor
) -> None:
    for chunk in _chunks(groups, x, y):
        z, result = chunk.z(*chunk.of(x, weight, bias)), y[chunk.rows, chunk.columns]
        if logsumexp:
            top = z.real.amax(1, keepdim=True).nan_to_num_(0, 0, 0).to(y.dtype)
            torch.add(_exp_relative_to(z, top).sum(1).log_(), top.squeeze(1), out=result)
        else:
            result.copy_(z.sum(1, dtype=y.dtype))


def reduce_backward(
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
    gradients = x_grad, weight_grad, bias_grad
    # Chunks are added up in y's dtype, which is never a 16-bit one.
    totals = [grad if grad is None else grad.to(y.dtype).zero_() for grad in gradients]
    y = y.masked_fill(y == -math.inf, 0)  # where every term is -inf, each gets a gradient of zero
    for chunk in _chunks(groups, x, y):
        operands: list[Any] = [t if t is None else t.detach() for t in chunk.of(x, weight, bias)]
        pairs = zip(operands, chunk.of(*totals), strict=True)
        wanted = {operand.requires_grad_(): total for operand, total in pairs if total is not None}
        with torch.enable_grad():
            z = chunk.z(*operands)
        dz = dy[chunk.rows, None, chunk.columns]
        if logsumexp:
            dz = _exp_relative_to(z.detach(), y[chunk.rows, None, chunk.columns]).conj().mul_(dz)
        parts = torch.autograd.grad(z, list(wanted), dz.to(z.dtype).expand_as(z))
        for total, part in zip(wanted.values(), parts, strict=True):
            total.add_(part)
    for grad, total in zip(gradients, totals, strict=True):
        if grad is not None and total is not None:
            grad.copy_(total)
