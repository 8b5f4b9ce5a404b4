"""Runs layers as one chain on the CPU kernel, where that is possible and pays."""

import torch
from torch import Tensor

from .._backends import cpu
from .._backends.cpu_chain import ChainPlan, run_with_autograd
from .._op.chain import Layer, Tensors
from .._torch.calls import any_autocast_enabled, mode_of, surely
from . import compiled_chain
from .fusing import fit, memo_under
from .selection import forced


def obstacle(x: Tensor) -> str | None:
    """Why no chain can take x, with the cure."""
    if x.dtype is not torch.float32 or not x.is_cpu:
        return f"it fuses only torch.float32 on cpu, and got {x.dtype} on {x.device}"
    if any_autocast_enabled():
        return "it does not fuse under autocast"
    if forced.name not in ("auto", "cpu"):
        return f"only the cpu backend fuses, and the {forced.name} backend is forced"
    if x.is_nested or x.layout is not torch.strided:
        return "it does not fuse nested or sparse tensors"
    return cpu.absence()


def run_first(layers: tuple[Layer, ...], x: Tensor, tensors: Tensors) -> tuple[int, Tensor | None]:
    """A number of leading layers and their result, or None if the caller is to run those itself.

    x has no `obstacle`, and `tensors` has a place for each step of all the layers.
    """
    mode = mode_of(x, *tensors)
    if mode != "eager":
        if mode == "plain" or not (x.dim() and surely(x.numel() > 0)):
            return len(layers), None
        count, chain = fit(layers, x, tensors)
        if chain is None:
            return count, None
        return count, compiled_chain.run(chain, x, tensors[: len(chain.steps)])

    kinds = [t is None or (t.shape, t.dtype, t.is_cpu) for t in tensors]
    memo = memo_under((layers, x.shape, x.is_contiguous(), *kinds))
    if not memo.length:
        count, chain = fit(layers, x, tensors) if x.dim() and x.numel() else (1, None)
        if chain is not None:
            memo.plan = ChainPlan(chain, x, tensors[: len(chain.steps)])
        memo.length = count
    plan = memo.plan
    if plan is None:
        return memo.length, None
    tensors = tensors[: len(plan.chain.steps)]
    if plan.has_dropout:
        tensors = plan.with_noise(x, tensors)
    if not torch.is_grad_enabled():
        return memo.length, plan.infer(x, tensors)
    if not plan.torch_keeps_input(tensors):
        # The separate layers would allow `x += layers(x)`, so the backward pass needs its own x.
        x = x.clone() if any(t is not None and t.requires_grad for t in (x, *tensors)) else x
    return memo.length, run_with_autograd(plan, x, *tensors)
