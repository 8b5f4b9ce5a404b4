"""Sorts routed rows by group, once for the forward and the backward pass."""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from ..._groups import Groups
from .launch import launch

_BLOCK = 2048
# Each group reads the whole index twice. Up to here that beats the many launches of torch's sort.
_MOST_ROWS, _MOST_READS = 1 << 16, 1 << 25


@triton.jit(do_not_specialize=["total"])
def _sort(
    index: tensor, order: tensor, starts: tensor, total: tensor, stride: tensor, BLOCK: tl.constexpr
) -> None:
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, total, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        earlier += (tl.load(index + rows * stride, rows < total, group) < group).to(tl.int32)
    position = tl.sum(earlier)
    tl.store(starts + group, position)
    for first in range(0, total, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        mine = (tl.load(index + rows * stride, rows < total, -1) == group).to(tl.int32)
        tl.store(order + position + tl.cumsum(mine) - 1, rows, mine > 0)
        position += tl.sum(mine)


def prepare(groups: Groups) -> Groups:
    index, size = groups.index, groups.size
    assert index is not None
    total = index.shape[0]
    if total <= _MOST_ROWS and total * size <= _MOST_READS:
        order, starts = index.new_empty(total), index.new_empty(size + 1)
        launch(
            _sort,
            size + 1,
            index,
            index,
            order,
            starts,
            total,
            index.stride(0),
            BLOCK=_BLOCK,
            num_warps=8,
        )
    else:
        keys, order = index.int().sort(stable=True)
        starts = torch.searchsorted(
            keys, torch.arange(size + 1, dtype=keys.dtype, device=keys.device)
        )
    return Groups(size, 0, index, order, starts)
