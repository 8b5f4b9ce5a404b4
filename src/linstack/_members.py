"""Which member of a rank-1 ensemble gets which rows of a batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ._groups import Groups


def rows_by_member(x: Tensor, members: int, member_dim: int) -> tuple[Tensor, Groups]:
    """`x` in one of the layouts of `Groups`."""
    if member_dim:
        return as_stacked(x), Groups(members)
    shape = x.shape
    run = shape[0] // members
    run = run + 1 // (run + 1)  # max(run, 1) with no branch for a trace to freeze
    if len(shape) == 2:
        return x, Groups(members, run)
    return x.flatten(0, -2), Groups(members, run * math.prod(list(shape[1:-1])))


def as_stacked(x: Tensor) -> Tensor:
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
