"""Sorts routed rows by group, once for the forward and the backward pass."""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from ..._op.spec import Routing
from .launch import launch

_BLOCK = 2048
# In our kernel each group reads the whole index twice. Up to these sizes, that is faster than the
# many launches of torch's sort.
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


def sort_rows(routing: Routing, groups: int) -> None:
    index, total = routing.index, routing.index.shape[0]
    if total <= _MOST_ROWS and total * groups <= _MOST_READS:
        order, starts = index.new_empty(total), index.new_empty(groups + 1)
        arguments = index, order, starts, total, index.stride(0)
        launch(_sort, groups + 1, index, *arguments, BLOCK=_BLOCK, num_warps=8)
    else:
        keys, order = index.int().sort(stable=True)
        firsts = torch.arange(groups + 1, dtype=keys.dtype, device=keys.device)
        starts = torch.searchsorted(keys, firsts)
    routing.order, routing.starts = order, starts
