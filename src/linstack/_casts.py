"""Brings operands to one dtype, as torch does for its own operators but not for a kernel."""

from typing import Any

import torch
from torch import Tensor


def promoted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as `dtype` if that loses nothing by torch's rules; otherwise unchanged."""
    return x.to(dtype) if torch.promote_types(x.dtype, dtype) == dtype else x


def cast_like_linear(x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """The operands in the dtype in which `nn.Linear` would multiply them under autocast."""
    operands = (x, *parameters)
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(tensor.to(dtype) if _is_eligible(tensor) else tensor for tensor in operands)  # type: ignore[union-attr]


def _is_eligible(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
