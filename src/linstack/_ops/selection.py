"""Which backend runs a call."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends import aten, cpu, gpu
from .._groups import Groups
from .._torch_internals import needs_plain_torch
from . import reference

_NAMES = ("auto", "reference", "aten", "cpu", "triton")


class _Forced(threading.local):
    name = "auto"


_forced = _Forced()


def backends() -> dict[str, str]:
    """The backends that are usable here, and what each runs on.

    Example:
        >>> backends()["aten"]
        'any device'
    """
    usable = {"reference": "any device", "aten": "any device"}
    if cpu.INSTRUCTION_SET is not None:
        usable["cpu"] = cpu.INSTRUCTION_SET
    if runs_on := gpu.runs_on():
        usable["triton"] = runs_on
    return usable


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on one backend: "auto", "reference", "aten", "cpu" or "triton".

    A backend asked for by name runs each call or raises, and the backward pass uses the backend of
    its forward pass. Transforms, tracing, compilation and higher-order gradients always use plain
    torch.

    Example:
        >>> with use_backend("aten"):
        ...     y = linstack.StackedLinearLayer(3, 4, 5)(torch.randn(8, 3, 4))
    """
    if name not in _NAMES:
        raise ValueError(f"expected one of the backends {_NAMES}, got {name!r}")
    if name == "cpu" and cpu.INSTRUCTION_SET is None:
        raise RuntimeError(f"the cpu backend is not usable: {cpu.WHY_UNUSABLE}")
    if name == "triton" and gpu.runs_on() is None:
        raise RuntimeError("the triton backend needs Triton, and CUDA or TRITON_INTERPRET=1")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def backend_for(
    groups: Groups, x: Tensor, weight: Tensor, *vectors: Tensor | None, logsumexp: bool = False
) -> Any:
    """The module that is to run a call."""
    if needs_plain_torch(x, weight, *vectors):
        return reference
    name = _forced.name
    fits_cpu = x.is_cpu and x.dtype is torch.float32
    if name == "auto":
        # The cost rule lies in the kernel, which has a method for each kind of shape.
        if fits_cpu and cpu.INSTRUCTION_SET:
            return cpu
        return gpu.kernel() if x.is_cuda and gpu.is_faster(groups, x, weight, logsumexp) else aten
    if name == "cpu":
        if not fits_cpu:
            raise RuntimeError(
                f"the cpu backend expects torch.float32 on cpu, got {x.dtype} on {x.device}"
            )
        return cpu
    if name == "triton":
        if not gpu.can_run(x):
            raise RuntimeError(
                f"the triton backend expects one of {gpu.DTYPES} on a GPU of compute capability "
                f"8.0 or more, got {x.dtype} on {x.device}"
            )
        return gpu.kernel() if x.numel() and weight.numel() else aten  # nothing to multiply
    return aten if name == "aten" else reference
