"""Remembers the modules whose gradients are differentiated again, as in a gradient penalty.

A kernel cannot do that, so the forward pass is repeated in plain torch. Such a module is better off
with torch's own operators from the start.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from .._torch.checkpoints import saved_tensors_hooks
from .._torch.names import NO_VMAP
from .context import forced

REASON = "its gradient has been differentiated again, which torch's own operators do faster"
# The same module often also takes inputs without a gradient, and those calls may stay ours. So each
# module has the values of `x.requires_grad` with which it has happened.
_SEEN: weakref.WeakKeyDictionary[nn.Module, set[bool]] = weakref.WeakKeyDictionary()


def follow(y: Tensor, module: nn.Module) -> Tensor:
    """y, which an eager op has computed in the module's place."""
    if isinstance(node := y.grad_fn, BackwardCFunction):
        node.module = weakref.ref(module)
    return y


def record(node: Any, x_needs_gradient: bool) -> None:
    """Call this from a backward pass that is itself differentiated."""
    if hasattr(node, "module") and (module := node.module()) is not None:
        _SEEN.setdefault(module, set()).add(x_needs_gradient)


def is_expected(module: nn.Module, x: Tensor) -> bool:
    """For an eager call. A checkpoint never steps aside, so that its two passes agree."""
    if not (_SEEN and x.requires_grad in _SEEN.get(module, ())):
        return False
    # The private name that shows a checkpoint is among those of vmap.
    may_be_a_checkpoint = NO_VMAP or saved_tensors_hooks() is not None
    return torch.is_grad_enabled() and forced.name == "auto" and not may_be_a_checkpoint
