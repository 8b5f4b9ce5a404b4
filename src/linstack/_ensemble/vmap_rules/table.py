"""The functions of torch for which vmap's own rule is slow or wrong.

A rule takes the level and the function's arguments, and returns None to leave the call to vmap.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.batching import Level
from ..._torch.names import weight_norm
from ..refusal import NotVectorisable
from .images import batch_norm, conv2d, conv_transpose2d, group_norm, pooling
from .losses import cross_entropy
from .products import dot_product_attention, linear, multi_head_attention


def _embedding(level: Level, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    """vmap joins the tables. It forgets `padding_idx`, and lets an index reach the next one."""
    if options["sparse"] and torch.is_grad_enabled():
        raise NotVectorisable("a stacked table has no sparse gradient")
    if not level.holds(weight) or options["max_norm"] is not None:
        return None
    tables, size, padding = level.stacked(weight), weight.shape[0], options["padding_idx"]
    index = level.stacked(input).reshape(level.members, -1)
    starts = torch.arange(level.members, device=index.device)[:, None] * size
    rows = torch.where((index >= 0) & (index < size), index + starts, -1)
    options |= {"padding_idx": None, "sparse": False}
    y = F.embedding(rows, tables.flatten(0, 1), **options)
    if padding is not None and y.requires_grad:
        y = torch.where((index == range(size)[padding])[..., None], y.detach(), y)
    return level.batched(y.view(level.members, *input.shape, weight.shape[1]))


def _in_the_inputs_dtype(
    function: Any, level: Level, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    """Under autocast on a CPU, vmap's rule for a norm would return the dtype of its weight."""
    if not (input.is_cpu and input.dtype in (torch.bfloat16, torch.float16)):
        return None
    is_mixed = any(getattr(t, "dtype", None) is torch.float32 for t in kwargs.values())
    return function(input.float(), *args, **kwargs).to(input.dtype) if is_mixed else None


def _requires_grad(level: Level, tensor: Tensor) -> bool:
    """A batched tensor says False, so a model that asks would skip its work on the gradient."""
    return level.unwrapped(tensor)[0].requires_grad


def _refused(name: str, *_: object, **__: object) -> None:
    raise NotVectorisable(f"vmap's rule for {name} can give wrong results")


def _normalised_weight(level: Level, v: Tensor, g: Tensor, dim: int = 0) -> Tensor | None:
    """vmap has no rule for it."""
    others = [each for each in range(v.dim()) if each != dim]
    return v * (g / torch.linalg.vector_norm(v, dim=others, keepdim=True)) if others else None


def _for_each_member(function: Any, level: Level, *args: Any, **kwargs: Any) -> Tensor:
    """vmap would make one empty tensor, which the members could not fill with their own noise."""
    empty = function(*args, **kwargs)
    if level.holds(empty) or empty.requires_grad or not empty.is_contiguous():
        return empty
    return level.batched(empty.new_empty(level.members, *empty.shape))


_OTHER_NORMS = F.layer_norm, F.instance_norm
# Torch 2.11 does not have the last.
_WRONG_UNDER_VMAP = (
    torch.select_scatter,
    Tensor.select_scatter,
    getattr(F, "linear_cross_entropy", None),
)
_EMPTIES = torch.empty, torch.empty_like, Tensor.new_empty
_POOLS = F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d
RULES: dict[object, Callable[..., object]] = {
    F.linear: linear,
    F.multi_head_attention_forward: multi_head_attention,
    F.embedding: _embedding,
    F.cross_entropy: cross_entropy,
    F.conv2d: conv2d,
    F.conv_transpose2d: conv_transpose2d,
    F.scaled_dot_product_attention: dot_product_attention,
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    F.batch_norm: batch_norm,
    F.group_norm: group_norm,
    weight_norm: _normalised_weight,
    **{f: functools.partial(_for_each_member, f) for f in _EMPTIES},
    **{norm: functools.partial(_in_the_inputs_dtype, norm) for norm in _OTHER_NORMS},
    **{f: functools.partial(_refused, f.__name__) for f in _WRONG_UNDER_VMAP if f},
    **{pool: functools.partial(pooling, pool) for pool in _POOLS},
}
