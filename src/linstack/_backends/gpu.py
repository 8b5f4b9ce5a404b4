"""Whether the Triton kernels can run, without importing Triton to find out."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def runs_on() -> str | None:
    """ "cuda", "interpreter", or None."""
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
