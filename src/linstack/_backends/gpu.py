"""Whether the Triton kernels can run and where they pay, without importing Triton to find out."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

from .._groups import Groups

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MEASURED_ON = (9, 0)  # the compute capability of an H100 or H200
# Smaller calls are bound by the host, where torch launches its operators faster than Triton.
_LEAST_ROUTED_PRODUCTS = 1 << 26
_LEAST_TERMS = 1 << 26


@functools.cache
def runs_on() -> str | None:
    """One of "cuda" and "interpreter", or None."""
    if importlib.util.find_spec("triton") is None:
        return None
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "interpreter"
    return "cuda" if torch.version.cuda and torch.cuda.is_available() else None


@functools.cache
def kernel() -> ModuleType:
    return importlib.import_module(".triton", __package__)


@functools.cache
def _capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def can_run(x: Tensor) -> bool:
    if x.dtype not in DTYPES:
        return False
    if runs_on() == "interpreter":
        return x.is_cpu or x.is_cuda
    return x.is_cuda and _capability(x.get_device()) >= (8, 0)


def is_faster(groups: Groups, x: Tensor, weight: Tensor, logsumexp: bool) -> bool:
    """Whether the kernels were measured to beat `aten` in training, on such a call and GPU."""
    if groups.index is not None:
        is_large = weight.dim() == 3 and x.numel() * weight.shape[1] >= _LEAST_ROUTED_PRODUCTS
    else:
        is_large = logsumexp and x.shape[0] * groups.size * weight.shape[-2] >= _LEAST_TERMS
    if not is_large or runs_on() != "cuda" or _capability(x.get_device()) != _MEASURED_ON:
        return False
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return x.dtype is torch.bfloat16 or (x.dtype is torch.float32 and not uses_tf32)
