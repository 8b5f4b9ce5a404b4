"""Asks autograd's engine what the running backward pass is after."""

from collections.abc import Callable
from typing import Any

from torch import _C

_will_execute: Callable[[Any], bool] = getattr(_C, "_will_engine_execute_node", lambda node: True)


def _is_wanted(node: Any) -> bool | None:
    """None for a leaf whose gradient `autograd.grad` is to return, for which torch raises."""
    try:
        return _will_execute(node)
    except RuntimeError:
        return None


def really_needed(ctx: Any, needed: tuple[bool, ...]) -> tuple[bool, ...] | None:
    """`needed`, less those behind the first that this pass would drop, as an attack's does.

    A Function is told only which of its tensors require a gradient. None means that all are
    needed, and that it took torch's slow exception to find that out.
    """
    _, *nodes = [node for node, _ in ctx.next_functions if node is not None]
    is_last_wanted = not nodes or _is_wanted(nodes[-1])
    if is_last_wanted is not False:
        return needed if is_last_wanted else None
    wanted = (_is_wanted(node) is not False for node in nodes)
    return True, *[need and next(wanted) for need in needed[1:]]
