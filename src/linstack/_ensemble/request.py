"""One call of an `Ensemble`, as a value."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._objects.containers import Args, Kwargs, map_tensors, tensor_leaves, tensors_in
from .._objects.watch import Contents
from .._op.context import forced
from .._torch.calls import any_autocast_enabled
from .deferred import current_modes


class Request(NamedTuple):
    function: Callable[..., object] | None  # None stands for calling the model.
    args: Args
    kwargs: Kwargs
    # For each tensor among `args`, whether it has a row for each member. Empty if none has.
    is_mapped: tuple[bool, ...] = ()

    def mapped(self) -> list[Tensor]:
        tensors = tensor_leaves(self.args) if self.is_mapped else []
        return [tensor for tensor, flag in zip(tensors, self.is_mapped, strict=True) if flag]

    def __call__(self, model: nn.Module) -> object:
        if self.function is None:
            return model(*self.args, **self.kwargs)
        return self.function(model, *self.args)

    def with_rows(self, rows: Sequence[Tensor]) -> "Request":
        """With these in place of the mapped tensors."""
        if not rows:
            return self
        flags, left = iter(self.is_mapped), iter(rows)
        args = map_tensors(lambda tensor: next(left) if next(flags) else tensor, self.args)
        return Request(self.function, args, self.kwargs)

    def for_member(self, turn: int) -> "Request":
        return self.with_rows([t[turn] for t in self.mapped()]) if self.is_mapped else self

    def signature(self) -> tuple[object, ...]:
        """What may send a call another way through the model. A new lambda has the old one's."""
        values, function = (*self.args, *self.kwargs.values()), self.function
        autocast = any_autocast_enabled() and current_modes()[2]
        signature = forced.name, autocast, *self.kwargs, *map(_kind_of, values)
        if function is None:
            return signature
        function = getattr(function, "func", function)
        around = [
            v for cell in getattr(function, "__closure__", None) or () for v in Contents(cell)
        ]
        code = getattr(function, "__code__", None) or type(function)
        return signature, code, self.is_mapped, *map(_kind_of, around)

    def gradients(self) -> object:
        """Which are needed. The passes of a reentrant checkpoint differ in this."""
        if not torch.is_grad_enabled():
            return None
        return tuple([x.requires_grad for x in self.args if isinstance(x, Tensor)])

    def numbers(self) -> list[float]:
        return [value for value in (*self.args, *self.kwargs.values()) if type(value) is float]

    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in tensors_in((self.args, self.kwargs))}


def _kind_of(value: Any, depth: int = 0) -> object:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout is not torch.strided:
            return value.layout
        return _kind_of_tensor(value.shape, value.dtype, value.is_cpu, value.is_contiguous())
    if type(value) in (bool, int, float, str):
        return type(value), not value
    if depth < 2 and isinstance(value, (Mapping, list, tuple)):
        items = value.values() if isinstance(value, Mapping) else value
        return type(value), *[_kind_of(item, depth + 1) for item in itertools.islice(items, 8)]
    return type(value)


@functools.lru_cache(maxsize=1024)
def _kind_of_tensor(shape: torch.Size, *facts: object) -> object:
    """Sizes between two powers of two count as one. So 0 and 1, where vmap has faults, do not."""
    return *facts, *map(int.bit_length, shape)


def mapped_request(function: Callable[..., object], args: Args, dims: Any, members: int) -> Request:
    if not callable(function):
        raise TypeError(f"expected fn to be callable, got {function!r}")
    if dims is None:
        return Request(function, args, {})
    found = _dim_of_each_tensor(args, (dims,) * len(args) if type(dims) is int else dims)
    left = iter(found)

    def moved(tensor: Tensor) -> Tensor:
        if (dim := next(left)) is None:
            return tensor
        if not (-tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == members):
            raise ValueError(
                f"expected {members} members along dim {dim} of an argument, as in_dims says, got "
                f"shape {tuple(tensor.shape)}"
            )
        return tensor.movedim(dim, 0)

    return Request(function, map_tensors(moved, args), {}, tuple(dim is not None for dim in found))


def _dim_of_each_tensor(value: Any, dims: Any) -> list[int | None]:
    if dims is None or type(dims) is int:
        count = len(tensor_leaves(value))
        if dims is not None and not count:
            raise ValueError(f"in_dims has {dims} for {value!r}, which holds no tensor")
        return [dims] * count
    if isinstance(dims, dict) and isinstance(value, Mapping) and dims.keys() == value.keys():
        value, dims = list(value.values()), [dims[key] for key in value]
    are_sequences = isinstance(dims, (tuple, list)) and isinstance(value, (tuple, list))
    if not are_sequences or len(dims) != len(value):
        raise ValueError(
            f"expected in_dims to be None, an int, or one entry for each argument, got {dims!r}"
        )
    return [dim for pair in zip(value, dims, strict=True) for dim in _dim_of_each_tensor(*pair)]
