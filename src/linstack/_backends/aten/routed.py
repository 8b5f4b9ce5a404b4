"""Torch's operators as a `Kernel`, for routed rows with no r, s or reduction.

It serves where autograd is switched off: in the operators of a compiled graph, and in a reduction.
"""

import torch
from torch import Tensor

from ..._op.description import Op
from ..._op.reference import group_of_each_row
from ..operands import Gradients, Operands
from .packing import Packing
from .product import can_read, gathers_weights, product
from .tiles import Tiles


def forward(op: Op, operands: Operands, y: Tensor) -> None:
    y.copy_(product(op, operands))


def backward(op: Op, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients) -> None:
    x, weight, routing = operands.x, operands.weight, operands.routing
    index = group_of_each_row(op, x, routing)
    if into.x is not None:
        forward(op, Operands(dy, weight.mT, routing=routing), into.x)
    if into.bias is not None:
        _sum_by_group(index, dy, into.bias)
    if into.weight is None:
        return
    if weight.dim() == 2:
        torch.mm(dy.T, x, out=into.weight)
    elif gathers_weights(x, weight):
        _sum_by_group(index, dy.unsqueeze(2) * x.unsqueeze(1), into.weight)
    elif not can_read(index):
        tiles = Tiles(index, op.groups)
        _sum_by_group(tiles.stacks, tiles.packed(dy).mT @ tiles.packed(x), into.weight)
    else:
        packing = Packing(index, weight)
        (x_batch, x_blocks), (dy_batch, dy_blocks) = packing.packed(x), packing.packed(dy)
        torch.bmm(dy_batch.mT, x_batch, out=into.weight)
        for stack, block in x_blocks.items():
            into.weight[stack].addmm_(dy_blocks[stack].T, block)


def _sum_by_group(index: Tensor, rows: Tensor, total: Tensor) -> None:
    # A sum that is kept in 16 bits soon becomes too large for the later rows to change it.
    wide = torch.promote_types(rows.dtype, torch.float32)
    sums, rows = total.new_zeros(total.shape, dtype=wide), rows.to(wide)
    # Each of these two repeats exactly on one kind of device, and uses atomics on the other.
    if rows.is_cpu:
        total.copy_(sums.index_add_(0, index, rows))
    else:
        total.copy_(sums.index_put_((index,), rows, accumulate=True))
