"""Turns every form of index that users pass into one: an int64 tensor of valid positions."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _checks, _operators
from ._torch_internals import is_compiled, is_watched, needs_plain_torch

IndexLike: TypeAlias = Tensor | int | slice | Sequence[Any] | Any  # Any: a NumPy array

_MASKS = (torch.bool, torch.uint8)  # as in torch, which warns about uint8


def positions(name: str, index: IndexLike, size: int, device: torch.device) -> Tensor:
    """The positions from 0 to `size` - 1 that `index` picks, in its own shape."""
    if isinstance(index, slice):
        picked = range(size)[index]
        return torch.arange(len(picked), device=device) * picked.step + picked.start
    index = as_tensor(name, index)
    if index.dtype in _MASKS:
        if index.dim() != 1:
            raise IndexError(
                f"expected {name} as a mask of shape ({size},), got {tuple(index.shape)}"
            )
    elif index.is_floating_point() or index.is_complex():
        raise IndexError(f"expected {name} to hold integers or a mask, got {index.dtype}")
    elif index.dtype != torch.int64:
        index = index.long()
    if index.dtype == torch.int64 and is_compiled(index):
        return _compiled_positions(name, index, size).to(device)
    return _checked(name, index, size, device)


def _checked(name: str, index: Tensor, size: int, device: torch.device) -> Tensor:
    if (
        index.dtype == torch.int64
        and index.is_cpu
        and not needs_plain_torch(index)
        and index.numel()
    ):
        least, most = torch.aminmax(index)
        if least.item() >= 0 and most.item() < size:
            return index.to(device, copy=True)  # the caller may change theirs before backward
    # Torch's own indexing checks the range, on any device and inside any transform.
    everything = torch.arange(size, device=index.device)
    try:
        picks = everything[index] if index.dim() else everything[index.reshape(1)].squeeze(0)
    except IndexError as error:
        raise IndexError(f"{name} does not fit the {size} to choose from: {error}") from None
    return picks.to(device)


# Inductor's own check of an index aborts the process if it fails among several threads.
_compiled_positions = _operators.opaque(
    "positions",
    "(str name, Tensor index, SymInt size) -> Tensor",
    lambda name, index, size: _checked(name, index, size, index.device).contiguous(),
    lambda name, index, size: index.new_empty(index.shape),
)


def broadcast_with_rows(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Views of both with one index for each row of `x`."""
    rows = x.shape[:-1]
    lacking = len(rows) - index.dim()
    if lacking >= 0 and not is_watched() and index.shape == rows[lacking:]:
        return x, index.expand(rows) if lacking else index
    _checks.check_routed_rows(x, index)
    index = torch.broadcast_tensors(index, index.new_empty(()).expand(rows))[0]
    return x.expand(*index.shape, x.shape[-1]), index


def as_tensor(name: str, index: Any) -> Tensor:
    if isinstance(index, Tensor):
        return index
    if isinstance(index, range):
        index = list(index)
    elif not isinstance(index, (int, list, tuple)) and hasattr(index, "strides"):
        index = index.copy()  # torch refuses a NumPy array with negative strides
    try:
        tensor = torch.as_tensor(index, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise IndexError(f"expected {name} to hold integers or a mask, got {index!r}") from error
    is_empty = tensor.is_floating_point() and not tensor.numel()  # torch reads [] as floats
    return tensor.long() if is_empty else tensor
