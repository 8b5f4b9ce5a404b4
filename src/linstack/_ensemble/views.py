"""Some members of an ensemble, as an ensemble that has the very same parameters.

A view is made of shallow copies of the modules, so it is cheap enough to make at every step.
"""

import copy
import functools
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from .._arguments.indices import IndexLike
from .._torch.batching import version
from .._torch.calls import never_compiled
from .._torch.modules import (
    add_state_hooks,
    replace_tensor_tables,
    replicas_of,
    tables,
    tables_of_calls,
)
from .axis import IS_A_VIEW, WHOLE, names_with_members, outer_modules
from .copies import Model, copy_of_part
from .foreign import count_for_rebuilding
from .mapped.module import Ensemble
from .members import some_members
from .picks import Pick
from .references import inside
from .replicas import copied_lists, links_of, objects_of
from .shards import check_not_sharded
from .watch import Watch, containers_among, state_in


@never_compiled
def member_view(model: Model, member: IndexLike) -> Model:
    """Some members of an ensemble, as a smaller ensemble that has the very same parameters.

    Its gradients go to `model`, and hooks on `model` run in it too. The other members get gradients
    of zero, but weight decay and momentum still move them: `freeze` them. Save `model` itself.
    A view of an `Ensemble` is an `Ensemble` of some of the same modules, as a slice is.
    Where `model` takes and returns (..., S, C), a view of K members takes and returns (..., K, C).

    Args:
        member: One member, or a sequence or 1-D tensor of them, in any order.

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 2)
        >>> member_view(layer, [2, 0])(torch.randn(16, 1, 8)).sum().backward()
        >>> layer.bias.grad[:, 0]
        tensor([16.,  0., 16.])
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(member_view)(model, member)
    if isinstance(model, Ensemble):
        return model._view(some_members("member", member, len(model)))  # type: ignore[return-value]
    outline = _OUTLINES.get(model) if isinstance(model, nn.Module) else None
    if outline is None or outline.watch.has_changed():
        outline = _outline_of(model)
    pick = Pick(some_members("member", member, outline.members))

    modules: list[nn.Module] = [model, *outline.descendants]
    replicas = replicas_of(modules)
    for module, names, links in zip(modules, outline.names, outline.links, strict=True):
        replica = replicas[id(module)]
        if isinstance(module, Ensemble):
            vars(replica).update(vars(module._view(pick.members)))
            continue
        if attribute := getattr(type(module), "count_attribute", None):
            vars(replica)[attribute] = len(pick.members)
        if names is not None:
            _show_only(replica, names, pick)
        if links:
            copies = copied_lists(links, replicas)
            if copies is None:
                kept = {id(t): t for t in (*model.parameters(), *model.buffers())}
                copies = copy_of_part(links, kept | replicas, replicas)
            vars(replica).update(copies)
    return replicas[id(model)]


class _Outline(NamedTuple):
    """What the checks found in a model. They would take several times as long as the view."""

    members: int
    descendants: list[nn.Module]
    # These have an entry for the model, and then one for each descendant.
    names: list[Collection[str] | None]
    links: list[dict[str, object]]
    watch: Watch


# An outline that is kept here must not lead back to its model, or that would never be freed.
_OUTLINES: weakref.WeakKeyDictionary[nn.Module, _Outline] = weakref.WeakKeyDictionary()


def _outline_of(model: nn.Module) -> _Outline:
    by_path = outer_modules(model)
    modules, count = list(by_path.values()), count_for_rebuilding(model, "member_view")
    check_not_sharded(model)
    names = [names_with_members(*named) for named in by_path.items()]
    ids = set(map(id, modules))
    links = [links_of(module, ids) for module in modules]
    held = state_in([value for module in modules for _, value in objects_of(module)], ids)
    own = [table for module in modules for table in (*tables(module), *tables_of_calls(module))]
    outline = _Outline(count, modules[1:], names, links, Watch(own + containers_among(held)))
    _OUTLINES.pop(model, None)
    if not any(part is model for part in inside(own, {id(model)})):
        _OUTLINES[model] = outline
    return outline


def _show_only(replica: nn.Module, names: Collection[str], pick: Pick) -> None:
    parameters, buffers, state = tables(replica)
    has_buffers = not buffers.keys().isdisjoint(names)
    buffers = _PickedBuffers.of(buffers, names, pick) if has_buffers else buffers
    replace_tensor_tables(replica, _Picked.of(parameters, names, pick), buffers)
    state[IS_A_VIEW] = True
    add_state_hooks(
        replica, functools.partial(_save_keys, names), functools.partial(_load_keys, names)
    )
    if has_buffers and not pick.is_adjacent:
        state["forward"] = functools.partial(_forward_on_copied_buffers, replica)


class _Picked(dict[str, Any]):
    """A module's table of tensors, in which `weight` gives the picked rows of `whole_weight`.

    It lists only the latter, so that what saves, moves or exchanges tensors finds the whole ones.
    """

    pick: Pick

    @classmethod
    def of(cls, tensors: dict[str, Any], names: Collection[str], pick: Pick) -> "_Picked":
        table = cls({WHOLE * (name in names) + name: t for name, t in tensors.items()})
        table.pick = pick
        return table

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or super().__contains__(WHOLE + name)

    def __getitem__(self, name: str) -> Any:
        if super().__contains__(name):
            return super().__getitem__(name)
        return self.rows(WHOLE + name)

    def rows(self, key: str) -> Tensor:
        return self.pick.rows(self[key])

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Picked":
        return self.of(copy.deepcopy({**self}, memo), (), self.pick)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(
            "a member_view cannot be pickled: save the model, or select_members of it"
        )


class _PickedBuffers(_Picked):
    in_use: dict[str, Tensor] | None = None

    def rows(self, key: str) -> Tensor:
        return self.pick.buffer_rows(self[key]) if self.in_use is None else self.in_use[key]


def _forward_on_copied_buffers(replica: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Rows that are not adjacent are copies, from which running statistics must be put back."""
    buffers: Any = tables(replica)[1]
    buffers.in_use = {key: buffers.rows(key) for key in buffers if key.startswith(WHOLE)}
    try:
        return type(replica).forward(replica, *args, **kwargs)
    finally:
        for key, rows in buffers.in_use.items():
            # Batch norm writes without counting a version, and compiled code cannot read one.
            if replica.training or torch.compiler.is_dynamo_compiling() or version(rows):
                buffers.pick.write_back(buffers[key], rows)
        buffers.in_use = None


def _stored_key(prefix: str, name: str) -> str:
    """The first views were parametrized, and a view's `state_dict` keeps their keys."""
    return f"{prefix}parametrizations.{name}.original"


def _save_keys(
    names: Collection[str], _: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: object
) -> None:
    for name in names:
        if (key := prefix + WHOLE + name) in state_dict:
            state_dict[_stored_key(prefix, name)] = state_dict.pop(key)


def _load_keys(names: Collection[str], state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    for name in names:
        if (key := _stored_key(prefix, name)) in state_dict:
            state_dict[prefix + WHOLE + name] = state_dict.pop(key)
