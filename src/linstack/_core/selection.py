"""Which backend runs a call, and the cache of its plans."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch

from .._backends import composed, cpu, gpu
from .._backends.aten import backend as aten
from .._backends.kernel_plan import KernelPlan
from .._op.spec import Signature, Spec
from .._torch.names import MISSING


class Backend(Protocol):
    """What each of the backends' modules provides."""

    def absence(self) -> str | None:
        """Why the backend is not usable on this machine, with the cure, or None if it is usable."""

    def runs_on(self) -> str:
        """What `backends()` says of a usable backend."""

    def refusal(self, spec: Spec, signature: Signature, is_forced: bool) -> str | None:
        """Why the backend declines a call. Unless it is forced, being slower is a reason too."""

    def plan(self, spec: Spec, signature: Signature) -> KernelPlan:
        """How to run a call that the backend has not declined."""


# "auto" takes the first that does not decline the call. The reference needs no plan.
_BACKENDS: Mapping[str, Backend] = {"cpu": cpu, "triton": gpu, "aten": aten}
_NAMES = ("auto", "reference", "aten", "cpu", "triton")
UNKNOWN_TORCH = f"torch {torch.__version__} has no {MISSING}" if MISSING else None


class _Forced(threading.local):
    def __init__(self) -> None:
        # If this were a class attribute, Dynamo would not notice when an instance overrides it.
        self.name = "auto"


forced = _Forced()


def backends() -> dict[str, str]:
    """The backends that are usable here, and what each runs on.

    Example:
        >>> backends()["aten"]
        'any device'
    """
    usable = {name: _BACKENDS[name].runs_on() for name in _NAMES[2:] if not _absence(name)}
    return {"reference": "any device"} | usable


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
    if reason := _absence(name):
        raise RuntimeError(f"the {name} backend is not usable: {reason}")
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


def _absence(name: str) -> str | None:
    return (UNKNOWN_TORCH or _BACKENDS[name].absence()) if name in ("cpu", "triton") else None


@functools.lru_cache(maxsize=1024)
def plan_for(name: str, spec: Spec, signature: Signature, whole: bool = False) -> KernelPlan:
    """The plan on the backend of this name. Unless `whole`, it may leave out the epilogue."""
    spec = spec if whole else composed.part_for_the_kernel(spec, signature.weight_shape)
    if name != "auto" and (reason := _BACKENDS[name].refusal(spec, signature, is_forced=True)):
        raise RuntimeError(f"the {name} backend cannot run this call: {reason}")
    if spec.epilogue.fold and 0 in signature.x_shape + signature.weight_shape:
        return aten.plan(spec, signature)  # The other kernels need something to fold.
    if name != "auto":
        return _BACKENDS[name].plan(spec, signature)
    if cpu.takes(signature.dtype, signature.device) and (reason := cpu.absence()):
        say_once(reason)
    willing = (b for b in _BACKENDS.values() if not b.refusal(spec, signature, is_forced=False))
    return next(willing).plan(spec, signature)


@functools.cache
def say_once(reason: str) -> None:
    warnings.warn(
        f"linstack runs on torch's own operators, and not its faster kernel, because {reason}",
        stacklevel=1,
    )
