"""Which stack or member gets which rows of a batch."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._op.description import Op, Reduction
from .._torch.calls import Mode, is_traced, unviewed
from . import checks

Shape: TypeAlias = tuple[int, ...]


class Rows(NamedTuple):
    """How the user's input becomes the x of an op, and the op's result the user's."""

    op: Op
    # The dimensions that make up dim 0 of the op's result, or None if there is just that one.
    leading: Shape | None = None
    flattens: bool = False
    # The shapes to which the input and the index are first expanded, if they are.
    input_shape: Shape | None = None
    index_shape: Shape | None = None

    def flattened(self, x: Tensor) -> Tensor:
        x = x if self.input_shape is None else x.expand(self.input_shape)
        if not self.flattens:
            return x
        kept = 2 if self.op.layout == "stacked" else 1
        return x.unsqueeze(0) if x.dim() == kept else x.flatten(0, -kept - 1)

    def unflattened(self, y: Tensor) -> Tensor:
        return y if self.leading is None else unviewed(y.view(*self.leading, *y.shape[1:]))


def by_stack(x: Tensor, stacks: int, reduce: Reduction | None = None) -> Rows:
    """x is (..., stacks or 1, I)."""
    op = Op("stacked", stacks, reduce=reduce)
    return Rows(op) if x.dim() == 3 else Rows(op, x.shape[:-2], flattens=True)


def in_blocks(x: Tensor, members: int) -> Rows:
    """x is (N, ..., I), and each member gets a block of dim 0."""
    shape = x.shape
    size = shape[0] // members
    # This is max(size, 1), without a branch that a trace would freeze.
    size = size + 1 // (size + 1)
    if len(shape) == 2:
        return Rows(Op("blocked", members, size))
    op = Op("blocked", members, size * math.prod(list(shape[1:-1])))
    return Rows(op, shape[:-1], flattens=True)


def by_index(
    x: Tensor,
    groups: int,
    picks: Shape,
    mode: Mode,
    ignores: bool = False,
    reduce: Reduction | None = None,
    may_span: bool = False,
) -> Rows:
    """x is (..., I), and an index of the shape `picks` broadcasts with its leading dimensions.

    With `may_span`, one entry of the routing may stand for all the rows that repeat it.
    """
    shape, is_eager = broadcast_shape(x, picks), mode == "eager"
    is_for_each_row = is_eager and picks == shape
    block_rows = _block_rows(picks, shape) if may_span and not is_for_each_row else 0
    leading = shape[:-1] if reduce else shape
    results, terms = (math.prod(list(leading)), shape[-1]) if reduce else (0, 0)
    return Rows(
        Op("routed", groups, block_rows, reduce, results, terms, ignores),
        leading=None if len(leading) == 1 else leading,
        flattens=len(shape) != 1,
        input_shape=None if is_eager and shape == x.shape[:-1] else (*shape, x.shape[-1]),
        index_shape=None if is_for_each_row or block_rows else shape,
    )


def by_member(
    x: Tensor,
    members: int,
    member_dim: int,
    picks: Shape | None,
    mode: Mode,
    may_span: bool = False,
) -> Rows:
    """For a rank-1 layer. `picks` is the shape of the index, if the call has one."""
    if picks is not None:
        return by_index(x, members, picks, mode, may_span=may_span)
    return by_stack(x, members) if member_dim else in_blocks(x, members)


def _block_rows(shape: tuple[int, ...], leading: tuple[int, ...]) -> int:
    """The op's `block_rows` for an index of this shape, or 0 if no number describes it."""
    shape, entries = (1,) * (len(leading) - len(shape)) + tuple(shape), math.prod(shape)
    for cut in range(len(leading) + 1):
        if math.prod(shape[:cut]) == entries == math.prod(leading[:cut]):
            return math.prod(leading[cut:])
        if math.prod(shape[cut:]) == entries == math.prod(leading[cut:]):
            return 1
    return 0


def broadcast_shape(x: Tensor, picks: Shape) -> Shape:
    """That of the rows of x, once each has its own entry of an index of the shape `picks`."""
    checks.check_routed_rows(x, picks)
    if is_traced():  # A trace must not depend on which sizes happen to be 1.
        empty = x.new_empty(())
        return torch.broadcast_tensors(empty.expand(picks), empty.expand(x.shape[:-1]))[0].shape
    pairs = itertools.zip_longest(reversed(x.shape[:-1]), reversed(picks), fillvalue=1)
    return tuple([own if count == 1 else count for own, count in pairs][::-1])


def on_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of (batch, length, I) tensors to a nested one.

    `nn.TransformerEncoder` passes nested tensors when it is given a padding mask.
    """
    sequences = x.unbind()
    padded = function(pad_sequence(list(sequences), batch_first=True))
    results = [row[: len(sequence)] for row, sequence in zip(padded, sequences, strict=True)]
    return torch.nested.as_nested_tensor(results, layout=x.layout)
