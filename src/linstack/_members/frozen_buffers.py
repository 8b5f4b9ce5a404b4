"""Keeps the running statistics of frozen members, which no optimizer moves but a call does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._objects.containers import Args

# What `reset_running_stats` writes into a norm.
_BLANK_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


class _KeepBuffers:
    """Undoes what a forward pass does to some rows of some buffers. A copy of it does nothing.

    It is both a pre-hook and a hook. `update_bn` resets a norm's statistics outside any call, so
    this also undoes such a reset when it next runs.
    """

    def __init__(
        self, owner: nn.Module | None = None, rows: Sequence[tuple[str, object]] = ()
    ) -> None:
        self._owner, self._rows = owner, rows
        self._is_a_norm = hasattr(owner, "reset_running_stats")
        self._must_restore = self._is_idle = False
        self.remember()

    def __call__(self, module: nn.Module, args: Args, *output: object) -> None:
        if self._is_idle:
            return
        if output:
            self.restore()
        else:
            self.save(module.training)

    @contextlib.contextmanager
    def around_a_whole_call(self) -> Iterator[None]:
        """For an `Ensemble`, which can neither vectorise nor watch what the hooks do."""
        self.save(is_training=True)
        self._is_idle = True
        try:
            yield
        finally:
            self._is_idle = False
            self.restore()

    def remember(self) -> None:
        self._saved = [buffer[rows].clone() for buffer, rows in self._tensors()]

    def save(self, is_training: bool = False) -> None:
        """A view or a member of the owner may be in training mode when the owner is not."""
        self._must_restore = is_training or (self._owner is not None and self._owner.training)
        self.undo_reset()
        if self._must_restore:
            self.remember()

    def restore(self) -> None:
        if self._must_restore:
            for (buffer, rows), values in zip(self._tensors(), self._saved, strict=True):
                buffer[rows] = values
        self._must_restore = False

    def undo_reset(self) -> None:
        """It does not branch on the values, for which a GPU would have to wait."""
        if not self._is_a_norm:
            return
        kept = zip(self._rows, self._tensors(), self._saved, strict=True)
        statistics = [
            (n, b, rows, old) for (n, _), (b, rows), old in kept if n in _BLANK_STATISTICS
        ]
        flags = [(buffer[rows] == _BLANK_STATISTICS[n]).all() for n, buffer, rows, _ in statistics]
        for _, buffer, rows, old in statistics:
            buffer[rows] = torch.where(torch.stack(flags).all(), old.to(buffer), buffer[rows])

    def _tensors(self) -> list[tuple[Tensor, Any]]:
        """Through `data`, because autograd may have saved a buffer and must not see it change."""
        return [(getattr(self._owner, name).data, rows) for name, rows in self._rows]

    def __reduce__(self) -> tuple[object, ...]:
        return _KeepBuffers, ()


class AfterLoading(_KeepBuffers):
    """Tells a `_KeepBuffers` that the values which it is to keep are now those of a checkpoint."""

    def __init__(self, keep: _KeepBuffers) -> None:
        self._keep = keep

    def __call__(self, *_: object) -> None:
        self._keep.remember()
