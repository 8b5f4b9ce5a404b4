"""Which backend runs a call, and the cache of its plans."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from .._backends import composed, cpu
from .._backends.aten import backend as aten
from .._backends.aten import by_hand
from .._backends.aten.product import Product
from .._backends.cards import card_of
from .._backends.gpu import backend as gpu
from .._backends.gpu import wins
from .._backends.kernel_plan import KernelPlan
from .._op import caches
from .._op.spec import Signature, Spec
from .._torch.calls import Mode
from .._torch.names import NO_KERNELS
from .._torch.notices import say_once


class Backend(Protocol):
    """What each of the backends' modules provides."""

    def absence(self) -> str | None:
        """Why the backend is not usable on this machine, with the cure, or None if it is usable."""

    def runs_on(self) -> str:
        """What `backends()` says of a usable backend."""

    def refusal(self, spec: Spec, signature: Signature) -> str | None:
        """Why the backend cannot run a call."""

    def plan(self, spec: Spec, signature: Signature, is_forced: bool) -> KernelPlan:
        """How to run a call that it has not declined. Unless forced, it may have a fallback."""


# The reference needs no plan.
_BACKENDS: Mapping[str, Backend] = {"cpu": cpu, "triton": gpu, "aten": aten}
_NAMES = ("auto", "reference", "aten", "cpu", "triton")
WATCHED = (
    "an exporter, a tracer, a transform or a mode of torch's watches the call, or a tensor is of a "
    "subclass"
)
MATRIX_UNIT = (
    "torch has this processor's matrix unit for bfloat16, which is the faster at this size"
)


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
    return (NO_KERNELS or _BACKENDS[name].absence()) if name in ("cpu", "triton") else None


@caches.bounded
def plan_for(name: str, spec: Spec, signature: Signature, whole: bool = False) -> KernelPlan:
    """The plan on the backend of this name. It may leave out a part of the epilogue.

    `whole` is for the operators of a compiled graph, which has settled what a kernel is to compute.
    """
    if whole:
        return _on_a_kernel(name, spec, signature)
    form = form_by_hand(name, spec, signature)
    if form is None:
        part = composed.part_for_the_kernel(spec, signature.weight_shape)
        return _on_a_kernel(name, part, signature)
    plan = aten.plan(spec, signature, is_forced=True)
    plan.in_torch, plan.keeps_result = form, False
    return plan


def form_by_hand(
    name: str, spec: Spec, signature: Signature, is_compiled: bool = False
) -> Product | None:
    """On an accelerator a call runs as a user would write it, unless there is a reason not to."""
    card = card_of(signature.device)
    if card is None or name not in ("auto", "aten"):
        return None
    # The measurements are of eager torch. They say nothing of what Inductor makes of a call.
    if name == "auto" and not is_compiled and wins.was_faster(spec, signature):
        return None
    return by_hand.form_for(spec, signature, card, is_compiled)


def runs_plain_torch(x: Tensor) -> bool:
    """Whether a dense or rank-1 layer is sure to get only torch's usual operators for x."""
    return not x.is_cpu and forced.name == "auto" and not wins.has_wins_on(x.device)


def is_sure_of_the_cpu_kernel(mode: Mode, x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether it will run an op on these, whatever their sizes, so that its options may be used."""
    name, tensors = forced.name, [x, *[t for t in parameters if t is not None]]
    if mode != "eager" or name not in ("auto", "cpu") or cpu.absence():
        return False
    if not all(t.is_cpu and t.dtype in cpu.DTYPES and t.numel() for t in tensors):
        return False
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    if dtype == torch.bfloat16:
        return name == "cpu" or not cpu.TORCH_HAS_A_MATRIX_UNIT
    return dtype == torch.float32


def _on_a_kernel(name: str, spec: Spec, signature: Signature) -> KernelPlan:
    is_forced = name != "auto"
    if is_forced and (reason := _BACKENDS[name].refusal(spec, signature)):
        raise RuntimeError(f"the {name} backend cannot run this call: {reason}")
    if spec.epilogue.fold and 0 in signature.x_shape + signature.weight_shape:
        return aten.plan(spec, signature, is_forced)  # The other kernels need something to fold.
    if is_forced:
        return _BACKENDS[name].plan(spec, signature, is_forced)
    faster: Backend = aten
    if card_of(signature.device) is None:
        faster = cpu if cpu.pays(spec, signature) else aten
    elif wins.was_faster(spec, signature):
        faster = gpu
    if reason := faster.refusal(spec, signature):
        say_why_not(reason)
    return (aten if reason else faster).plan(spec, signature, is_forced)


def why_not_faster(plan: KernelPlan) -> str | None:
    """Why "auto" has made this plan, if it is aten's."""
    if plan.backend != "aten" or forced.name != "auto":
        return None
    if plan.signature.device.type == "cpu":
        reason = cpu.refusal(plan.spec, plan.signature)
        if reason is None and not cpu.pays(plan.spec, plan.signature):
            return MATRIX_UNIT
        return reason and f"the cpu backend cannot run this call: {reason}"
    return "no kernel of linstack's was measured to be faster for this call on this device"


def say_why_not(reason: str) -> None:
    say_once(f"linstack runs on torch's own operators, and not its faster kernel, because {reason}")
