"""Autocast, which reaches neither a kernel nor the elementwise steps around a matmul by itself."""

from typing import Any

import torch
from torch import Tensor


def cast_like_linear(x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """The operands in the dtype in which `nn.Linear` would multiply them."""
    operands = (x, *parameters)
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(tensor.to(dtype) if _is_eligible(tensor) else tensor for tensor in operands)  # type: ignore[union-attr]


def _is_eligible(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
