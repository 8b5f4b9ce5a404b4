"""The hooks that linstack leaves on users' modules. Pickles name them as `linstack.<name>`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._layers.members import HasMembers
from .._torch_internals import untraced
from .containers import map_tensors


def _feed_every_stack(model: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Expand (..., 1, I) inputs, so that dropout differs by member and `cat` finds equal sizes."""
    count = next(m for m in model.modules() if isinstance(m, HasMembers)).member_count

    def expand(x: Tensor) -> Tensor:
        return x.expand(*x.shape[:-2], count, -1) if _has_one_stack(x) else x

    return map_tensors(expand, (args, kwargs))


@untraced
def _has_one_stack(x: Tensor) -> bool:
    return x.dim() >= 2 and x.shape[-2] == 1


class _KeepBuffers:
    """Undoes what a forward pass does to some rows of some buffers. A copy of it does nothing.

    It is both a pre-hook and a hook.
    """

    def __init__(self, owner: Any = None, rows: Sequence[tuple[str, Any]] = ()) -> None:
        self._owner, self._rows = owner, rows
        self._saved: list[Tensor] = []

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        # `data`, because autograd may have saved the buffer and must not see it change.
        buffers = [(getattr(self._owner, name).data, rows) for name, rows in self._rows]
        if not output:
            self._saved = [buffer[rows].clone() for buffer, rows in buffers if module.training]
            return
        for (buffer, rows), values in zip(buffers, self._saved, strict=False):
            buffer[rows] = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeepBuffers, ()
