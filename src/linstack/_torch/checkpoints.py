"""What `torch.utils.checkpoint` does around a call, as far as it can be seen from inside."""

from typing import Any

import torch
from torch import _C, Tensor
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()  # It is never entered, and so sets no hook.


def saved_tensors_hooks() -> Any:
    """The pair that packs and unpacks what autograd saves, or None. Checkpointing works so."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_in_backward() -> bool:
    return _TRACKER.is_bw


def may_be_recomputed() -> bool:
    """Whether this may be either pass of a checkpoint."""
    # A reentrant one calls from an `autograd.Function`, which turns off forward-mode gradients.
    is_in_a_function = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_a_function or is_in_backward() or saved_tensors_hooks() is not None


class HeldBack:
    """In this context, the hooks that are on get no saved tensor until `hand_over`."""

    def __enter__(self) -> "HeldBack":
        self._hooks = saved_tensors_hooks()
        self._boxes: list[list[Any]] = []  # Each has what was packed, and how to unpack it.
        if self._hooks is not None:
            self._own = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
            self._own.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        if self._hooks is not None:
            self._own.__exit__(*error)
            del self._own  # Its cycle would keep the tensors alive.

    def _pack(self, tensor: Tensor) -> list[Any]:
        self._boxes.append([tensor.detach(), lambda same: same])
        return self._boxes[-1]

    def hand_over(self) -> None:
        for box in self._boxes:
            box[:] = self._hooks[0](box[0]), self._hooks[1]


def _unpack(box: list[Any]) -> Tensor:
    return box[1](box[0])
