"""Puts the members' own results together, and takes a tiled result apart for `combine`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._torch.calls import hidden_from_jit_trace, is_jit_traced
from .batch import entries_of
from .nested import Path, is_object, map_together


class BatchDim(NamedTuple):
    """How one leaf of a result depends on the batch. A loss has no `dim`."""

    dim: int | None
    rank: int = 0  # A member with one row may squeeze its batch away.
    is_a_sum: bool = False


# None stands for a model that was never seen to run.
BatchDims = Mapping[Path, BatchDim] | None
Combine = Literal["stack", "mean"] | None


def joined(
    results: Sequence[Any], shares: list[Tensor], is_tiled: bool, batch_dims: BatchDims
) -> Any:
    """Each result is a pair: what the model returned, and what it left in attributes."""

    def join(path: Path, values: Sequence[Any]) -> Any:
        batch_dim = (batch_dims or {}).get(path)
        if batch_dim is None and all(value is values[0] for value in values):
            return values[0]
        try:
            if batch_dim is None and isinstance(values[0], Tensor):
                batch_dim = _guessed(values[0], shares[0].shape[0])
            if batch_dim is not None and batch_dim.dim is not None:
                return _concatenated(values, shares, is_tiled, batch_dim.dim, batch_dim.rank)
            if batch_dims is None and isinstance(values[0], Tensor):
                raise ValueError(
                    f"cannot tell whether a result of shape {tuple(values[0].shape)} is a mean or "
                    "a sum over the batch: make one ordinary call before you trace the model"
                )
            return _pooled(values, shares, batch_dim is not None and batch_dim.is_a_sum)
        except ValueError:
            if path[0] == 1:
                return values[-1]
            if is_tiled or len(path) == 1 or batch_dim is None or batch_dim.dim is None:
                raise
            return tuple(values)  # The loss beside them is still of use for a step.

    return map_together(join, results, batch_dims or ())


@hidden_from_jit_trace
def _guessed(tensor: Tensor, rows: int) -> BatchDim:
    shape = tensor.shape
    dim = next((dim for dim, size in enumerate(shape) if size == rows), None)
    is_flattened = len(shape) > 1 and dim is None and shape[0] % rows == 0
    return BatchDim(0 if is_flattened else dim, len(shape))


def _concatenated(
    values: Sequence[Any], shares: list[Tensor], is_tiled: bool, dim: int, rank: int
) -> Any:
    if not isinstance(values[0], Tensor):
        items = [item for value in values for item in value]
        order = torch.cat(shares).argsort().tolist()
        return type(values[0])(map(items.__getitem__, order) if len(items) == len(order) else items)
    values = [value.unsqueeze(dim) if value.dim() < rank else value for value in values]
    _check_shapes(values, dim)
    whole = torch.cat(values, dim)
    if is_tiled or not _has_a_rest(values, shares, dim):
        return whole
    rows = torch.cat(shares).argsort()
    entries = entries_of(rows, whole.shape[dim], rows.shape[0])
    return whole.index_select(dim, entries.to(whole.device))


@hidden_from_jit_trace
def _check_shapes(values: Sequence[Tensor], dim: int | None) -> None:
    rests = [[n for at, n in enumerate(value.shape) if at != dim] for value in values]
    if any(rest != rests[0] for rest in rests):
        raise _unjoinable(values)


def _has_a_rest(values: Sequence[Tensor], shares: list[Tensor], dim: int) -> bool:
    """The rows of a rest come last in the batch, so they must be found in each member's result."""
    if is_jit_traced():  # The trace may get batches of any size.
        return True
    if shares[0].shape[0] == shares[-1].shape[0]:
        return False
    each = values[0].shape[dim] // shares[0].shape[0]
    if any(v.shape[dim] != each * rows.shape[0] for v, rows in zip(values, shares, strict=True)):
        raise _unjoinable(values)
    return True


def _unjoinable(values: Sequence[Any]) -> ValueError:
    found = [tuple(v.shape) if isinstance(v, Tensor) else f"{v!r:.40}" for v in values]
    return ValueError(
        f"the members must run one by one, and their results do not fit together: {found}. Use "
        "batches that divide among the members, or call member_view(model, m) for each"
    )


def _pooled(values: Sequence[Any], shares: list[Tensor], is_a_sum: bool) -> Any:
    first = values[0]
    if is_a_sum:
        return sum(values)
    if isinstance(first, Tensor):
        _check_shapes(values, None)
    if isinstance(first, float) or (isinstance(first, Tensor) and is_inexact(first)):
        counts = [rows.shape[0] for rows in shares]
        return sum(v * (n / sum(counts)) for v, n in zip(values, counts, strict=True))
    if callable(first) or all(_is_equal(value, first) for value in values):
        return first
    raise _unjoinable(values)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) else (a == b) is True


def combined(output: Any, how: Combine, members: int, rows: int, batch_dims: BatchDims) -> Any:
    """`output` is for `rows` rows in all. An object, such as a cache, stays fit to be passed in."""

    def combine(path: Path, values: Sequence[Any]) -> Any:
        value, batch_dim = values[0], (batch_dims or {}).get((0, *path))
        if isinstance(value, Distribution) or (batch_dim and isinstance(value, (list, tuple))):
            raise ValueError(f"cannot combine a {type(value).__name__} of rows: return tensors")
        if not isinstance(value, Tensor):
            return value
        dim, _, is_a_sum = batch_dim or _guessed(value, rows)
        if dim is None:
            return value / members if is_a_sum else value
        by_member = value.unflatten(dim, (members, value.shape[dim] // members))
        if how == "stack":
            return by_member.transpose(dim, dim + 1).contiguous()
        if not is_inexact(value):
            raise ValueError(f'cannot take the mean of a {value.dtype} result: use combine="stack"')
        return by_member.mean(dim)

    leaves = [path[1:] for path in batch_dims or () if path[0] == 0]
    return map_together(combine, [output], leaves, is_object)
