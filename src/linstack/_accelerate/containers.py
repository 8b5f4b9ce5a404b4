"""Faster methods for modules that only call others in turn."""

from typing import Any

from torch import Tensor, nn

from .._layers.stacked_linear import StackedLinearLayer
from .._members.stack_hooks import _feed_every_stack
from .._torch.hooks import bare_state, has_only_pre_hook
from .._torch.modules import CALL, children_in_turn
from .sequences import call_in_turn

_OTHER_RANK = "the input is not (rows, members, features)"


def sequential(module: Any, input: Any) -> Any:
    return call_in_turn(children_in_turn(module), input)


def call_sequential(module: Any, *args: Any, **kwargs: Any) -> Any:
    """This replaces torch's call, to skip the hook of `stack` where it would change nothing.

    A stacked layer shares out its input by itself, and the hook would be a fifth of a small call.
    """
    layers = children_in_turn(module) if has_only_pre_hook(module, _feed_every_stack) else None
    if layers and type(layers[0]) is StackedLinearLayer and bare_state(layers[0]):
        return module.forward(*args, **kwargs)
    return getattr(nn.Module, CALL)(module, *args, **kwargs)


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
