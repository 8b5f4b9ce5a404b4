"""Runs layers as one chain on the CPU kernel or on Triton, where that is possible and pays."""

import functools

import torch
from torch import Tensor

from .._backends import cpu
from .._backends.cpu_chain import WIDEST_ROW, CpuChainPlan
from .._backends.gpu import backend as gpu
from .._backends.gpu import health
from .._backends.run import Call, run
from .._backends.selection import TRACED
from .._op.context import forced
from .._op.description import PRODUCTS, Op, Step, Steps, Tensors
from .._op.masks import draw_seed, kept_by_seed
from .._op.memo import remembered
from .._torch.calls import (
    Mode,
    any_autocast_enabled,
    autocast_dtype,
    is_transformed,
    mode_of,
    surely,
)
from . import costs
from .fitting import Fit, fit


def obstacle(x: Tensor) -> str | None:
    """Why no chain can take x, with the cure."""
    name = forced.name
    if name not in ("auto", "cpu", "triton"):
        return f"only the cpu and triton backends fuse, and the {name} backend is forced"
    if x.is_nested or x.layout is not torch.strided:
        return "it does not fuse nested or sparse tensors"
    if name == "triton" or (name == "auto" and not x.is_cpu):
        return gpu.obstacle_to_chains(x, is_forced=name == "triton")
    if x.dtype not in cpu.DTYPES or not x.is_cpu:
        return f"on a CPU it fuses only float32 and bfloat16, and got {x.dtype} on {x.device}"
    if any_autocast_enabled() and autocast_dtype(x) not in (None, torch.bfloat16):
        return f"on a CPU it fuses under autocast to bfloat16 only, and got {autocast_dtype(x)}"
    return cpu.absence()


def run_first(layers: tuple[Steps, ...], x: Tensor, tensors: Tensors) -> tuple[int, Tensor | None]:
    """A number of leading layers and their result, or None if the caller is to run those itself.

    x has no `obstacle`, and `tensors` has a place for each step of all the layers.
    """
    mode = mode_of(x, *tensors)
    if mode == "plain":
        return len(layers), None
    is_eager = mode == "eager"
    if is_eager and any_autocast_enabled() and _on_triton(x) and (dtype := autocast_dtype(x)):
        return _after_casting(layers, x, tensors, dtype)
    try:
        count, call = describe_first(mode, x, tensors, layers, torch.is_grad_enabled())
        if call is None:
            return count, None
        tensors = tensors[: len(call.op.steps)]
        return count, run_eagerly(call, x, tensors) if is_eager else run(call, x, tensors)
    except health.LaunchError as error:
        health.give_up(error, is_forced=forced.name == "triton")
        return len(layers), None


@functools.partial(remembered, reads_strides=False)
def describe_first(
    mode: Mode, x: Tensor, tensors: Tensors, layers: tuple[Steps, ...], has_gradients: bool | None
) -> tuple[int, Call | None]:
    """A number of leading layers, and the call of their chain if they have one.

    With None for `has_gradients`, it is for the caller to ask whether the chain pays.
    """
    if mode == "compiled":
        has_rows = x.dim() > 0 and surely(x.numel() > 0)
        count, op, _ = fit(layers, x, tensors) if has_rows else Fit(len(layers), None)
        return count, None if op is None else Call(op, mode)
    count, op, _ = _fit_here(layers, x, tensors, has_gradients)
    if op is None:
        return count, None
    own = tensors[: len(op.steps)]
    if not _on_triton(x):
        return count, Call(op, mode, CpuChainPlan(op, x, own))
    plan = gpu.chain_plan(op, x, own, is_forced=forced.name == "triton")
    return count, None if plan is None else Call(op, mode, plan)


def run_eagerly(call: Call, x: Tensor, tensors: Tensors) -> Tensor:
    return run(call, _safe_to_keep(call.op, x, tensors) if torch.is_grad_enabled() else x, tensors)


def _safe_to_keep(op: Op, x: Tensor, tensors: Tensors) -> Tensor:
    """x, or a copy for the backward pass where the separate layers allow `x += layers(x)`."""
    step, first = op.steps[0], tensors[0]
    if first is None:
        torch_keeps_it = step.kind == "norm"
    else:
        # `nn.Linear` keeps a copy where it has to cast or flatten its input.
        is_cast = op.result_dtype is not None and x.dtype is torch.float32 and not step.promotes
        is_flattened = step.members is None and x.dim() > 2 and not x.is_contiguous()
        torch_keeps_it = first.requires_grad and not (is_cast or is_flattened)
    if torch_keeps_it or not any(t is not None and t.requires_grad for t in (x, *tensors)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def dropout_factors(x: Tensor, p: float) -> Tensor | None:
    """What a seeded dropout multiplies x by in any chain, or None if no chain could take it."""
    if is_transformed() or obstacle(x) or not x.dim():
        return None
    if not (surely(x.numel() > 0) and surely(x.shape[-1] <= WIDEST_ROW)):
        return None
    if not costs.seed_pays(x, x.shape[-1]):
        return None
    ones = x.new_ones(x.shape)
    factors = run_first(((Step("seeded dropout", p),),), ones, (None,))[1]
    if factors is None:  # A mode of torch's traces the call.
        return ones * kept_by_seed(draw_seed(x.device), x.shape, p) / (1 - p)
    return factors


def _after_casting(
    layers: tuple[Steps, ...], x: Tensor, tensors: Tensors, dtype: torch.dtype
) -> tuple[int, Tensor | None]:
    """Triton's chains have one dtype. Only a product's input may be rounded to that of autocast."""
    count, chain, _ = _fit_here(layers, x, tensors, torch.is_grad_enabled())
    if chain is None or chain.result_dtype is None:
        return count, None
    if not any(step.kind in PRODUCTS for step in next(filter(None, layers))):
        if any(step.kind in PRODUCTS for step in chain.steps):
            return 1, None
        dtype = chain.result_dtype
    cast = tuple(t if t is None else t.to(dtype) for t in tensors[: len(chain.steps)])
    with torch.autocast(x.device.type, enabled=False):
        count, y = run_first(layers[:count], x.to(dtype), cast)
    return count, y if y is None else y.to(chain.result_dtype)


def _on_triton(x: Tensor) -> bool:
    return forced.name == "triton" or not x.is_cpu


def _fit_here(
    layers: tuple[Steps, ...], x: Tensor, tensors: Tensors, has_gradients: bool | None
) -> Fit:
    if not (x.dim() and x.numel()):
        return Fit(1, None, "its input is empty or has no dimensions")
    length, op, _ = found = fit(layers, x, tensors, _on_triton(x))
    if op is None or has_gradients is None or costs.chain_pays(op, x, tensors, has_gradients):
        return found
    return Fit(length, None, costs.TORCH_IS_AS_FAST)


def why_not_first(layers: tuple[Steps, ...], x: Tensor, tensors: Tensors) -> str:
    """Why `run_first` has given no result."""
    if mode_of(x, *tensors) == "plain":
        return TRACED
    reason = _fit_here(layers, x, tensors, torch.is_grad_enabled()).reason
    return reason or "the fused kernels were not measured to be faster for this run, or have failed"
