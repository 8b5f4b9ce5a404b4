"""Turns every form of index that users pass into one: an int64 tensor of valid positions."""

import functools
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from .._torch import operators
from .._torch.calls import Mode, mode_of


class _Array(Protocol):
    """A NumPy array or integer, which linstack accepts without importing NumPy."""

    def __array__(self) -> object: ...


IndexLike: TypeAlias = Tensor | int | slice | Sequence[object] | _Array

_MASKS = (torch.bool, torch.uint8)  # Torch takes uint8 for a mask too, with a warning.
_INTEGERS = (torch.int64, torch.int32)


def positions(
    name: str, index: IndexLike, size: int, device: torch.device, mode: Mode = "plain"
) -> Tensor:
    """The positions from 0 to `size` - 1 that `index` picks, in its own shape.

    The result is a new tensor, because the user may change theirs before the backward pass.
    """
    if isinstance(index, slice):
        picked = range(size)[index]
        return torch.arange(len(picked), device=device) * picked.step + picked.start
    if type(index) is int and device.type != "cpu" and -size <= index < size:
        return torch.full((), index % size, device=device)  # A CUDA graph cannot hold a copy.
    index = index if isinstance(index, Tensor) else as_tensor(name, index)
    if index.dtype in _MASKS:
        if index.dim() != 1:
            raise IndexError(
                f"expected {name} as a mask of shape ({size},), got {tuple(index.shape)}"
            )
        return _looked_up(name, index, size).to(device)
    if index.dtype != torch.int64:
        if index.is_floating_point() or index.is_complex():
            raise IndexError(f"expected {name} to hold integers or a mask, got {index.dtype}")
        index = index.long()
    if mode != "eager" or type(index) is not Tensor or not index.is_cpu:
        is_opaque = index.is_cpu and mode_of(index) == "compiled"
        look_up = _compiled_look_up if is_opaque else _looked_up
        return look_up(name, index, size).to(device)
    if index.numel() > 512:  # `take` is slower for each element, but it is a single call.
        least, most = torch.aminmax(index)
        if least.item() >= 0 and most.item() < size:
            return index.to(device, copy=True)
    try:
        found = _all_positions(size).take(index)
        return found if device == found.device else found.to(device)
    except IndexError:
        return _looked_up(name, index, size)  # This raises our own error.


def integers(name: str, index: IndexLike, size: int, device: torch.device) -> Tensor:
    """The index as int64, unchecked, and with negative entries as they are."""
    if not isinstance(index, (slice, Tensor)):
        index = as_tensor(name, index)
    if (
        isinstance(index, slice)
        or index.dtype in _MASKS
        or index.is_floating_point()
        or index.is_complex()
    ):
        return positions(name, index, size, device)
    return index.long()


def key_for(
    name: str, index: IndexLike, size: int, device: torch.device, mode: Mode
) -> Tensor | slice:
    """What to put in square brackets on an accelerator, in as few launches as can be.

    A slice needs no copy from the host. Integers that are already there come back unchecked.
    """
    if isinstance(index, slice) and range(size)[index].step > 0:
        return index
    if type(index) is int and -size <= index < size:
        return slice(index % size, index % size + 1)
    is_ready = type(index) is Tensor and index.dtype in _INTEGERS and index.device == device
    if isinstance(index, Tensor) and is_ready and mode == "eager":
        return index.long()
    return positions(name, index, size, device, mode)


@functools.lru_cache(maxsize=64)
def _all_positions(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


def _looked_up(name: str, index: Tensor, size: int) -> Tensor:
    """Torch's own indexing checks the range, on any device and inside any transform."""
    everything = torch.arange(size, device=index.device)
    try:
        return everything[index] if index.dim() else everything[index.reshape(1)].squeeze(0)
    except IndexError as error:
        raise IndexError(f"{name} does not fit the {size} to choose from: {error}") from None


# On a CPU, Inductor's own check of an index aborts the process if it fails among several threads.
_compiled_look_up = operators.opaque(
    "positions",
    "(str name, Tensor index, SymInt size) -> Tensor",
    run=lambda name, index, size: positions(name, index, size, index.device, "eager").contiguous(),
    allocate=lambda name, index, size: index.new_empty(index.shape),
)


def as_tensor(name: str, index: object) -> Tensor:
    if isinstance(index, range):
        index = list(index)
    elif not isinstance(index, (int, list, tuple)) and hasattr(index, "strides"):
        index = index.copy()  # type: ignore[attr-defined]  # Torch refuses negative strides.
    try:
        tensor = torch.as_tensor(index, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise IndexError(f"expected {name} to hold integers or a mask, got {index!r}") from error
    is_empty = tensor.is_floating_point() and not tensor.numel()  # Torch reads [] as floats.
    return tensor.long() if is_empty else tensor
