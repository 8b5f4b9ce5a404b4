"""Finds the tensors of a model that have a member axis. It is always dim 0."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from .._arguments.checks import check_module, label
from .._layers.members import HasMembers, own_tensors
from .copies import Model, copy_with
from .shards import check_not_flattened, check_not_sharded

# `stack` leaves this attribute on a user's module whose own tensors it stacked. It maps the name of
# each to the shape that it has in one model.
PLAIN_SHAPES = "_linstack_plain_shapes"


class OneMember(nn.Module):
    """The parametrization through which `member_view` shows one member of a tensor."""

    def __init__(self, member: int) -> None:
        super().__init__()
        self.member = member

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor[self.member : self.member + 1]


def member_tensors(
    model: nn.Module, views: bool = False
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each with its module and name. With `views`, also what a `member_view` shows a part of."""
    for path, module in model.named_modules():
        check_not_flattened(module)
        stacked = vars(module).get(PLAIN_SHAPES, ())
        if not (isinstance(module, HasMembers) or stacked):
            continue
        tensors = own_tensors(module)
        for name, steps in getattr(module, "parametrizations", {}).items():
            if not isinstance(steps[0], OneMember):
                raise ValueError(
                    f"cannot tell the members apart in {label(path, module)}: "
                    f"its {name} is parametrized"
                )
            if not views:
                raise ValueError("expected a whole ensemble, got a member_view of one")
            tensors[name] = steps.original
        for name, tensor in tensors.items():
            if not stacked or name in stacked:
                yield module, name, tensor


def member_counts(model: nn.Module, views: bool = False) -> set[int]:
    """The numbers of members that linstack's layers in `model` have."""
    check_module(model)
    counts = {len(tensor) for _, _, tensor in member_tensors(model, views)}
    return counts | {
        module.member_count
        for module in model.modules()
        if isinstance(module, HasMembers) and not (views and counts)
    }


def count_members(model: nn.Module) -> int:
    return only_count(model, member_counts(model))


def only_count(model: nn.Module, counts: set[int]) -> int:
    if not counts:
        raise ValueError(f"expected a model with linstack's layers, got {type(model).__name__}")
    if len(counts) > 1:
        raise ValueError(f"expected one number of members throughout, got {sorted(counts)}")
    return counts.pop()


def resized(
    model: Model, count: int, resize: Callable[[Tensor], Tensor], kept: Iterable[object] = ()
) -> Model:
    """A copy for `count` members, with `resize` of each member tensor. What is `kept` is shared."""
    check_not_sharded(model)
    replacements = {id(thing): thing for thing in kept}
    replacements |= {id(tensor): resize(tensor) for _, _, tensor in member_tensors(model)}
    result = copy_with(model, replacements)
    for module in result.modules():
        if attribute := getattr(type(module), "count_attribute", None):
            setattr(module, attribute, count)
    return result
