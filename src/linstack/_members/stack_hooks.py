"""The hooks through which the result of `stack` gives one input to all its members."""

from collections.abc import Callable

from torch import Tensor, nn

from .._layers.members import HasMembers
from .._objects.containers import Args, Arguments, Kwargs, map_tensors
from .._stored import old_stack_subset
from .._torch.calls import hidden_from_jit_trace
from .._torch.hooks import call_hooks
from .._torch.modules import first_inside


def is_made_by_stack(module: nn.Module) -> bool:
    return any(hook in (_feed_every_stack, _copy_for_every_stack) for hook in call_hooks(module))


def _feed_every_stack(model: nn.Module, args: Args, kwargs: Kwargs) -> Arguments:
    """Expand (..., 1, I) inputs, so that dropout differs by member and `cat` finds equal sizes."""
    if len(args) == 1 and type(args[0]) is Tensor and not kwargs:  # This is the usual call.
        return (_expanded(args[0], _count(model)),), kwargs
    return _fed(model, args, kwargs, _expanded)


def _copy_for_every_stack(model: nn.Module, args: Args, kwargs: Kwargs) -> Arguments:
    """The same for a model that writes to its input, of which each member then needs its own."""

    def copied(x: Tensor, count: int) -> Tensor:
        return _expanded(x, count).contiguous() if _has_one_stack(x) else x

    return _fed(model, args, kwargs, copied)


def _count(model: nn.Module) -> int:
    return first_inside(model, HasMembers).member_count


def _expanded(x: Tensor, count: int) -> Tensor:
    return x.expand((*x.shape[:-2], count, -1)) if _has_one_stack(x) else x


@hidden_from_jit_trace
def _has_one_stack(x: Tensor) -> bool:
    return x.dim() >= 2 and x.shape[-2] == 1


def _fed(
    model: nn.Module, args: Args, kwargs: Kwargs, feed: Callable[[Tensor, int], Tensor]
) -> Arguments:
    subset, count = old_stack_subset(model, args, kwargs, _count(model))
    return map_tensors(lambda x: x if x is subset else feed(x, count), (args, kwargs))
