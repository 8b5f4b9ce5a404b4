"""The members' tensors of one name, and how a call takes them as one stacked tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._members.picks import Pick
from .._torch.batching import Placeholder
from .._torch.modules import count_as_a_parameter
from .refusal import NotVectorisable
from .stacked.rows import MemberRow


class Slot(Placeholder):
    """In a template, it takes the place of a tensor that each member has for itself.

    The `positions` of its methods are those of some members, or None for all of them.
    """

    number: int
    label: str
    sources: list[Tensor]  # Each member's tensor, or the one stacked tensor whose rows they are.
    _rows: list[int] | None  # Each member's row in that.

    @classmethod
    def of(cls, tensors: Sequence[Any], number: int, label: str) -> Any:
        slot: Any = cls()
        slot.number, slot.label, slot.sources, slot._rows = number, label, list(tensors), None
        if all(isinstance(t, MemberRow) and t.whole is tensors[0].whole for t in tensors):
            slot.sources, slot._rows = [tensors[0].whole], [t.member for t in tensors]
            slot._has_all_rows = slot._rows == list(range(len(tensors[0].whole)))
        count_as_a_parameter(slot, like=tensors[0])
        return slot

    @property
    def is_stacked(self) -> bool:
        return self._rows is not None

    def source(self, position: int) -> Tensor:
        return self.sources[0 if self.is_stacked else position]

    def gathered(self, positions: Sequence[int] | None) -> Tensor:
        if self._rows is None:
            tensors = _picked(self.sources, positions)
            if len({(t.dtype, t.requires_grad) for t in tensors}) > 1:
                raise NotVectorisable(
                    f"the members differ in the dtype or freezing of {self.label}"
                )
            return torch.stack(tensors)
        if positions is None and self._has_all_rows:  # type: ignore[attr-defined]
            return self.sources[0]
        return Pick(_picked(self._rows, positions)).rows(self.sources[0])

    def write_back(self, positions: Sequence[int] | None, values: Tensor) -> None:
        """Through `data`, because autograd may have saved the tensors, as batch norm does."""
        if self._rows is not None:
            Pick(_picked(self._rows, positions)).write_back(self.sources[0], values)
        else:
            for tensor, row in zip(_picked(self.sources, positions), values.unbind(), strict=True):
                tensor.data.copy_(row)


def _picked(items: list[Any], positions: Sequence[int] | None) -> list[Any]:
    return items if positions is None else [items[position] for position in positions]
