"""The C++ kernel as a `Kernel`: float32, on torch's own threads."""

import ctypes
import importlib
import os
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._groups import Groups

INSTRUCTION_SET: str | None = None
WHY_UNUSABLE = ""
# The extension's own functions, with no Python in between.
product: Any = None
outer_product: Any = None
reduce: Any = None
reduce_backward: Any = None


def _library_with_threads() -> str:
    """Windows does not look for a symbol in the libraries that a library depends on."""
    if sys.platform == "win32":
        return os.path.join(os.path.dirname(torch.__file__), "lib", "torch_cpu.dll")
    return torch._C.__file__


def attach(native: ModuleType, instruction_set: str | None) -> None:
    """Run on this build of the extension, with the named instruction set or else the widest."""
    global INSTRUCTION_SET, product, outer_product, reduce, reduce_backward
    usable = native.instruction_sets()
    if instruction_set and instruction_set not in usable:
        raise ValueError(f"expected LINSTACK_ISA to be one of {usable}, got {instruction_set!r}")
    if not usable:
        raise ImportError("this processor has neither AVX2 with FMA nor NEON")
    library = ctypes.CDLL(_library_with_threads())
    addresses = [
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (library.torch_parallel_for, library.torch_get_num_threads)
    ]
    chosen = instruction_set or usable[0]
    native.attach_torch(*addresses, torch.float32, torch.int64, usable.index(chosen))
    INSTRUCTION_SET = chosen
    product, outer_product = native.product, native.outer_product
    reduce, reduce_backward = native.reduce, native.reduce_backward


try:
    attach(importlib.import_module("linstack._native"), os.environ.get("LINSTACK_ISA"))
except ModuleNotFoundError:
    WHY_UNUSABLE = (
        "its extension was not built: reinstall it where there are a C++17 compiler and Python's "
        "headers (Python.h, from a package such as python3-dev)"
    )
except (ImportError, OSError) as error:
    WHY_UNUSABLE = f"its extension cannot run here ({error})"
except AttributeError as error:
    WHY_UNUSABLE = f"torch {torch.__version__} does not lend its threads ({error})"


def prepare(groups: Groups) -> Groups:
    return groups  # the kernel's counting sort is cheaper than keeping its result


def sums_scale_gradients_from_rows(groups: Groups, dy: Tensor, weight: Tensor) -> bool:
    # A pass over the weight costs about as much as multiplying it by a dozen rows.
    outputs, inputs = weight.shape
    return min(inputs, outputs) >= 8 and dy.numel() < 12 * groups.size * outputs
