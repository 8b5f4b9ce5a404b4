"""Sorts routed rows by group, once for the forward and the backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..._op.description import Routing
from ..._op.reference import settled
from .launch import Launch, launcher

_BLOCK = 2048
# In our kernel each group reads the whole index twice. Past these sizes, that is more work than
# the many launches of torch's sort.
_MOST_ROWS, _MOST_READS = 1 << 16, 1 << 25


@triton.jit
def _groups_at(index: tensor, rows: tensor, total: tensor, groups: tensor) -> tensor:
    found = tl.load(index, rows < total, 0)
    return tl.where(found < 0, found + groups, found)


@triton.jit(do_not_specialize=["total"])
def _sort(
    index: tensor, checked: tensor, order: tensor, starts: tensor,
    total: tensor, stride: tensor, groups: tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program finds the rows of one group. The last one checks and copies the index."""
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, total, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        found = _groups_at(index + rows.to(tl.int64) * stride, rows, total, groups)
        earlier += ((found < group) & (rows < total)).to(tl.int32)
        if group == groups:
            tl.device_assert((found >= 0) & (found < groups), "an index is out of range")
            tl.store(checked + rows, found, rows < total)
    position = tl.sum(earlier)
    tl.store(starts + group, position)
    for first in range(0, total, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        found = _groups_at(index + rows.to(tl.int64) * stride, rows, total, groups)
        mine = ((found == group) & (rows < total)).to(tl.int32)
        tl.store(order + position + tl.cumsum(mine) - 1, rows, mine > 0)
        position += tl.sum(mine)


# Triton leaves out assertions unless it is told to debug.
@launcher(_sort, debug=True, sanitize_overflow=False)
def _launch(groups: int, index: Tensor, *results: Tensor) -> Launch:
    return Launch(groups + 1, (len(index), index.stride(0), groups, _BLOCK), warps=8)


def sort_rows(routing: Routing, groups: int) -> tuple[Tensor, Tensor]:
    """The routing's `order` and `starts`."""
    if routing.order is None or routing.starts is None:
        index, total = routing.index, routing.index.shape[0]
        if total <= _MOST_ROWS and total * groups <= _MOST_READS:
            checked, order = index.new_empty(total), index.new_empty(total)
            starts = index.new_empty(groups + 1)
            _launch(groups, index, checked, order, starts)
            routing.index, routing.is_raw = checked, False
        else:
            keys, order = settled(routing, groups).int().sort(stable=True)
            firsts = torch.arange(groups + 1, dtype=keys.dtype, device=keys.device)
            starts = torch.searchsorted(keys, firsts)
        routing.order, routing.starts = order, starts
    return routing.order, routing.starts
