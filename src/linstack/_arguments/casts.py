"""Brings operands to one dtype, as torch does for its own operators but not for a kernel."""

from typing import TypeVar

import torch
from torch import Tensor

_Operand = TypeVar("_Operand", bound=Tensor | None)


def promoted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as `dtype` if that loses nothing by torch's rules; otherwise unchanged."""
    return x.to(dtype) if torch.promote_types(x.dtype, dtype) == dtype else x


def autocast(operand: _Operand) -> _Operand:
    """The operand in the dtype in which `nn.Linear` would multiply it under autocast."""
    if operand is None or not operand.is_floating_point() or operand.dtype == torch.float64:
        return operand
    device = operand.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operand
    return operand.to(torch.get_autocast_dtype(device))  # type: ignore[return-value]
