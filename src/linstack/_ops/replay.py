"""Gradients from autograd's own record of a forward pass in plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import is_lazy_zero, needs_plain_torch


def is_needed(dy: Tensor, is_operator: bool = False) -> bool:
    """Whether this backward pass is itself differentiated, or its `dy` is batched or the like.

    For an operator, torch's dispatcher sees to such a `dy`.
    """
    if torch.is_grad_enabled():
        return True
    return not is_operator and (needs_plain_torch(dy) or is_lazy_zero(dy))


def gradients(
    function: Callable[..., Tensor],
    operands: Sequence[Tensor | None],
    needed: Sequence[bool],
    dy: Tensor,
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart operands that are one tensor, or that were computed from each other.
        views: list[Any] = [t if t is None else t.view_as(t) for t in operands]
        # An operand may be a stand-in for one that was not kept, and then has no history.
        wanted = [view.requires_grad_() for view, need in zip(views, needed, strict=True) if need]
        y = function(*views)
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(found) if need else None for need in needed]
