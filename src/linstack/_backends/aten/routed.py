"""Torch's operators as a `Kernel`, for routed rows with no r, s or epilogue.

It serves where autograd is switched off: inside the operator of a compiled graph, and in a fold.
"""

import torch
from torch import Tensor

from ..._op.reference import group_of_each_row
from ..._op.spec import Gradients, Operands, Spec
from .packing import Packing
from .product import can_read, gathers_weights, product
from .tiles import Tiles


def forward(spec: Spec, operands: Operands, y: Tensor) -> None:
    y.copy_(product(spec, operands))


def backward(spec: Spec, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients) -> None:
    x, weight, routing = operands.x, operands.weight, operands.routing
    index = group_of_each_row(spec, x, routing)
    if into.x is not None:
        forward(spec, Operands(dy, weight.mT, routing=routing), into.x)
    if into.bias is not None:
        _sum_by_group(index, dy, into.bias)
    if into.weight is None:
        return
    if weight.dim() == 2:
        torch.mm(dy.T, x, out=into.weight)
    elif gathers_weights(x, weight):
        _sum_by_group(index, dy.unsqueeze(2) * x.unsqueeze(1), into.weight)
    elif not can_read(index):
        tiles = Tiles(index, spec.groups)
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
