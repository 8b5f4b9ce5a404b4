"""Chooses the members for a batch that has fewer rows than there are members."""

import torch
from torch import Tensor

from .._objects.containers import tensors_in
from .._objects.references import Cache
from .._torch import checkpoints
from .._torch.calls import is_exported
from .._torch.names import NO_VMAP


class Rotation(Cache):
    def __init__(self) -> None:
        # These are tensors, so that compiled code can move on without being compiled again.
        self._first = self._next = torch.zeros((), dtype=torch.int64, device="cpu")
        self._is_held = False

    def take(self, rows: int, members: int) -> Tensor:
        is_compiled = torch.compiler.is_compiling()
        first = self._next
        if not (is_compiled or NO_VMAP) and (self._is_held or checkpoints.is_in_backward()):
            first = self._first
        if not is_exported():
            self._first, self._next = first, (first + rows) % members
        return (first + torch.arange(rows, device="cpu")) % members

    def hold_if_repeated(self, output: object) -> None:
        """A checkpoint must repeat a call with the same members, so they stay until then."""
        if NO_VMAP or not checkpoints.may_be_recomputed():
            return
        self._is_held = not checkpoints.is_in_backward()
        if trained := [tensor for tensor in tensors_in(output) if tensor.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(trained, self._release, mode="any")

    def _release(self, gradient: Tensor) -> None:
        self._is_held = False
