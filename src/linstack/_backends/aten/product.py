"""The product in the fastest arrangement of torch's operators. Autograd can differentiate it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._op.description import Op
from ..._op.reference import gathered, group_of_each_row
from ..._torch.calls import surely
from ..operands import Operands
from .packing import Packing
from .tiles import Tiles

Product = Callable[[Op, Operands], Tensor]
# Up to this many elements, gathering a weight for each row beats sorting the rows.
_GATHER_LIMIT_CPU = 1 << 19
_GATHER_LIMIT_ACCELERATOR = 1 << 23


def product(op: Op, operands: Operands) -> Tensor:
    return BY_LAYOUT[op.layout](op, operands)


def _stacked(op: Op, operands: Operands) -> Tensor:
    if operands.weight.dim() == 2:
        return with_shared_weight(operands)
    x = operands.x.transpose(0, 1)
    if x.shape[0] != op.groups:
        x = x.expand(op.groups, -1, -1)
    return batched(x, operands.weight, operands.bias).transpose(0, 1)


def _blocked(op: Op, operands: Operands) -> Tensor:
    x, weight, r, s, bias, _ = operands
    if r is None or s is None:  # Then there is a single group.
        return F.linear(x, weight, None if bias is None else bias.squeeze(0))
    (rows, inputs), outputs, in_blocks = x.shape, weight.shape[0], op.groups * op.block_rows
    if rows < in_blocks:
        return _row_by_row(op, operands)
    if rows > in_blocks:
        parts = x.split([in_blocks, rows - in_blocks])
        return torch.cat([_blocked(op, operands._replace(x=part)) for part in parts])
    # Scale whichever is smaller: each member's rows, or a copy of the weight for each member.
    if 2 * inputs * outputs >= op.block_rows * (inputs + outputs):
        return in_equal_blocks(op, operands)
    weights = weight * s.unsqueeze(2) * r.unsqueeze(1)
    return batched(x.view(op.groups, op.block_rows, inputs), weights, bias).view(rows, outputs)


def _row_by_row(op: Op, operands: Operands) -> Tensor:
    x, weight, r, s, bias, routing = operands
    index = group_of_each_row(op, x, routing)
    if weight.dim() == 2:
        r, s, bias = gathered(index, r, s, bias)
        return with_shared_weight(Operands(x, weight, r, s, bias))
    if gathers_weights(x, weight):
        return with_picked_weights(x.unsqueeze(1), weight, bias, index).squeeze(1)
    if not can_read(index):
        return in_tiles(op, operands)

    packing = Packing(index, weight)
    batch, blocks = packing.packed(x)
    parts = [batched(batch, weight, bias).flatten(0, 1)] if packing.depth else []
    if blocks:
        # One row of the bias may be aligned too loosely for cuBLAS to add it within the product.
        weights, biases = weight.unbind(), () if bias is None else bias.unbind()
        products = {k: F.linear(block, weights[k]) for k, block in blocks.items()}
        parts += [z.add_(biases[k]) if biases else z for k, z in products.items()]
    return packing.unpacked(parts)


BY_LAYOUT = {"stacked": _stacked, "blocked": _blocked, "routed": _row_by_row}


def in_tiles(op: Op, operands: Operands) -> Tensor:
    """Routed rows with a weight for each stack."""
    x, weight, _, _, bias, routing = operands
    tiles = Tiles(group_of_each_row(op, x, routing), op.groups)
    return tiles.unpacked(with_picked_weights(tiles.packed(x), weight, bias, tiles.stacks))


def with_picked_weights(x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor) -> Tensor:
    """Takes (K, rows, I) to (K, rows, O), with the weight and bias that `index` names for each."""
    if x.is_cpu:
        bias = None if bias is None else bias.index_select(0, index)
        return batched(x, weight.index_select(0, index), bias)
    # On a GPU the gradient of `index_select` uses atomics, and so does not repeat exactly.
    if bias is not None and surely(x.shape[1] == 1):  # The copy of the bias becomes the result.
        return bias[index.unsqueeze(1)].baddbmm_(x, weight[index].mT)
    return batched(x, weight[index], None if bias is None else bias[index])


def batched(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes (S, rows, I) to (S, rows, O)."""
    if bias is None:
        return torch.bmm(x, weight.mT)
    # MKL is slower when it also adds. It does not multiply 16-bit numbers.
    if x.is_cpu and x.element_size() > 2 and x.shape[2] > 32 and x.numel() > 1 << 16:
        return torch.bmm(x, weight.mT).add_(bias.unsqueeze(-2))
    return torch.baddbmm(bias.unsqueeze(-2), x, weight.mT)


def with_shared_weight(operands: Operands) -> Tensor:
    """One matrix product, where r, s and the bias broadcast against the rows."""
    x, weight, r, s, bias, _ = operands
    z = F.linear(x if r is None else x * r, weight)
    if s is None:
        return z if bias is None else z + bias
    if bias is None:
        return z * s
    # On a GPU, `addcmul` would save one launch, and its gradient would take two more.
    return torch.addcmul(bias, z, s) if x.is_cpu else (z * s).add_(bias)


def in_equal_blocks(op: Op, operands: Operands) -> Tensor:
    """Blocked rows with exactly one block for each group."""
    x, weight, r, s, bias, _ = operands
    if r is not None and s is not None:
        r, s = r.unsqueeze(1), s.unsqueeze(1)
    blocks = x.view(op.groups, op.block_rows, x.shape[1])
    bias = None if bias is None else bias.unsqueeze(1)
    return with_shared_weight(Operands(blocks, weight, r, s, bias)).flatten(0, 1)


def gathers_weights(x: Tensor, weight: Tensor) -> bool:
    """Whether routed rows are too few to sort."""
    limit = _GATHER_LIMIT_CPU if x.is_cpu else _GATHER_LIMIT_ACCELERATOR
    return x.shape[0] * weight.shape[1] * weight.shape[2] <= limit


def can_read(index: Tensor) -> bool:
    """Whether the host can learn its values."""
    return not (index.is_meta or (index.is_cuda and torch.cuda.is_current_stream_capturing()))
