"""Which backend runs a call."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._backends import aten, cpu, gpu, routed
from .._backends.chunked import ChunkedReducer
from .._groups import Groups
from .._torch_internals import MISSING, is_compiled, is_watched, needs_plain_torch
from . import reference

_NAMES = ("auto", "reference", "aten", "cpu", "triton")
_UNKNOWN_TORCH = f"torch {torch.__version__} has no {MISSING}"


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = "auto"  # as a class attribute, Dynamo would not notice when it is overridden


_forced = _Forced()


def backends() -> dict[str, str]:
    """The backends that are usable here, and what each runs on.

    Example:
        >>> backends()["aten"]
        'any device'
    """
    usable = {"reference": "any device", "aten": "any device"}
    if MISSING:
        return usable
    if cpu.INSTRUCTION_SET is not None:
        usable["cpu"] = cpu.INSTRUCTION_SET
    if runs_on := gpu.runs_on():
        usable["triton"] = runs_on
    return usable


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on one backend: "auto", "reference", "aten", "cpu" or "triton".

    A backend asked for by name runs each call or raises, and the backward pass uses the backend of
    its forward pass. Transforms, tracing, export and higher-order gradients always use plain torch.

    Example:
        >>> with use_backend("aten"):
        ...     y = linstack.StackedLinearLayer(3, 4, 5)(torch.randn(8, 3, 4))
    """
    if name not in _NAMES:
        raise ValueError(f"expected one of the backends {_NAMES}, got {name!r}")
    if MISSING and name in ("cpu", "triton"):
        raise RuntimeError(f"the {name} backend is not usable: {_UNKNOWN_TORCH}")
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
    """The module that is to run a call or, under `torch.compile`, a name for `backend_named`."""
    name = _forced.name
    if not needs_plain_torch(x, weight, *vectors):
        return backend_named(name, groups, x, weight, logsumexp)
    if name == "reference":
        return reference
    if is_compiled(x, weight, *vectors) and not x.is_complex():  # the passes do not conjugate
        return "cpu" if name == "auto" and _fits_cpu(x) and cpu.INSTRUCTION_SET else name
    if MISSING and not is_watched():
        _say_once(_UNKNOWN_TORCH)
        return aten
    return reference


def backend_named(
    name: str, groups: Groups, x: Tensor, weight: Tensor, logsumexp: bool = False
) -> Any:
    if name == "auto":
        if not _fits_cpu(x):
            is_for_triton = x.is_cuda and gpu.is_faster(groups, x, weight, logsumexp)
            return gpu.kernel() if is_for_triton else aten
        # The cost rule lies in the kernel, which has a method for each kind of shape.
        if cpu.INSTRUCTION_SET:
            return cpu
        _say_once(cpu.WHY_UNUSABLE)
        return aten
    if name == "cpu":
        if not _fits_cpu(x):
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


def kernel_of(backend: Any) -> Any:
    return routed if backend is aten else backend


def reducer_of(backend: Any, groups: Groups) -> Any:
    # A GPU tile needs rows with one weight, and a reduction needs rows with one result.
    is_fused = backend is cpu or (backend is not aten and groups.index is None)
    return backend if is_fused else ChunkedReducer(kernel_of(backend))


def _fits_cpu(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"linstack runs on torch's own operators, and not its faster kernel, because {reason}",
        stacklevel=1,
    )
