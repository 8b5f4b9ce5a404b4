"""The loop, which is the definition of an `Ensemble`, and the stacking of the members' outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._objects.attributes import SETTINGS
from .._objects.containers import map_leaves
from .._objects.references import inside, is_a
from .._objects.watch import is_array, value_of
from .._torch.batching import Level
from .._torch.calls import is_traced
from .._torch.distributions import add_leading_dim, parameters_of
from .refusal import NotVectorisable
from .request import Request
from .slots import Slot
from .template import Differing


def looped(members: Sequence[nn.Module], request: Request) -> Any:
    if request.function is None:  # This is the usual call, and the calls of a loop may be tiny.
        _, args, kwargs, _ = request
        return stacked_outputs([as_returned(member(*args, **kwargs)) for member in members])
    return stacked_outputs([as_returned(request.for_member(k)(m)) for k, m in enumerate(members)])


def as_returned(output: object) -> object:
    """In new containers, because the next member may fill in and return the same dict."""
    return output if type(output) is Tensor else map_leaves(lambda leaf: leaf, output)


def _stacks_itself(value: object) -> bool:
    """A TensorDict does, and so keeps its batch size."""
    return value is not None and hasattr(type(value), "__torch_function__")


def stacked_outputs(outputs: Sequence[Any]) -> Any:
    """From the output of each member."""
    if set(map(type, outputs)) == {Tensor}:
        return _stacked_tensors(outputs)
    leaves: list[list[object]] = [[] for _ in outputs]
    outlines = [
        map_leaves(own.append, y, _stacks_itself) for own, y in zip(leaves, outputs, strict=True)
    ]
    for member, outline in enumerate(outlines):
        if len(leaves[member]) != len(leaves[0]) or not _have_one_outline(outline, outlines[0]):
            raise ValueError(
                f"expected outputs of one structure, but member 0 returned {outlines[0]!r:.200} "
                f"and member {member} {outline!r:.200}, where None stands for any value"
            )
    columns = iter(zip(*leaves, strict=True))
    return map_leaves(lambda _: _stacked_leaf(next(columns)), outputs[0], _stacks_itself)


def _have_one_outline(a: object, b: object) -> bool:
    if torch.compiler.is_dynamo_compiling() or type(a).__repr__ is object.__repr__:
        return type(a) is type(b)
    return repr(a) == repr(b)


def unbatched_outputs(
    level: Level, output: object, stacked: Callable[[Slot], Tensor], shared: Mapping[int, object]
) -> Any:
    """From one output of batched tensors."""

    def for_all(tensor: Tensor) -> Tensor:
        return stacked(tensor) if isinstance(tensor, Slot) else level.stacked(tensor)

    def leaf(value: Any) -> object:
        if isinstance(value, Tensor):  # Like `torch.stack`, this gives a tensor of the user's own.
            return for_all(value).clone(memory_format=torch.contiguous_format)
        if type(value) in SETTINGS:
            return value
        parts = inside(value, shared)
        if any(is_a(part, (nn.Module, Differing)) and id(part) not in shared for part in parts):
            raise NotVectorisable("it returns a part of the model")
        tensors = [t for t in parts if isinstance(t, Tensor)]
        rows = {
            id(t): for_all(t).unbind() for t in tensors if isinstance(t, Slot) or level.holds(t)
        }
        if not rows:
            return _stacked_leaf([value] * level.members)
        kept = {**shared} | {id(t): t for t in tensors}
        memos = [kept | {key: own[m] for key, own in rows.items()} for m in range(level.members)]
        return _stacked_leaf([_with_rows(value, memo) for memo in memos])

    return map_leaves(leaf, output, _stacks_itself)


def _with_rows(value: object, memo: dict[int, Any]) -> object:
    if _stacks_itself(value):  # A TensorDict's deep copy would pass the memo by.
        return map_leaves(lambda leaf: memo.get(id(leaf), leaf), value)
    return copy.deepcopy(value, memo)


def _stacked_leaf(values: Sequence[Any]) -> object:
    first = values[0]
    if all(map(_stacks_itself, values)):
        return _stacked_tensors(values)
    if all(isinstance(v, Distribution) and type(v) is type(first) for v in values):
        joined = _stacked_distribution(values)
        return list(values) if joined is None else joined
    return first if _are_one_value(values) else list(values)


def _stacked_tensors(values: Sequence[Tensor]) -> Tensor:
    try:
        return torch.stack(list(values))
    except RuntimeError as error:
        shapes = [tuple(value.shape) for value in values]
        if is_traced() or len(set(shapes)) == 1:
            raise
        raise ValueError(
            f"expected an output to have one shape in all members, got {shapes}: pad it, or call "
            "the members one by one"
        ) from error


def _are_one_value(values: Sequence[Any]) -> bool:
    first = values[0]
    if is_array(first):
        return all(value_of(value) == value_of(first) for value in values)
    if type(first) not in SETTINGS and any(is_array(p) or is_a(p, Tensor) for p in inside(first)):
        return False
    return all(v is first or (type(v) is type(first) and v == first) for v in values)


def _stacked_distribution(members: Sequence[Distribution]) -> Distribution | None:
    """None unless each of its tensors is known to have the whole batch shape."""
    first = members[0]
    joined, parameters = copy.copy(first), parameters_of(first)
    for name, part in vars(first).items():
        values = [vars(member).get(name) for member in members]
        is_inner = isinstance(part, Distribution) and len(part.batch_shape) >= len(
            first.batch_shape
        )
        if name in parameters or is_inner:
            value = vars(joined)[name] = _stacked_leaf(values)
            if isinstance(value, list):
                return None
        elif not _are_one_value(values):
            return None
    add_leading_dim(joined, len(members))
    return joined
