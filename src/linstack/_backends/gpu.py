"""The "triton" backend. It imports Triton only when a call is to run on it."""

import functools
import importlib.util
import math
import os

import torch

from .._op.spec import Signature, Spec
from .aten import backend as aten
from .aten.chunked import ChunkedFold
from .kernel_plan import KernelPlan

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MEASURED_ON = (9, 0)  # This is the compute capability of an H100 or H200.
# In smaller calls launch overhead dominates, and torch launches its operators faster than Triton.
_LEAST_ROUTED_PRODUCTS = 1 << 26
_LEAST_TERMS = 1 << 26


@functools.cache
def runs_on() -> str:
    return "interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@functools.cache
def absence() -> str | None:
    has_device = runs_on() == "interpreter" or (torch.version.cuda and torch.cuda.is_available())
    if has_device and importlib.util.find_spec("triton"):
        return None
    return "it needs Triton, and CUDA or TRITON_INTERPRET=1"


def refusal(spec: Spec, signature: Signature, is_forced: bool) -> str | None:
    dtype, device = signature.dtype, signature.device
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    is_interpreted = runs_on() == "interpreter" and device.type in ("cpu", "cuda")
    if dtype not in _DTYPES or not (is_interpreted or capability >= (8, 0)):
        return (
            f"it expects one of {_DTYPES} on a GPU of compute capability 8.0 or more, "
            f"got {dtype} on {device}"
        )
    was_measured = capability == _MEASURED_ON and not is_interpreted
    if is_forced or (was_measured and _was_faster(spec, signature)):
        return absence()
    return "it was not measured to beat torch's operators on such a call and GPU"


def _was_faster(spec: Spec, signature: Signature) -> bool:
    is_full_float32 = signature.dtype == torch.float32 and signature.precision != "tf32"
    if not (is_full_float32 or signature.dtype == torch.bfloat16):
        return False
    *stacks, outputs, inputs = signature.weight_shape
    results = signature.x_shape[0] * outputs
    if spec.layout == "routed":
        return bool(stacks) and results * inputs >= _LEAST_ROUTED_PRODUCTS
    return spec.epilogue.fold == "logsumexp" and results * spec.groups >= _LEAST_TERMS


def plan(spec: Spec, signature: Signature) -> KernelPlan:
    if not math.prod(signature.x_shape + signature.weight_shape):
        return aten.plan(spec, signature)  # There is nothing to multiply.
    from . import triton as kernel

    # A tile needs rows that share a weight, and a fused fold needs rows that share a result.
    if spec.layout == "routed" and spec.epilogue.fold:
        return KernelPlan(spec, signature, ChunkedFold(kernel))
    return KernelPlan(spec, signature, kernel)
