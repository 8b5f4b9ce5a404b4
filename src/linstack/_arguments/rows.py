"""Which stack or member gets which rows of a batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._op.reference import group_of_each_row
from .._op.spec import NO_EPILOGUE, Epilogue, Routing, Spec
from .._torch.calls import Mode, is_watched, mode_of
from . import checks, indices


class Rows(NamedTuple):
    """The user's input in the layout of `spec`."""

    spec: Spec
    x: Tensor
    # The dimensions that were flattened into dim 0 of x, or None if x is as the user passed it.
    leading: tuple[int, ...] | None = None
    routing: Routing | None = None


def by_stack(x: Tensor, stacks: int, epilogue: Epilogue = NO_EPILOGUE) -> Rows:
    """x is (..., stacks or 1, I)."""
    spec, rank = Spec("stacked", stacks, epilogue=epilogue), x.dim()
    if rank == 3:
        return Rows(spec, x)
    return Rows(spec, x.unsqueeze(0) if rank == 2 else x.flatten(0, -3), x.shape[:-2])


def in_blocks(x: Tensor, members: int) -> Rows:
    """x is (N, ..., I), and each member gets a block of dim 0."""
    shape = x.shape
    run = shape[0] // members
    run = run + 1 // (run + 1)  # This is max(run, 1), without a branch that a trace would freeze.
    if len(shape) == 2:
        return Rows(Spec("blocked", members, run), x)
    spec = Spec("blocked", members, run * math.prod(list(shape[1:-1])))
    return Rows(spec, x.flatten(0, -2), shape[:-1])


def by_index(
    x: Tensor,
    stacks: int,
    index: Tensor,
    mode: Mode,
    epilogue: Epilogue = NO_EPILOGUE,
    may_span: bool = False,
) -> Rows:
    """x is (..., I), and `index` broadcasts with its leading dimensions.

    With `may_span`, one entry of the routing may stand for all the rows that repeat it.
    """
    leading, run = x.shape[:-1], 0
    if mode != "eager" or index.shape != leading:
        if mode == "eager" and index.shape == leading[-index.dim() :]:
            run, each = 1, index if may_span else index.expand(leading)
        else:
            x, each = broadcast(x, index)
            leading = x.shape[:-1]
            run = _run_of(index.shape, leading) if may_span and index.shape != leading else 0
        index, run = (index, run) if may_span and run else (each, 0)
    results, terms = (math.prod(list(leading[:-1])), leading[-1]) if epilogue.fold else (0, 0)
    spec = Spec("routed", stacks, run, results, terms, epilogue)
    routing = Routing(index.flatten(), is_raw=mode == "eager" and not x.is_cpu)
    if len(leading) == 1:
        return Rows(spec, x, routing=routing)
    return Rows(spec, x.flatten(0, -2) if leading else x[None], leading, routing)


def _run_of(shape: tuple[int, ...], leading: tuple[int, ...]) -> int:
    """The `run` of routed rows with an index of this shape, or 0 if no run describes them."""
    shape, entries = (1,) * (len(leading) - len(shape)) + tuple(shape), math.prod(shape)
    for cut in range(len(leading) + 1):
        if math.prod(shape[:cut]) == entries == math.prod(leading[:cut]):
            return math.prod(leading[cut:])
        if math.prod(shape[cut:]) == entries == math.prod(leading[cut:]):
            return 1
    return 0


def without_repeats(index: Tensor, x: object) -> Tensor:
    """Undo an `expand` of the index along each dimension that x has too."""
    if index.dtype in (torch.int64, torch.int32) and isinstance(x, Tensor):
        for dim in range(-min(index.dim(), x.dim() - 1), 0):
            if index.stride(dim) == 0 and 1 < index.shape[dim] == x.shape[dim - 1]:
                index = index.narrow(dim, 0, 1)
    return index


def broadcast(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Views of both in which each row of x has its own entry of `index`."""
    *rows, width = x.shape
    if not is_watched() and rows and len(rows) == index.dim():  # The usual cases, in less time.
        if index.shape == tuple(rows):
            return x, index
        if rows[-1] == 1 and index.shape[:-1] == tuple(rows[:-1]):
            return x.expand(*index.shape, width), index
    checks.check_routed_rows(x, index.shape)
    index = torch.broadcast_tensors(index, index.new_empty(()).expand(x.shape[:-1]))[0]
    return x.expand(*index.shape, x.shape[-1]), index


def by_member(
    x: Tensor,
    members: int,
    member: indices.IndexLike,
    member_dim: int,
    mode: Mode,
    may_span: bool = False,
) -> Rows:
    """x is (N, ..., I), and `member` names one member for all of it, or one for each of the N."""
    if isinstance(member, Tensor):
        is_valid = mode == "eager" and member.dtype == torch.int64 and member.shape == x.shape[:1]
    else:
        is_valid = type(member) is int
    if member_dim or not is_valid:
        member = checked_member(x, member, member_dim)
    index = indices.positions("member", member, members, x.device, mode)
    spec, leading = Spec("routed", members), x.shape[:-1]
    if len(leading) == 1:
        return Rows(spec, x, routing=Routing(index.expand(leading)))
    if may_span:
        spec = Spec("routed", members, math.prod(leading) // index.numel())
        return Rows(spec, x.flatten(0, -2), leading, Routing(index.flatten()))
    index = index[(..., *[None] * (len(leading) - 1))]
    return Rows(spec, x.flatten(0, -2), leading, Routing(index.expand(leading).flatten()))


def checked_member(x: Tensor, member: indices.IndexLike, member_dim: int) -> Tensor:
    if member_dim:
        raise ValueError(f"member needs member_dim=0, got member_dim={member_dim}")
    member = member if isinstance(member, Tensor) else indices.as_tensor("member", member)
    checks.check_member_rows(x, member)
    return member


def member_of_each_row(
    rows: int, members: int, device: torch.device, member: indices.IndexLike | None = None
) -> Tensor:
    """The member that gets each entry of dim 0 of a batch."""
    x = torch.empty(rows, 1, device=device)
    found = in_blocks(x, members) if member is None else by_member(x, members, member, 0, mode_of())
    return group_of_each_row(found.spec, x, found.routing)


def on_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of (batch, length, I) tensors to a nested one.

    `nn.TransformerEncoder` passes nested tensors when it is given a padding mask.
    """
    sequences = x.unbind()
    padded = function(pad_sequence(list(sequences), batch_first=True))
    results = [row[: len(sequence)] for row, sequence in zip(padded, sequences, strict=True)]
    return torch.nested.as_nested_tensor(results, layout=x.layout)
