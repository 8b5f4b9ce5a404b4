"""Faster methods for modules that only call others in turn.

Each `forward` takes the class's own first, for the calls that it leaves to that.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._ensemble.hooks import _feed_every_stack
from .._layers.stacked_linear import StackedLinearLayer
from .._torch.modules import bare_state, children_in_turn, has_only_pre_hook
from .sequences import FAST_DROPOUT, call_in_turn, may_fuse

Forward = Callable[[Any, Any], Any]


def sequential(original: Forward, module: Any, input: Any) -> Any:
    if not may_fuse(input):
        return original(module, input)
    return call_in_turn(children_in_turn(module), input, getattr(module, FAST_DROPOUT))


def call_sequential(module: Any, *args: Any, **kwargs: Any) -> Any:
    """This replaces `_call_impl`, to skip the hook of `stack` where it would change nothing.

    A stacked layer shares out its input by itself, and the hook would be a fifth of a small call.
    """
    if has_only_pre_hook(module, _feed_every_stack) and len(module):
        first = children_in_turn(module)[0]
        if type(first) is StackedLinearLayer and bare_state(first):
            return module.forward(*args, **kwargs)
    return nn.Module._call_impl(module, *args, **kwargs)


def tabm_backbone(original: Forward, module: Any, x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.dim() == 3 and may_fuse(x)):
        return original(module, x)
    return call_in_turn(tabm_children(module), x, getattr(module, FAST_DROPOUT))


def tabm_children(module: Any) -> list[nn.Module]:
    """Only TabM-mini's backbone has a layer before its blocks."""
    first, blocks = getattr(module, "affine", None), children_in_turn(module.blocks)
    return blocks if first is None else [first, *blocks]
