"""Runs layers as one chain on the CPU kernel or on Triton, where that is possible and pays."""

import torch
from torch import Tensor

from .._backends import cpu
from .._backends.chain_plan import run_with_autograd
from .._backends.cpu_chain import WIDEST_ROW, CpuChainPlan
from .._backends.gpu import backend as gpu
from .._backends.gpu import health
from .._op.chain import PRODUCTS, Layer, Step, Tensors
from .._op.masks import draw_seed, kept_by_seed
from .._torch.calls import any_autocast_enabled, autocast_dtype, is_transformed, mode_of, surely
from . import compiled_chain
from .fusing import Fit, Memo, fit, memo_under
from .journal import journal, note
from .selection import WATCHED, forced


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


def run_first(layers: tuple[Layer, ...], x: Tensor, tensors: Tensors) -> tuple[int, Tensor | None]:
    """A number of leading layers and their result, or None if the caller is to run those itself.

    x has no `obstacle`, and `tensors` has a place for each step of all the layers.
    """
    mode, name = mode_of(x, *tensors), forced.name
    if mode != "eager":
        if mode == "plain" or not (x.dim() and surely(x.numel() > 0)):
            return len(layers), None
        count, chain, _ = fit(layers, x, tensors)
        if chain is None:
            return count, None
        return count, compiled_chain.run(chain, x, tensors[: len(chain.steps)])

    autocast = any_autocast_enabled() and autocast_dtype(x)
    if autocast and _on_triton(x):
        return _after_casting(layers, x, tensors, autocast)
    kinds = [t is None or (t.shape, t.dtype, t.is_cpu or t.device) for t in tensors]
    place = x.is_cpu or (x.device, torch.backends.cuda.matmul.fp32_precision)
    memo = memo_under((layers, name, place, autocast, x.shape, x.dtype, x.is_contiguous(), *kinds))
    try:
        if not memo.length:
            _plan(memo, layers, x, tensors)
        plan = memo.plan
        if plan is None:
            return memo.length, None
        if journal.notes is not None:
            note("cpu" if isinstance(plan, CpuChainPlan) else "triton")
        tensors = tensors[: len(plan.chain.steps)]
        if plan.has_dropout:
            tensors = plan.with_noise(x, tensors)
        if not torch.is_grad_enabled():
            return memo.length, plan.infer(x, tensors)
        if not plan.torch_keeps_input(x, tensors):
            # The separate layers would allow `x += layers(x)`, so the backward pass needs a copy.
            is_kept = any(t is not None and t.requires_grad for t in (x, *tensors))
            x = x.clone(memory_format=torch.contiguous_format) if is_kept else x
        return memo.length, run_with_autograd(plan, x, *tensors)
    except health.LaunchError as error:
        health.give_up(error, is_forced=name == "triton")
        return len(layers), None


def dropout_factors(x: Tensor, p: float) -> Tensor | None:
    """What a seeded dropout multiplies x by in any chain, or None if no chain could take it."""
    if is_transformed() or obstacle(x) or not x.dim():
        return None
    if not (surely(x.numel() > 0) and surely(x.shape[-1] <= WIDEST_ROW)):
        return None
    ones = x.new_ones(x.shape)
    factors = run_first(((Step("seeded dropout", p),),), ones, (None,))[1]
    if factors is None:  # A mode of torch's watches the call.
        return ones * kept_by_seed(draw_seed(x.device), x.shape, p) / (1 - p)
    return factors


def _after_casting(
    layers: tuple[Layer, ...], x: Tensor, tensors: Tensors, dtype: torch.dtype
) -> tuple[int, Tensor | None]:
    """Triton's chains have one dtype. Only a product's input may be rounded to that of autocast."""
    count, chain, _ = _fit_here(layers, x, tensors)
    if chain is None or chain.autocast_result is None:
        return count, None
    if not any(step.kind in PRODUCTS for step in next(filter(None, layers))):
        if any(step.kind in PRODUCTS for step in chain.steps):
            return 1, None
        dtype = chain.autocast_result
    cast = tuple(t if t is None else t.to(dtype) for t in tensors[: len(chain.steps)])
    with torch.autocast(x.device.type, enabled=False):
        count, y = run_first(layers[:count], x.to(dtype), cast)
    return count, y if y is None else y.to(chain.autocast_result)


def _plan(memo: Memo, layers: tuple[Layer, ...], x: Tensor, tensors: Tensors) -> None:
    count, chain, _ = _fit_here(layers, x, tensors)
    if chain is not None:
        operands, is_forced = (chain, x, tensors[: len(chain.steps)]), forced.name == "triton"
        memo.plan = (
            gpu.chain_plan(*operands, is_forced) if _on_triton(x) else CpuChainPlan(*operands)
        )
    memo.length = count


def _on_triton(x: Tensor) -> bool:
    return forced.name == "triton" or not x.is_cpu


def _fit_here(layers: tuple[Layer, ...], x: Tensor, tensors: Tensors) -> Fit:
    if not (x.dim() and x.numel()):
        return Fit(1, None, "its input is empty or has no dimensions")
    return fit(layers, x, tensors, _on_triton(x))


def why_not_first(layers: tuple[Layer, ...], x: Tensor, tensors: Tensors) -> str:
    """Why `run_first` has given no result."""
    if mode_of(x, *tensors) == "plain":
        return WATCHED
    reason = _fit_here(layers, x, tensors).reason
    return reason or "the fused kernels were not measured to be faster for this run, or have failed"
