"""Routed rows, sorted into tiles of one stack each. Unlike `Packing`, this never reads the index.

The tiles of stack k begin at starts[k] // height + k, where starts[k] rows belong to earlier
stacks. That leaves room for all of them, so their number does not depend on the index's values.
"""

import torch
from torch import Tensor

from ..._torch.calls import surely

# Copying a weight for a tile costs about as much as multiplying this many rows by it.
_ROWS_A_COPY = 256


def tile_height(rows: int, stacks: int) -> int:
    """A power of two that balances the padding against the copies of the weights."""
    height = 1
    while surely(2 * height * stacks <= rows) and surely(height**2 * stacks < rows * _ROWS_A_COPY):
        height *= 2
    return height


class Tiles:
    def __init__(self, index: Tensor, stacks: int) -> None:
        rows = index.shape[0]
        self._height = height = tile_height(rows, stacks)
        count = rows // height + stacks
        numbers = torch.arange(rows + stacks, device=index.device)
        sorted_index, order = index.sort(stable=True)
        starts = torch.searchsorted(sorted_index, numbers[:stacks])
        first_tiles = starts // height + numbers[:stacks]
        # This has the stack of each tile.
        self.stacks = torch.searchsorted(first_tiles[1:], numbers[:count], right=True)
        slots = numbers[:rows] - starts.sub(first_tiles, alpha=height)[sorted_index]
        self._slots = torch.empty_like(slots).scatter_(0, order, slots)

    def packed(self, rows: Tensor) -> Tensor:
        """As (tiles, height, width), padded with zeros."""
        count, width = self.stacks.shape[0], rows.shape[1]
        room = rows.new_zeros(count * self._height, width)
        return room.index_copy_(0, self._slots, rows).view(count, self._height, width)

    def unpacked(self, tiles: Tensor) -> Tensor:
        return tiles.flatten(0, 1).index_select(0, self._slots)
