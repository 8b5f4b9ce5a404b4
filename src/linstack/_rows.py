"""Which stack or member gets which rows of a batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import _checks, _indices
from ._groups import Groups


def rows_by_member(
    x: Tensor, members: int, member_dim: int, member: _indices.IndexLike | None = None
) -> tuple[Tensor, Groups]:
    """`x` in one of the layouts of `Groups`."""
    if member is not None:
        return _rows_of_chosen_members(x, members, member_dim, member)
    if member_dim:
        return _as_stacked(x), Groups(members)
    shape = x.shape
    run = shape[0] // members
    run = run + 1 // (run + 1)  # max(run, 1) with no branch for a trace to freeze
    if len(shape) == 2:
        return x, Groups(members, run)
    return x.flatten(0, -2), Groups(members, run * math.prod(list(shape[1:-1])))


def members_of_rows(rows: int, members: int, device: torch.device) -> Tensor:
    """The member that gets each entry of dim 0."""
    x = torch.empty(rows, 1, device=device)
    return rows_by_member(x, members, 0)[1].of_rows(x)


def _rows_of_chosen_members(
    x: Tensor, members: int, member_dim: int, member: _indices.IndexLike
) -> tuple[Tensor, Groups]:
    """`x` as routed rows, for one member or one for each entry of dim 0."""
    if member_dim:
        raise ValueError(f"member needs member_dim=0, got member_dim={member_dim}")
    member = _indices.as_tensor("member", member)
    _checks.check_member_rows(x, member)
    index = _indices.positions("member", member, members, x.device)
    index = index[(slice(None), *[None] * (x.dim() - 2))] if index.dim() else index
    return x.flatten(0, -2), Groups(members, index=index.expand(x.shape[:-1]).flatten())


def rows_by_stack(x: Tensor, stacks: int, index: Tensor | None) -> tuple[Tensor, Groups]:
    """`x` as stacked rows or, with an index for each of its rows, as routed ones."""
    if index is None:
        return _as_stacked(x), Groups(stacks)
    return (x.flatten(0, -2) if x.dim() > 1 else x[None]), Groups(stacks, index=index.flatten())


def _as_stacked(x: Tensor) -> Tensor:
    """(..., S, I) as (rows, S, I)."""
    rank = x.dim()
    return x if rank == 3 else x.unsqueeze(0) if rank == 2 else x.flatten(0, -3)


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """The result for the flattened rows of `x`, with the leading dimensions of `x` again."""
    if y.dim() == x.dim():
        return y
    return y.view(*x.shape[: 1 - y.dim()], *y.shape[1:])


def on_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of (batch, length, I) tensors to a nested one.

    `nn.TransformerEncoder` passes nested tensors when it is given a padding mask.
    """
    sequences = x.unbind()
    padded = function(pad_sequence(list(sequences), batch_first=True))
    results = [row[: len(sequence)] for row, sequence in zip(padded, sequences, strict=True)]
    return torch.nested.as_nested_tensor(results, layout=x.layout)
