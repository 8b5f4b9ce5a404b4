"""`aten` as a `Kernel`, for routed rows with no r or s.

It serves where autograd cannot: inside a compiled graph's operator, and inside a reduction.
"""

import torch
from torch import Tensor

from .._groups import Groups
from . import aten
from .packing import Packing


def prepare(groups: Groups) -> Groups:
    return groups


def product(
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    transposed: bool,
    input_scale: None,
    output_scale: None,
    bias: Tensor | None,
    y: Tensor,
    against: None,
    folded: None,
) -> None:
    y.copy_(aten.linear(x, weight.mT if transposed else weight, None, None, bias, groups))


def outer_product(
    groups: Groups,
    x: Tensor,
    dy: Tensor,
    weight: Tensor,
    r: None,
    s: None,
    weight_grad: Tensor | None,
    r_grad: None,
    s_grad: None,
    bias_grad: Tensor | None,
) -> None:
    if bias_grad is not None:
        _sum_by_group(groups, dy, bias_grad)
    if weight_grad is None:
        return
    if weight.dim() == 2:
        torch.mm(dy.T, x, out=weight_grad)
    elif aten.gathers_weights(x, weight):
        _sum_by_group(groups, dy.unsqueeze(2) * x.unsqueeze(1), weight_grad)
    else:
        packing = Packing(groups.of_rows(x), weight)
        (x_batch, x_blocks), (dy_batch, dy_blocks) = packing.packed(x), packing.packed(dy)
        torch.bmm(dy_batch.mT, x_batch, out=weight_grad)
        for stack, block in x_blocks.items():
            weight_grad[stack].addmm_(dy_blocks[stack].T, block)


def _sum_by_group(groups: Groups, rows: Tensor, total: Tensor) -> None:
    wide = torch.promote_types(rows.dtype, torch.float32)  # 16 bits would drop the later rows
    sums = torch.zeros_like(total, dtype=wide).index_add_(0, groups.of_rows(rows), rows.to(wide))
    total.copy_(sums)
