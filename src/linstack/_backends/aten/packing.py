"""Routed rows, sorted into blocks that torch's matrix products can take.

The first `depth` rows of every stack go into one padded batch. A longer stack adds a block, and a
call, of its own.
"""

import torch
from torch import Tensor

# One more call, and moving one element, cost as much as this many multiply-adds.
_CALL_CPU, _CALL_ACCELERATOR, _MOVE = 1 << 21, 1 << 28, 32


class Packing:
    def __init__(self, index: Tensor, weight: Tensor) -> None:
        self._stacks = stacks = len(weight)
        sorted_index, order = index.sort(stable=True)
        starts = torch.searchsorted(sorted_index, torch.arange(stacks + 1, device=index.device))
        counts = starts.diff().tolist()
        self.depth = depth = _cheapest_depth(counts, weight)
        self._extra = {stack: count - depth for stack, count in enumerate(counts) if count > depth}

        position = torch.arange(len(index), device=index.device) - starts[sorted_index]
        is_extra = position >= depth
        slots = torch.where(
            is_extra, is_extra.cumsum(0) + (stacks * depth - 1), sorted_index * depth + position
        )
        self._slots = torch.empty_like(slots).scatter_(0, order, slots)

    def packed(self, rows: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """The batch, (stacks, depth, width), and the block of each longer stack."""
        sizes, width = [self._stacks * self.depth, *self._extra.values()], rows.shape[1]
        room = rows.new_zeros(sum(sizes), width)
        batch, *blocks = room.index_copy_(0, self._slots, rows).split(sizes)
        by_stack = dict(zip(self._extra, blocks, strict=True))
        return batch.view(self._stacks, self.depth, width), by_stack

    def unpacked(self, parts: list[Tensor]) -> Tensor:
        """The rows of the flattened batch and of the blocks, in their first order again."""
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, self._slots)


def _cheapest_depth(counts: list[int], weight: Tensor) -> int:
    stacks, outputs, inputs = weight.shape
    call = _CALL_CPU if weight.is_cpu else _CALL_ACCELERATOR
    row = outputs * inputs + _MOVE * (outputs + inputs)
    rows = sum(counts)
    costs: dict[int, int] = {}
    in_longer_stacks = 0
    for longer, depth in enumerate([*sorted(counts, reverse=True), 0]):
        all_rows = stacks * depth + in_longer_stacks - longer * depth
        if all_rows <= 4 * rows or not depth:  # The padding must not dwarf the batch.
            costs.setdefault(depth, all_rows * row + longer * call)
        in_longer_stacks += depth
    return min(costs, key=costs.__getitem__)
