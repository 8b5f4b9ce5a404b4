"""Brings operands to one dtype, as torch does for its own operators but not for a kernel."""

from typing import TypeVar

import torch
from torch import Tensor

from .._op.spec import Mixed, Operands
from .._torch.calls import autocast_dtype

_Operand = TypeVar("_Operand", bound=Tensor | None)


def promoted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as `dtype` if that loses nothing by torch's rules; otherwise unchanged."""
    return x.to(dtype) if torch.promote_types(x.dtype, dtype) == dtype else x


def autocast(operand: _Operand) -> _Operand:
    dtype = None if operand is None else autocast_dtype(operand)
    return operand if operand is None or dtype is None else operand.to(dtype)  # type: ignore[return-value]


def safe_to_keep(x: Tensor) -> Tensor:
    """Under autocast, torch's layers keep a cast copy of x, which allows `x += layer(x)`.

    The CPU kernel would keep x itself, so it gets a copy too.
    """
    is_cast = type(x) is Tensor and x.is_cpu and x.dtype is torch.float32 and autocast_dtype(x)
    return x.clone() if is_cast and torch.is_grad_enabled() else x


def under_autocast(
    operands: Operands, is_on_the_cpu_kernel: bool, result: torch.dtype | None
) -> tuple[Operands, Mixed | None]:
    """The CPU kernel casts as it reads, so it gets the operands as they are, and their dtypes."""
    x, weight, r, s, bias, _ = operands
    if is_on_the_cpu_kernel and (dtype := autocast_dtype(x)):
        return operands, Mixed(x.dtype, weight.dtype, result or dtype)
    return Operands(autocast(x), autocast(weight), autocast(r), autocast(s), autocast(bias)), None
