"""Faster `forward` methods for modules that only call others in turn.

Each takes the class's own `forward` first, for the calls that it leaves to that.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .sequences import FAST_DROPOUT, call_in_turn, may_fuse

Forward = Callable[[Any, Any], Any]


def sequential(original: Forward, module: Any, input: Any) -> Any:
    if not may_fuse(input):
        return original(module, input)
    return call_in_turn(module._modules.values(), input, getattr(module, FAST_DROPOUT))


def contents(module: Any) -> list[nn.Module]:
    return list(module._modules.values())


def tabm_backbone(original: Forward, module: Any, x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.dim() == 3 and may_fuse(x)):
        return original(module, x)
    return call_in_turn(tabm_children(module), x, getattr(module, FAST_DROPOUT))


def tabm_children(module: Any) -> list[nn.Module]:
    return [module.affine, *module.blocks] if "affine" in module._modules else list(module.blocks)
