"""Some members of an ensemble, and their rows of its tensors."""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._torch.batching import version
from .._torch.modules import tables
from .axis import WHOLE
from .shards import is_sharded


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


class Picked(dict[str, Any]):
    """A module's table of tensors, in which `weight` gives the picked rows of `whole_weight`.

    It lists only the latter, so that what saves, moves or exchanges tensors finds the whole ones.
    """

    pick: Pick
    _source: dict[str, Any]
    _stand_in: Callable[[Tensor, bool], Tensor] | None

    @classmethod
    def of(
        cls,
        tensors: dict[str, Any],
        names: Collection[str],
        pick: Pick,
        stand_in: Callable[[Tensor, bool], Tensor] | None = None,
    ) -> "Picked":
        table = cls({WHOLE * (name in names) + name: t for name, t in tensors.items()})
        table.pick, table._source, table._stand_in = pick, tensors, stand_in
        if stand_in is not None:
            for key, tensor in table.items():
                table[key] = None if tensor is None else stand_in(tensor, key.startswith(WHOLE))
        return table

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or super().__contains__(WHOLE + name)

    def __getitem__(self, name: str) -> Any:
        if not super().__contains__(name):
            return self.rows(WHOLE + name)
        tensor = super().__getitem__(name)
        if type(tensor) is nn.Parameter or not is_sharded(tensor):
            return tensor
        # FSDP2 puts the gathered parameter into the model's own table, just before it is used.
        tensor = self._source[name if name in self._source else name.removeprefix(WHOLE)]
        return tensor if self._stand_in is None else self._stand_in(tensor, name.startswith(WHOLE))

    def rows(self, key: str) -> Tensor:
        return self.pick.rows(self[key])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Picked":
        return self.of(copy.deepcopy(dict(self.items()), memo), (), self.pick)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(
            "a member_view cannot be pickled: save the model, or select_members of it"
        )


class PickedBuffers(Picked):
    in_use: dict[str, Tensor] | None = None

    def rows(self, key: str) -> Tensor:
        return self.pick.buffer_rows(self[key]) if self.in_use is None else self.in_use[key]


def forward_on_copied_buffers(replica: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Rows that are not adjacent are copies, from which running statistics must be put back."""
    buffers: Any = tables(replica)[1]
    buffers.in_use = {key: buffers.rows(key) for key in buffers if key.startswith(WHOLE)}
    try:
        return type(replica).forward(replica, *args, **kwargs)
    finally:
        for key, rows in buffers.in_use.items():
            # Batch norm writes without counting a version, and compiled code cannot read one.
            if replica.training or torch.compiler.is_dynamo_compiling() or version(rows):
                buffers.pick.write_back(buffers[key], rows)
        buffers.in_use = None
