"""How the rows of an input are divided among stacks or members."""

from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    """Which of `size` groups each row of x belongs to. There are three layouts.

    Stacked: x is (rows, size, I), or (rows, 1, I) when all groups see the same rows.
    Blocked: x is (rows, I), and row j belongs to group j // run % size; rows <= 2 * size * run.
    Routed:  x is (rows, I), and row j belongs to group index[j], an int64 from 0 to size - 1.
    """

    size: int
    run: int = 0
    index: Tensor | None = None  # type: ignore[assignment]  # hides tuple.index
    # From `Kernel.prepare`: group g has the routed rows order[starts[g] : starts[g + 1]].
    order: Tensor | None = None
    starts: Tensor | None = None

    def of_rows(self, x: Tensor) -> Tensor:
        """The group of each row of a blocked or routed x."""
        if self.index is not None:
            return self.index
        return torch.arange(x.shape[0], device=x.device) // self.run % self.size
