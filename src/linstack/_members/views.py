"""Some members of an ensemble, as an ensemble that has the very same parameters.

A view is made of shallow copies of the modules, so it is cheap enough to make at every step.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import check_module
from .._arguments.indices import IndexLike
from .._layers.members import HoldsModels
from .._objects.attributes import copied_lists, links_of, objects_of
from .._objects.copies import Model, copy_of_part
from .._objects.references import Cache, inside
from .._objects.watch import Watch, containers_among, state_in
from .._torch.calls import never_compiled
from .._torch.hooks import add_state_hooks, tables_of_calls
from .._torch.modules import (
    BOOKKEEPING,
    children_table,
    is_compiled_wrapper,
    is_scripted,
    replace_tensor_tables,
    replicas_of,
    set_call,
    tables,
    usual_call,
)
from .axis import IS_A_VIEW, WHOLE, counts_of, names_with_members, outer_modules
from .keep import Replaced
from .picks import Pick, Picked, PickedBuffers, forward_on_copied_buffers
from .select import some_members
from .shards import check_not_sharded
from .undeclared import count_for_rebuilding

# It takes a module, one of its parameters and whether that has members, and gives what to show.
StandIn = Callable[[nn.Module, Tensor, bool], Tensor]


@never_compiled
def member_view(model: Model, member: IndexLike) -> Model:
    """Some members of an ensemble, as a smaller ensemble that has the very same parameters.

    Its gradients go to `model`, and it follows that model's hooks, device and mode. The other
    members get gradients of zero, but weight decay and momentum still move them: `freeze` them.
    Save `model` itself.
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
    if isinstance(model, HoldsModels):
        return model._view(some_members("member", member, model.member_count))  # type: ignore[return-value]
    check_module(model)
    outline = _outline_of(model)
    if outline.members is None:
        check_not_sharded(model)
        outline.members = count_for_rebuilding(model, "member_view")
    members = some_members("member", member, outline.members)
    view: Any = _replicas(model, outline, Pick(members), None)[id(model)]
    set_call(view, _Following(view, model, members, outline))
    return view


def modules_of_view(
    model: nn.Module, members: Sequence[int], stand_in: StandIn | None = None
) -> dict[nn.Module, nn.Module]:
    """Each module with its copy in a view that serves one call. The model comes first."""
    outline = _outline_of(model)
    replicas = _replicas(model, outline, Pick(members), stand_in)
    view = {module: replicas[id(module)] for module in (model, *outline.descendants)}
    for module, replica in view.items():
        # Shared tables show a buffer that the call assigns, and a parameter that FSDP2 gathers.
        pairs = zip(tables(replica)[:2], tables(module), strict=False)
        replace_tensor_tables(replica, *(a if isinstance(a, Picked) else b for a, b in pairs))
    return view


class _Following(Cache):
    """Stands for a view's call, and first brings in what has changed in its model."""

    def __init__(
        self, view: nn.Module, model: nn.Module, members: list[int], outline: "_Outline"
    ) -> None:
        self._model, self._members, self._outline = model, members, outline
        self._view: Any = weakref.ref(view)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        view = self._view()
        if not torch.compiler.is_dynamo_compiling() and self._outline.watch.has_changed():
            old, new = self._outline, _outline_of(self._model)
            if any(type(t) is Replaced for own in old.tables for t in own[0].values()):
                raise ValueError("keep_members_ has renumbered the members: make this view anew")
            self._outline = new
            if (old.children, old.names) == (new.children, new.names):
                _copy_changes(view, old, new)
            else:
                vars(view).update(vars(member_view(self._model, self._members)))
                set_call(view, self)
        return usual_call(view, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return functools.partial(usual_call, copy.deepcopy(self._view(), memo))


def _copy_changes(view: nn.Module, old: "_Outline", new: "_Outline") -> None:
    """The rest stays, such as a mode of the view's own or a tensor of `functional_call`."""
    replicas = [replica for replica in outer_modules(view).values() if not is_scripted(replica)]
    for at, replica in enumerate(replicas):
        names, skipped = new.names[at] or (), {*BOOKKEEPING, *new.counts[at], *new.links[at]}
        for table, before, now in zip(tables(replica), old.tables[at], new.tables[at], strict=True):
            for key, value in now.items():
                if before.get(key, ...) is not value and (key == "training" or key not in skipped):
                    table[WHOLE * (key in names) + key] = value


@dataclasses.dataclass
class _Outline:
    """What was found in a model. Finding it takes several times as long as making a view."""

    descendants: list[nn.Module]
    # These have an entry for the model, and then one for each descendant.
    names: list[Collection[str] | None]
    counts: list[list[str]]
    links: list[dict[str, object]]
    children: list[dict[str, nn.Module]]
    tables: list[list[dict[str, Any]]]  # Copies of its parameters, buffers and attributes.
    watch: Watch
    members: int | None = None  # It is set once `member_view` has checked the model.


# An outline that is kept here must not lead back to its model, or that would never be freed.
_OUTLINES: weakref.WeakKeyDictionary[nn.Module, _Outline] = weakref.WeakKeyDictionary()


def _outline_of(model: nn.Module) -> _Outline:
    if (outline := _OUTLINES.get(model)) is not None and not outline.watch.has_changed():
        return outline
    by_path = {path: m for path, m in outer_modules(model).items() if not is_scripted(m)}
    modules = list(by_path.values())
    names = [names_with_members(*named) for named in by_path.items()]
    ids = set(map(id, modules))
    links = [{} if is_compiled_wrapper(module) else links_of(module, ids) for module in modules]
    held = state_in([value for module in modules for _, value in objects_of(module)], ids)
    own = [table for module in modules for table in (*tables(module), *tables_of_calls(module))]
    watch = Watch(own + containers_among(held))
    children = [{**children_table(module)} for module in modules]
    copies = [[{**table} for table in tables(module)] for module in modules]
    outline = _Outline(
        modules[1:], names, [*map(counts_of, modules)], links, children, copies, watch
    )
    _OUTLINES.pop(model, None)
    if not any(part is model for part in inside(own, {id(model)})):
        _OUTLINES[model] = outline
    return outline


def _replicas(
    model: nn.Module, outline: _Outline, pick: Pick, stand_in: StandIn | None
) -> dict[int, Any]:
    modules: list[nn.Module] = [model, *outline.descendants]
    replicas = replicas_of(modules)
    entries = zip(modules, outline.names, outline.counts, outline.links, strict=True)
    for module, names, counts, links in entries:
        replica = replicas[id(module)]
        if isinstance(module, HoldsModels):
            vars(replica).update(vars(module._view(pick.members)))
            continue
        if names is not None or stand_in is not None:
            _show_only(module, replica, names or (), pick, stand_in)
        for name in counts:
            vars(replica)[name] = len(pick.members)
        if links:
            copies = copied_lists(links, replicas)
            if copies is None:
                kept = {id(t): t for t in (*model.parameters(), *model.buffers())}
                copies = copy_of_part(links, kept | replicas, replicas)
            vars(replica).update(copies)
    return replicas


def _show_only(
    module: nn.Module, replica: Any, names: Collection[str], pick: Pick, stand_in: StandIn | None
) -> None:
    parameters, buffers, state = tables(module)
    if "r_group" in state:  # DataParallel and the first FSDP make attributes of parameters.
        for name in ("r_group", "s_group", "bias"):
            vars(replica)[name] = None if state.get(name) is None else pick.rows(state[name])
    if isinstance(parameters, Picked):  # A view of a view has the whole tensors under their keys.
        pick = Pick([parameters.pick.members[member] for member in pick.members])
    own = None if stand_in is None else functools.partial(stand_in, module)
    shown = Picked.of(parameters, () if IS_A_VIEW in state else names, pick, own)
    has_buffers = not buffers.keys().isdisjoint(names)
    if has_buffers:
        buffers = PickedBuffers.of(buffers, () if IS_A_VIEW in state else names, pick)
    replace_tensor_tables(replica, shown, buffers)
    if IS_A_VIEW not in state:
        vars(replica)[IS_A_VIEW] = True
        hooks = functools.partial(_save_keys, names), functools.partial(_load_keys, names)
        add_state_hooks(replica, *hooks)
    if has_buffers and not pick.is_adjacent:
        vars(replica)["forward"] = functools.partial(forward_on_copied_buffers, replica)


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
