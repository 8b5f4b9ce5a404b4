"""Some members of an ensemble, and their rows of its tensors."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


class Pick:
    """The members that a `member_view` shows, in order."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        steps = {b - a for a, b in itertools.pairwise(members)} or {1}
        step = steps.pop()
        # Evenly spaced rows, such as any two in rising order, need no copy.
        self._slice = None if steps or step < 1 else slice(members[0], members[-1] + 1, step)
        self.is_adjacent = self._slice is not None and step == 1
        self._indices: dict[torch.device, Tensor] = {}

    def rows(self, tensor: Tensor) -> Tensor:
        if self._slice is not None:
            return tensor[self._slice]
        if torch.compiler.is_dynamo_compiling():
            return tensor[list(self.members)]
        if (index := self._indices.get(tensor.device)) is None:
            with torch.inference_mode(False):  # A later call may save it for the backward pass.
                index = torch.tensor(self.members, device=tensor.device)
            if type(index) is Tensor:  # An exporter makes one without values.
                self._indices[tensor.device] = index
        return tensor.index_select(0, index)

    def buffer_rows(self, buffer: Tensor) -> Tensor:
        """Batch norm needs them contiguous. Unless they are adjacent they need a `write_back`."""
        return self.rows(buffer).contiguous()

    def write_back(self, tensor: Tensor, rows: Tensor) -> None:
        """Through `data`, because autograd may have saved the tensor and must not see it change."""
        tensor.data[list(self.members)] = rows.detach()
