"""The "triton" backend. It imports Triton only when a call is to run on it.

Where "auto" chose it, a Triton that cannot build or launch a kernel gives one warning, and torch's
operators take over for good. Where the user named it, the error is raised.
"""

import functools
import importlib
import importlib.util
import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._op import caches
from .._op.chain import Chain, Tensors
from .._op.spec import Gradients, Operands, Signature, Spec
from .._torch.notices import say_once
from . import measured
from .aten import backend as aten
from .aten.chunked import ChunkedFold
from .cards import card_of
from .chain_plan import ChainPlan
from .kernel_plan import Kernel, KernelPlan

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# This gets the first error after which "auto" has given up on Triton.
failures: list[str] = []


class LaunchError(RuntimeError):
    """Triton could not be imported, or could not build or launch a kernel."""


@functools.cache
def runs_on() -> str:
    return "interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@functools.cache
def absence() -> str | None:
    has_device = runs_on() == "interpreter" or (torch.version.cuda and torch.cuda.is_available())
    if has_device and importlib.util.find_spec("triton"):
        return None
    return "it needs Triton (pip install triton), and CUDA or TRITON_INTERPRET=1"


def capability_of(device: torch.device) -> tuple[int, int]:
    card = card_of(device)
    return (card and card.capability) or (0, 0)


def precision_of(dtype: torch.dtype, setting: str | None) -> str:
    """`setting` is torch's, for float32 products."""
    return "tf32" if dtype == torch.float32 and setting == "tf32" else str(dtype).split(".")[1]


def refusal(spec: Spec, signature: Signature) -> str | None:
    return refusal_of(signature.dtype, signature.device)


def refusal_of(dtype: torch.dtype, device: torch.device) -> str | None:
    is_interpreted = runs_on() == "interpreter" and device.type in ("cpu", "cuda")
    if dtype not in _DTYPES or not (is_interpreted or capability_of(device) >= (8, 0)):
        return (
            f"it expects one of {_DTYPES} on a GPU of compute capability 8.0 or more, "
            f"got {dtype} on {device}"
        )
    return absence()


def kind_of(spec: Spec, signature: Signature) -> str | None:
    """The name under which such calls are measured, if they are."""
    is_shared = len(signature.weight_shape) == 2
    if spec.layout == "routed":
        return None if is_shared or spec.epilogue.fold else "routed"
    if signature.has_scales:
        is_even = spec.layout == "stacked" or signature.x_shape[0] == spec.groups * spec.run
        return "rank-1" if is_even else None
    if spec.epilogue.fold == "logsumexp":
        return "logsumexp-shared" if is_shared else "logsumexp-per-stack"
    return None


def region_of_wins(
    kind: str | None, precision: str, device: torch.device
) -> measured.Region | None:
    region = measured.WINS.get((capability_of(device), precision, kind or ""))
    if region is None or failures or absence():
        return None
    try:
        kernels("passes")
    except LaunchError as error:
        give_up(error, is_forced=False)
    return None if failures else region


def has_wins_on(device: torch.device) -> bool:
    if not measured.WINS or is_dynamo_compiling():
        return False
    capability = capability_of(device)
    return any(key[0] == capability for key in measured.WINS)


def was_faster(spec: Spec, signature: Signature) -> bool:
    precision = precision_of(signature.dtype, signature.precision)
    region = region_of_wins(kind_of(spec, signature), precision, signature.device)
    rows = signature.x_shape[0] * (spec.groups if spec.layout == "stacked" else 1)
    outputs, inputs = signature.weight_shape[-2:]
    return region is not None and region.holds(rows * inputs * outputs, inputs, outputs)


def is_worth_trying(spec: Spec, signature: Signature) -> bool:
    """For a call that does not run by hand. Folds and routed rows then need to save memory."""
    is_routed = spec.layout == "routed" and len(signature.weight_shape) == 3
    is_capable = signature.dtype in _DTYPES and capability_of(signature.device) >= (8, 0)
    saves_memory = is_capable and not failures and (is_routed or spec.epilogue.fold is not None)
    return saves_memory or was_faster(spec, signature)


def kernels(module: str) -> Any:
    """The module of this name among Triton's kernels."""
    try:
        return importlib.import_module(f"{__package__}.triton.{module}")
    except Exception as error:
        raise LaunchError(f"Triton cannot be imported: {error!r}") from error


def give_up(error: LaunchError, is_forced: bool) -> None:
    if is_forced:
        raise error
    if not failures:
        failures.append(str(error))
        caches.clear_all()
        say_once(
            f"linstack runs on torch's own operators from now on. {error}. Triton needs a C "
            "compiler, Python's headers (Python.h, from a package such as python3-dev) and a "
            "folder that it may write to (TRITON_CACHE_DIR)"
        )


class _OrElse:
    """A `Kernel` on Triton, or else on torch's operators."""

    def __init__(self, kernel: Kernel, fallback: Kernel) -> None:
        self._kernel, self._fallback = kernel, fallback

    def forward(self, spec: Spec, operands: Operands, y: Tensor) -> None:
        if not failures:
            try:
                return self._kernel.forward(spec, operands, y)
            except LaunchError as error:
                give_up(error, is_forced=False)
        self._fallback.forward(spec, operands, y)

    def backward(
        self, spec: Spec, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients
    ) -> None:
        if not failures:
            try:
                return self._kernel.backward(spec, operands, y, dy, into)
            except LaunchError as error:
                give_up(error, is_forced=False)
        self._fallback.backward(spec, operands, y, dy, into)


def plan(spec: Spec, signature: Signature, is_forced: bool) -> KernelPlan:
    fallback = aten.plan(spec, signature, is_forced)
    if not math.prod(signature.x_shape + signature.weight_shape):
        return fallback  # There is nothing to multiply.
    try:
        precision = precision_of(signature.dtype, signature.precision)
        kernel = kernels("passes").Passes(precision, capability_of(signature.device))
    except LaunchError as error:
        give_up(error, is_forced)
        return fallback
    is_head = spec.layout == "stacked" and spec.epilogue.fold is not None
    is_for_memory = is_head and not (is_forced or was_faster(spec, signature))
    if is_for_memory and not kernel.folds_cheaply(*signature.weight_shape[-2:]):
        return fallback  # Chunks save memory too.
    # A tile needs rows that share a weight, and a fused fold needs rows that share a result.
    if spec.layout == "routed" and spec.epilogue.fold:
        kernel = ChunkedFold(kernel)
    found = KernelPlan(spec, signature, kernel if is_forced else _OrElse(kernel, fallback.kernel))
    if kind_of(spec, signature) == "rank-1":
        found.in_torch = kernels("rank_one").AroundCublas(found, is_forced)
    return found


def _precision_for(x: Tensor) -> str:
    return precision_of(x.dtype, torch.backends.cuda.matmul.fp32_precision if x.is_cuda else None)


def obstacle_to_chains(x: Tensor, is_forced: bool) -> str | None:
    if is_dynamo_compiling():
        return "Inductor fuses them by itself"
    if is_forced:
        return refusal_of(x.dtype, x.device)
    if has_wins_on(x.device) and region_of_wins("run", _precision_for(x), x.device):
        return refusal_of(x.dtype, x.device)
    return (
        "its fused kernels were not measured to be faster on this device and in this precision. "
        'On an NVIDIA GPU, use_backend("triton") asks for them'
    )


def chain_plan(chain: Chain, x: Tensor, tensors: Tensors, is_forced: bool) -> ChainPlan | None:
    """None if the layers are to run one by one."""
    if not is_forced:
        region = region_of_wins("run", _precision_for(x), x.device)
        widest = max((t.shape[-1] for t in tensors if t is not None), default=0)
        rows = math.prod(chain.shape_of(x.shape, 1))
        # Around a bare ReLU, torch's own operators already make as few launches.
        saves = any(step.kind in ("scale", "norm", "seeded dropout") for step in chain.steps)
        if not (saves and region and region.holds(rows * widest * widest, widest, widest)):
            return None
    return kernels("chain").TritonChainPlan(chain, x, tensors, is_forced)
