"""All that stored models need: the names in pickles, and the migrations from formats 0.1 and 0.2.

Pickles name only the module `linstack`, so the files inside it may move. A name or an attribute
that has been in a pickle stays for good, and a new attribute of a module needs a default in its
class.
"""

import linecache
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._arguments.indices import positions
from ._layers.members import HasMembers, like
from ._layers.rank_one import RankOneLayer
from ._objects.attributes import TRAINERS
from ._objects.containers import Args, Kwargs
from ._objects.copies import copy_of_part
from ._torch.modules import CHILDREN, children_table, first_inside, tables

# Pickles can hold these, besides the public classes. `__init__.py` imports them all.
PRIVATE_NAMES_IN_PICKLES = (
    "_BatchMultiheadAttention",
    "_KeepBuffers",
    "_TransposedBatchLinear",
    "_copy_for_every_stack",
    "_explain_failure",
    "_feed_every_stack",
    "_load_own_buffers",
    "_load_untied_biases",
    "_new_accelerated",
    "_new_fast_dropout",
)
# Up to format 0.2, `stack` left this attribute on a user's module whose own tensors it stacked. It
# maps the name of each to the shape that it has in one model.
PLAIN_SHAPES = "_linstack_plain_shapes"


def publish(module_name: str) -> None:
    """Give all that a pickle can name the public module as its `__module__`.

    `inspect` looks for a class in the file of that module. So the source of each class is added to
    the lines that Python holds for the file, where `inspect.getsource` and IPython find it.
    """
    space = vars(sys.modules[module_name])
    things = [space[name] for name in space["__all__"] if isinstance(space[name], type)]
    things += [space[name] for name in PRIVATE_NAMES_IN_PICKLES]
    path = space["__file__"]
    lines = list(linecache.getlines(path))
    starts: dict[str, int] = {}
    for thing in things:
        home, first_line = thing.__module__, vars(thing).get("__firstlineno__")
        thing.__module__ = module_name
        if isinstance(thing, type) and home not in starts:
            starts[home] = len(lines)
            lines += linecache.getlines(str(sys.modules[home].__file__))
        if first_line is not None:  # Python 3.13 and later go by this number
            thing.__firstlineno__ = starts[home] + first_line
    if lines:
        # An entry without a modification time is never read again from the disk.
        linecache.cache[path] = sum(map(len, lines)), None, lines, path


def old_stack_subset(model: nn.Module, args: Args, kwargs: Kwargs, count: int) -> tuple[Any, int]:
    """In format 0.2 a stack's own `forward` could take a `stack_subset`, and run only that.

    This gives that argument or None, and the number of stacks that each row goes to.
    """
    code = getattr(type(model).forward, "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    index = subset = (dict(zip(names, args, strict=False)) | kwargs).get("stack_subset")
    if subset is None:
        return None, count
    if not isinstance(index, Tensor) or index.dtype in (torch.bool, torch.uint8):
        index = positions("stack_subset", index, count, torch.device("cpu"))  # type: ignore[arg-type]
    return subset, index.shape[-1] if index.dim() else 1


def _explain_failure(model: nn.Module, args: Args, output: object) -> None:
    """The stacks of formats 0.1 and 0.2 may name this hook, which has nothing left to do."""


def _load_own_buffers(
    model: nn.Module, state_dict: dict[str, object], prefix: str, *_: object
) -> None:
    """In a stack of format 0.1 or 0.2, a buffer has a member axis only if its values differed."""
    count = first_inside(model, HasMembers).member_count
    stacked: dict[Tensor, Tensor] = {}
    for path, module in model.named_modules(
        prefix=prefix.removesuffix("."), remove_duplicate=False
    ):
        if isinstance(module, HasMembers):
            continue
        shapes = vars(module).get(PLAIN_SHAPES, {})
        for name, own in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            key = f"{path}.{name}" if path else name
            if not isinstance(stored := state_dict.get(key), Tensor) or stored.shape == own.shape:
                continue
            if stored.shape == shapes.get(name):
                state_dict[key] = stored.reshape(1, -1).expand(count, -1)
            elif name not in shapes and _is_vector(own) and stored.shape == (count, own.numel()):
                setattr(module, name, stacked.setdefault(own, own.reshape(1, -1).repeat(count, 1)))
                shapes = vars(module)[PLAIN_SHAPES] = shapes | {name: tuple(own.shape)}


def _load_untied_biases(
    parent: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    """In formats 0.1 and 0.2, a parent that held a converted layer's bias kept the plain one.

    It gets that back, frozen, so that the parameters line up with those of the stored optimizer.
    """
    biases = {child.bias for child in parent.children() if isinstance(child, RankOneLayer)}
    for name, own in list(parent.named_parameters(recurse=False, remove_duplicate=False)):
        if own in biases and getattr(state_dict.get(prefix + name), "shape", None) == own.shape[1:]:
            setattr(parent, name, nn.Parameter(own.new_zeros(own.shape[1:]), requires_grad=False))


def _is_vector(tensor: Tensor) -> bool:
    """Whether it is a scalar or a vector, which broadcasts as before when it is stacked."""
    return not tensor.dim() or tensor.numel() == tensor.shape[-1]


OLD_HOOKS = _explain_failure, _load_own_buffers, _load_untied_biases


def had_fast_dropout(state: object) -> bool:
    """In formats 0.1 and 0.2 a container said so for its dropouts. This removes that attribute."""
    return isinstance(state, dict) and state.pop("_linstack_fast_dropout", False)


def migrated_wrapper(state: dict[str, Any]) -> dict[str, Any]:
    """In format 0.2 a `BatchEnsemble` stored which calls it had checked."""
    return {name: value for name, value in state.items() if name != "_checked"}


class OldView(NamedTuple):
    """In formats 0.1 and 0.2, a view of an `Ensemble` held all the members."""

    shown: list[int] | None
    is_training: bool | None


def migrated_ensemble(state: dict[str, Any]) -> tuple[dict[str, Any], OldView]:
    """In formats 0.1 and 0.2 an `Ensemble` was always stacked, and held no members."""
    state = {k: v for k, v in state.items() if k not in ("num_members", "_linstack_is_a_view")}
    if storage := state.pop("_storage", None):
        state["_rows"] = _members_of_old_ensemble(state[CHILDREN]["stacked"], storage)
    return state, OldView(state.pop("_pick", None), state.pop("_mode_of_view", None))


def _members_of_old_ensemble(
    stacked: nn.Module, storage: Any
) -> tuple[list[nn.Module], set[tuple[str, str]]]:
    """The members, and the places of the stacked tensors.

    `storage` has the shared objects, the places of the shared tensors, and each member's own
    attributes by (path, table, name). There `...` stands for one that was deleted.
    """
    shared, shared_places, own_states = storage
    common = {m for thing in shared if isinstance(thing, nn.Module) for m in thing.modules()}
    modules = dict(stacked.named_modules(memo=common))
    kept = {id(thing): thing for thing in shared}
    tensors, places = [], set()
    for path, module in modules.items():
        for table in tables(module):
            for name, value in table.items():
                if (path, name) in shared_places or isinstance(value, TRAINERS):
                    kept[id(value)] = value
                elif isinstance(value, Tensor):
                    tensors.append(value)
                    places.add((path, name))
    members = []
    for member, state in enumerate(own_states):
        rows = kept | {id(t): like(t, t.detach()[member].clone()) for t in tensors}
        owned = {*map(id, modules.values()), *rows}
        plain, copies, state = copy_of_part((stacked, modules, state), rows, owned)
        for (path, position, name), value in state.items():
            table = (*tables(copies[path]), children_table(copies[path]))[position]
            table[name] = value
            if value is ...:
                del table[name]
        members.append(plain)
    return members, places
