"""Faster methods for modules that only call others in turn."""

from typing import Any

from torch import Tensor, nn

from .._layers.stacked_linear import StackedLinearLayer
from .._members.stack_hooks import _feed_every_stack
from .._torch.hooks import bare_state, call_that_skips
from .._torch.modules import children_table
from .sequences import call_in_turn

_OTHER_RANK = "the input is not (rows, members, features)"


def _may_skip(module: nn.Module, hook: object) -> bool:
    """A stacked layer shares out its input by itself, and the hook would be a fifth of a call."""
    if hook is not _feed_every_stack:
        return False
    first = next(iter(children_table(module).values()), None)
    return type(first) is StackedLinearLayer and bare_state(first) is not None


call_sequential = call_that_skips(_may_skip)


def blocks(module: Any, x: Tensor) -> Any:
    if x.dim() != 3:
        return _OTHER_RANK
    return call_in_turn(module.blocks, x)


def affine_and_blocks(module: Any, x: Tensor) -> Any:
    if x.dim() != 3:
        return _OTHER_RANK
    return call_in_turn([module.affine, *module.blocks], x)


def blocks_and_output(module: Any, x: Tensor) -> Any:
    last = [] if module.output is None else [module.output]
    return call_in_turn([*module.blocks, *last], x)
