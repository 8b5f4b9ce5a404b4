"""Asks autograd's engine what the running backward pass is after."""

from collections.abc import Callable
from typing import Any

from torch import _C

_will_execute: Callable[[Any], bool] = getattr(_C, "_will_engine_execute_node", lambda node: True)


def _is_wanted(node: Any) -> bool:
    try:
        return _will_execute(node)
    except RuntimeError:  # It raises for a leaf whose gradient `autograd.grad` is to return.
        return True


def really_needed(ctx: Any, needed: tuple[bool, ...]) -> tuple[bool, ...]:
    """`needed`, less those behind the first that this pass would drop, as an attack's does.

    A Function is told only which of its tensors require a gradient.
    """
    _, *nodes = [node for node, _ in ctx.next_functions if node is not None]
    if not nodes or _is_wanted(nodes[-1]):
        return needed
    wanted = map(_is_wanted, nodes)
    return True, *[need and next(wanted) for need in needed[1:]]
