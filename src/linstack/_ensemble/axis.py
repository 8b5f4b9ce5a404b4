"""Finds the tensors of a model that have a member axis. It is always dim 0."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from .._arguments.checks import check_module, label
from .._layers.members import HasMembers
from .._torch.modules import children_table, tables
from .shards import check_not_flattened

# `stack` leaves this attribute on a user's module whose own tensors it stacked. It maps the name of
# each to the shape that it has in one model.
PLAIN_SHAPES = "_linstack_plain_shapes"
# `member_view` leaves this attribute on each module with members.
IS_A_VIEW = "_linstack_is_a_view"


def outer_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules`, less those inside an `Ensemble`, which answers for them."""
    check_module(model)
    found: dict[str, nn.Module] = {}
    seen = {id(None)}

    def visit(path: str, module: nn.Module) -> None:
        found[path] = module
        seen.add(id(module))
        if not (isinstance(module, HasMembers) and module.holds_whole_models):
            for name, child in children_table(module).items():
                if id(child) not in seen:
                    visit(f"{path}.{name}" if path else name, child)

    visit("", model)
    return found


def names_with_members(path: str, module: nn.Module) -> Collection[str] | None:
    """Of the module's own tensors. None if it has no members."""
    parameters, buffers, state = tables(module)
    if not isinstance(module, HasMembers) and PLAIN_SHAPES not in state:
        return None
    for name in children_table(module).get("parametrizations", ()):
        raise ValueError(
            f"cannot tell the members apart in {label(path, module)}: its {name} is parametrized"
        )
    names = [name for name, t in (*parameters.items(), *buffers.items()) if t is not None]
    return [name for name in names if name in state.get(PLAIN_SHAPES, names)]


def member_tensors(
    model: nn.Module, views: bool = False
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each with its module and name. With `views`, also what a `member_view` shows a part of."""
    return _member_tensors(outer_modules(model), views)


def _member_tensors(
    modules: dict[str, nn.Module], views: bool, with_inner: bool = True
) -> Iterator[tuple[nn.Module, str, Tensor]]:
    check_not_flattened(modules.values())
    for path, module in modules.items():
        if (names := names_with_members(path, module)) is None:
            continue
        parameters, buffers, state = tables(module)
        if IS_A_VIEW in state and not views:
            raise ValueError("expected a whole ensemble, got a member_view of one")
        for name in names:
            yield module, name, (parameters if name in parameters else buffers).get(name)  # type: ignore[misc]
        if with_inner and isinstance(module, HasMembers):
            yield from module.inner_tensors()


def member_counts(model: nn.Module, views: bool = False) -> set[int]:
    """The numbers of members that linstack's layers in `model` have."""
    return _counts(outer_modules(model), views)


def _counts(modules: dict[str, nn.Module], views: bool) -> set[int]:
    counts = {tensor.shape[0] for _, _, tensor in _member_tensors(modules, views, with_inner=views)}
    if views and counts:
        return counts
    return counts | {m.member_count for m in modules.values() if isinstance(m, HasMembers)}


def count_members(model: nn.Module) -> int:
    return count_among(model, outer_modules(model))


def count_among(model: nn.Module, modules: dict[str, nn.Module]) -> int:
    """`count_members`, for a caller that has the `outer_modules` already."""
    return only_count(model, _counts(modules, views=False))


def only_count(model: nn.Module, counts: set[int]) -> int:
    if not counts:
        raise ValueError(
            f"expected an Ensemble, or a model with linstack's layers, got {type(model).__name__}"
        )
    if len(counts) > 1:
        raise ValueError(f"expected one number of members throughout, got {sorted(counts)}")
    return counts.pop()
