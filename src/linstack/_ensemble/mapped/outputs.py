"""Gives the outputs of an `Ensemble` their leading member dimension."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..._torch.batching import Level
from ..._torch.calls import is_watched
from ..._torch.distributions import add_leading_dim, parameters_of
from ..containers import leaves_of, map_leaves
from ..references import inside
from ..replicas import SETTINGS
from .comparison import are_alike


def stacked_outputs(outputs: Sequence[object]) -> Any:
    """From the output of each member."""
    leaves: list[list[object]] = [[] for _ in outputs]
    outlines = [map_leaves(own.append, y) for own, y in zip(leaves, outputs, strict=True)]
    for member, outline in enumerate(outlines):
        if len(leaves[member]) != len(leaves[0]) or repr(outline) != repr(outlines[0]):
            raise ValueError(
                f"expected outputs of one structure, but member 0 returned {outlines[0]!r:.200} "
                f"and member {member} {outline!r:.200}, where None stands for any value"
            )
    columns = zip(*leaves, strict=True)
    return map_leaves(lambda _: _stacked_leaf(next(columns)), outputs[0])


def unbatched_outputs(level: Level, output: object, shared: Mapping[int, object]) -> Any:
    """From one output of batched tensors."""

    def leaf(value: object) -> object:
        if isinstance(value, Tensor):  # Like `torch.stack`, this gives a tensor of the user's own.
            return level.stacked(value).clone(memory_format=torch.contiguous_format)
        if type(value) in SETTINGS:
            return value
        tensors = [t for t in inside(value, shared) if isinstance(t, Tensor)]
        rows = {id(t): level.stacked(t).unbind() for t in tensors if level.holds(t)}
        if not rows:
            return _stacked_leaf([value] * level.members)
        kept = {**shared} | {id(t): t for t in tensors}
        memos = [kept | {key: own[m] for key, own in rows.items()} for m in range(level.members)]
        return _stacked_leaf([copy.deepcopy(value, memo) for memo in memos])

    return map_leaves(leaf, output)


def holds_only_tensors(output: object) -> bool:
    """Plain values and containers aside."""
    return all(isinstance(leaf, Tensor) or type(leaf) in SETTINGS for leaf in leaves_of(output))


def _stacked_leaf(values: Sequence[Any]) -> object:
    first = values[0]
    if all(isinstance(value, Tensor) for value in values):
        if not is_watched() and len({value.shape for value in values}) > 1:
            shapes = [tuple(value.shape) for value in values]
            raise ValueError(
                f"expected an output to have one shape in all members, got {shapes}: pad it, or "
                "call the models of unstack(ensemble)"
            )
        return torch.stack(list(values))
    if all(isinstance(v, Distribution) and type(v) is type(first) for v in values):
        joined = _stacked_distribution(values)
        return list(values) if joined is None else joined
    has_tensors = any(isinstance(part, Tensor) for part in inside(first))
    return first if not has_tensors and are_alike(values) else list(values)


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
        elif any(isinstance(t, Tensor) for t in inside(part)) or not are_alike(values):
            return None
    add_leading_dim(joined, len(members))
    return joined
