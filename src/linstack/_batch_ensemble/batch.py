"""The arguments of a call, and each member's share of them."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._objects.containers import Args, Kwargs, map_leaves, map_tensors, tensors_in
from .._torch.calls import hidden_from_jit_trace
from .nested import is_object, map_together


class Batch(NamedTuple):
    """What the model gets when all the members run at once."""

    args: Args
    kwargs: Kwargs
    tensors: list[Tensor]  # Those that have the batch along dim 0.
    is_tiled: bool
    is_certain: bool = True  # False if a tensor with other rows might be the batch instead.

    @property
    def rows(self) -> int:
        return self.tensors[0].shape[0]

    def shares(self, members: int) -> list[Tensor]:
        """The rows of each member. As in `BatchLinear`, a rest starts again with member 0."""
        run, rows = self.rows // members, torch.arange(self.rows, device="cpu")
        blocks = [rows[at * run : (at + 1) * run] for at in range(members * (2 - self.is_tiled))]
        return [torch.cat(blocks[member::members]) for member in range(members)]

    def resized(self, rows: int, is_thorough: bool = False) -> "Batch":
        """It repeats its first rows, if it has too few."""
        return self.part(torch.arange(rows, device="cpu") % self.rows, is_thorough)

    def part(self, rows: Tensor, is_thorough: bool = False) -> "Batch":
        """With copies of these rows, in copies of the containers and objects that hold them.

        `is_thorough` also splits any other tensor or list that has the batch's size somewhere.
        """
        done = [(tensor, _taken(tensor, 0, rows, self.rows)) for tensor in self.tensors]

        def of_tensor(tensor: Tensor, is_in_an_object: bool = False) -> Tensor:
            for source, taken in done:
                if source is tensor:
                    return taken
            dims = range(tensor.dim() if is_thorough else min(is_in_an_object, tensor.dim()))
            dim = next((dim for dim in dims if tensor.shape[dim] == self.rows), None)
            if dim is None and is_thorough and tensor.dim() and not len(tensor) % self.rows:
                dim = 0
            return tensor if dim is None else _taken(tensor, dim, rows, self.rows)

        def is_for_each_row(value: object) -> bool:
            return is_thorough and type(value) is list and len(value) == self.rows

        def of_attribute(_: object, values: Sequence[Any]) -> Any:
            return of_tensor(values[0], True) if isinstance(values[0], Tensor) else values[0]

        def of_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return of_tensor(leaf)
            if is_for_each_row(leaf):
                return [leaf[row] for row in rows.tolist()]
            return map_together(of_attribute, [leaf]) if is_object(leaf) else leaf

        args, kwargs = map_leaves(of_leaf, (self.args, self.kwargs), is_for_each_row)
        return Batch(args, kwargs, [taken for _, taken in done], self.is_tiled, self.is_certain)

    def objects(self) -> list[Any]:
        """The arguments in which a model may leave something for its caller."""
        return [value for value in (*self.args, *self.kwargs.values()) if is_object(value)]

    def has_equal_rows(self, members: int) -> bool:
        """Such a batch, as a warm-up may use, cannot show that a model moves its rows."""
        rows = self.rows // members if self.is_tiled else self.rows
        dense = [tensor for tensor in self.tensors if tensor.layout is torch.strided]
        return rows > 1 and all(torch.equal(t[1:rows], t[: rows - 1]) for t in dense)


def entries_of(rows: Tensor, size: int, batch: int) -> Tensor:
    """Where these rows lie along a dimension of this size, into which a batch was flattened."""
    each = size // batch
    return (rows[:, None] * each + torch.arange(each, device="cpu")).flatten()


def _taken(tensor: Tensor, dim: int, rows: Tensor, batch: int) -> Tensor:
    return tensor.index_select(dim, entries_of(rows, tensor.shape[dim], batch).to(tensor.device))


def shared_out(args: Args, kwargs: Kwargs, names: Sequence[str], untiled: Collection[str]) -> Batch:
    """The batch as it is. `names` are those of all the arguments."""
    values = [*args, *kwargs.values()]
    if untiled:
        values = [value for name, value in zip(names, values, strict=True) if name not in untiled]
    found = tensors_in(values) or tensors_in([vars(v) for v in values if is_object(v)])
    found = [t for t in found if t.dim() and t.layout is torch.strided and not t.is_nested]
    if not found or any(isinstance(value, PackedSequence) for value in values):
        raise ValueError(
            "expected a dense tensor whose rows the members can share out, got "
            f"{[type(value).__name__ for value in values]}: pad or pack inside the model"
        )
    tensors, is_certain = _of_the_batch(found)
    return Batch(args, kwargs, tensors, False, is_certain)


@hidden_from_jit_trace
def _of_the_batch(tensors: list[Tensor]) -> tuple[list[Tensor], bool]:
    """Those with as many rows as the first, and whether that is all. A single row broadcasts."""
    several = [tensor for tensor in tensors if tensor.shape[0] != 1] or tensors
    found = [tensor for tensor in several if tensor.shape[0] == several[0].shape[0]]
    return found, len(found) == len(several)


def tiled(
    args: Args, kwargs: Kwargs, names: Sequence[str], untiled: Collection[str], members: int
) -> Batch:
    """The batch, repeated for each member."""
    done: list[tuple[Tensor, Tensor]] = []

    def tile(name: str, tensor: Tensor) -> Tensor:
        for source, repeated in done:  # Attention takes a shortcut if query is key.
            if source is tensor:
                return repeated
        if tensor.dim() == 0 or (done and not _has_the_batch(name, tensor, done[0][0])):
            return tensor
        done.append((tensor, torch.cat([tensor] * members)))
        return done[-1][1]

    def argument(name: str, value: object) -> object:
        if isinstance(value, PackedSequence):
            raise ValueError(f"cannot tile {name}, a PackedSequence: pack it inside the model")
        return value if name in untiled else map_tensors(functools.partial(tile, name), value)

    args = tuple(map(argument, names, args))
    kwargs = {name: argument(name, value) for name, value in kwargs.items()}
    if not done:
        raise ValueError("found no tensor to tile among the arguments")
    return Batch(args, kwargs, [repeated for _, repeated in done], True)


@hidden_from_jit_trace
def _has_the_batch(name: str, tensor: Tensor, first: Tensor) -> bool:
    """False for a single row, which broadcasts."""
    rows, batch = tensor.shape[0], first.shape[0]
    if rows != batch and rows != 1:
        raise ValueError(
            f"expected {batch} rows in {name}, as in the first tensor, got shape "
            f"{tuple(tensor.shape)}; if it has no batch dimension, name it in `untiled`"
        )
    return rows == batch
