"""Why linstack did not run a module, as far as the module itself can tell. `explain` asks."""

from torch import nn

from .._layers.members import HasMembers
from .._other_packages.matching import Match, match_of
from .._torch.hooks import call_changers
from .._torch.patches import patched_function
from .accelerate import (
    can_join_a_run,
    has_a_run,
    obstacle_for,
    packages_with_layers,
    should_warn_of,
)
from .readers import read
from .subclass import is_accelerated
from .torch_layers import faster_class

_NOT_ACCELERATED = "it is not accelerated; call linstack.accelerate(model)"


class Reasons:
    def __init__(self, model: nn.Module) -> None:
        self._packages = packages_with_layers(model.modules())

    def _match_of(self, module: nn.Module) -> Match | None:
        match = match_of(module)
        is_a_namesake = match and match.obstacle and not should_warn_of(match, self._packages)
        return None if is_a_namesake else match

    def not_accelerated(self, module: nn.Module) -> str | None:
        """None unless the module is of a known class, and `accelerate` has not changed it."""
        if faster_class(module):
            return _NOT_ACCELERATED
        match = self._match_of(module)
        if match is None or is_accelerated(module):
            return None
        if match.row.kind is None:
            return _no_faster_form(module)
        if match.row.kind == "sequential" and not has_a_run(module, fast_dropout=False):
            return None
        return obstacle_for(module, match) or _NOT_ACCELERATED

    def not_fused(self, module: nn.Module, caller: nn.Module | None, noted: str | None) -> str:
        """`noted` is the reason that the caller gave during the call, if it gave one."""
        if isinstance(module, HasMembers):
            return "this call of linstack's layer takes only torch's own operators"
        if not can_join_a_run(module):
            return _no_faster_form(module)
        if call_changers(module):
            return "it has a hook or its own forward, which a fused run would skip"
        if name := patched_function(type(module)):
            return f"torch's {name} was replaced, which a fused run would skip"
        if read(module) is None:
            return "it has options or tensors that a fused run does not take"
        if noted is not None:
            return noted
        if caller is None:
            return "there is no other layer to fuse it with"
        if self.not_accelerated(caller):
            return "the module that calls it is not accelerated"
        if self._match_of(caller) is not None:
            return "there is no neighbour to fuse it with, or it has nothing to do in this mode"
        return (
            f"the forward of {type(caller).__name__} calls it by itself; layers that follow each "
            "other are fused in a plain nn.Sequential"
        )


def _no_faster_form(module: nn.Module) -> str:
    return f"linstack has no faster form of {type(module).__name__}"
