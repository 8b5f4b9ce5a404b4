"""The C++ kernel as a `Kernel`: float32, on torch's own threads."""

import ctypes
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._groups import Groups

INSTRUCTION_SET: str | None = None
WHY_UNUSABLE = ""
_native: Any = None
_isa = 0


def attach(native: ModuleType, instruction_set: str | None) -> None:
    """Run on this build of the extension, with the named instruction set or else the widest."""
    global INSTRUCTION_SET, _native, _isa
    usable = native.instruction_sets()
    if instruction_set and instruction_set not in usable:
        raise ValueError(f"expected LINSTACK_ISA to be one of {usable}, got {instruction_set!r}")
    if not usable:
        raise ImportError("this processor has neither AVX2 with FMA nor NEON")
    library = ctypes.CDLL(torch._C.__file__)
    addresses = [
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (library.torch_parallel_for, library.torch_get_num_threads)
    ]
    native.attach_torch(*addresses, torch.float32, torch.int64)
    INSTRUCTION_SET = instruction_set or usable[0]
    _native, _isa = native, usable.index(INSTRUCTION_SET)


try:
    from .. import _native as _built

    attach(_built, os.environ.get("LINSTACK_ISA"))
except (ImportError, OSError, AttributeError) as error:
    WHY_UNUSABLE = f"its extension was not built or cannot run here ({error})"


def _dense(vectors: Tensor | None) -> Tensor | None:
    """A row for each group is small enough to copy in the rare case that it is strided."""
    return vectors if vectors is None else vectors.contiguous()


def product(
    groups: Groups,
    x: Tensor,
    weight: Tensor,
    transposed: bool,
    input_scale: Tensor | None,
    output_scale: Tensor | None,
    bias: Tensor | None,
    y: Tensor | None,
    against: Tensor | None,
    folded: Tensor | None,
) -> None:
    vectors = _dense(input_scale), _dense(output_scale), _dense(bias)
    _native.product(_isa, groups, x, weight, transposed, *vectors, y, against, folded)


def outer_product(
    groups: Groups,
    x: Tensor,
    dy: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    weight_grad: Tensor | None,
    r_grad: Tensor | None,
    s_grad: Tensor | None,
    bias_grad: Tensor | None,
) -> None:
    gradients = weight_grad, r_grad, s_grad, bias_grad
    _native.outer_product(_isa, groups, x, dy, weight, _dense(r), _dense(s), *gradients)


def sums_scale_gradients_from_rows(groups: Groups, dy: Tensor, weight: Tensor) -> bool:
    # A pass over the weight costs about as much as multiplying it by a dozen rows.
    outputs, inputs = weight.shape
    return inputs >= 16 and outputs >= 16 and dy.numel() < 12 * groups.size * outputs
