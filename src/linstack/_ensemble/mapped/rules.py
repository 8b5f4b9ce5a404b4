"""The functions of torch for which vmap's own rule is slow or wrong.

A rule takes the level and the function's arguments, and returns None to leave the call to vmap.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.batching import Level
from ..._torch.calls import any_autocast_enabled
from .product_rules import dot_product_attention, linear, multi_head_attention
from .writes import NotVectorisable


def _embedding(level: Level, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    """vmap joins the tables. It forgets `padding_idx`, and lets an index reach the next one."""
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


def _side_by_side(level: Level, images: Tensor) -> Tensor:
    """As one batch, with the members' channels in a row."""
    return level.stacked(images).transpose(0, 1).flatten(1, 2)


def _apart(level: Level, images: Tensor) -> Tensor:
    return level.batched(images.unflatten(1, (level.members, -1)), 1)


def _conv2d(
    level: Level,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """On a CPU, convolutions with groups and pooling are much faster with the channels last."""
    if not (level.holds(weight) and input.is_cpu and input.dim() == 4 and input.numel()):
        return None
    x = input
    if level.holds(input) or groups > 1:
        x, groups = _side_by_side(level, input), groups * level.members
    # Unlike `contiguous`, this also sets the stride of a single channel, by which torch decides.
    weight = level.stacked(weight).flatten(0, 1).to(memory_format=torch.channels_last)
    bias = bias if bias is None else level.stacked(bias).flatten()
    return _apart(level, F.conv2d(x, weight, bias, stride, padding, dilation, groups))


def _pooling(
    function: Any, level: Level, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not (level.holds(input) and input.dim() == 4 and input.stride(1) == 1):
        return None
    return _apart(level, function(_side_by_side(level, input), *args, **kwargs))


def _batch_norm(level: Level, input: Tensor, *statistics: Any, **options: Any) -> Tensor | None:
    """One call of torch's kernel. vmap takes three, and fails on an input of lower precision."""
    vectors = *statistics, options["weight"], options["bias"]
    if (
        input.dim() < 2
        or not input.numel()
        or not all(t is None or level.holds(t) for t in vectors)
    ):
        return None
    mean, variance, weight, bias = (t if t is None else level.stacked(t) for t in vectors)
    options |= {"weight": weight if weight is None else weight.flatten()}
    options |= {"bias": bias if bias is None else bias.flatten()}
    running: Any = (t if t is None else t.view(-1) for t in (mean, variance))
    return _apart(level, F.batch_norm(_side_by_side(level, input), *running, **options))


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


def needs_its_rule(function: object, kwargs: Mapping[str, object], result: object) -> bool:
    """Whether compiled code, which has none of these rules, would compute something else."""
    if function is F.embedding:
        return kwargs["max_norm"] is not None or bool(kwargs["scale_grad_by_freq"])
    if function in _OTHER_NORMS:
        return result is not None
    return RULES[function] is _requires_grad or (
        function is F.batch_norm and any_autocast_enabled()
    )


_OTHER_NORMS = F.layer_norm, F.group_norm, F.instance_norm
# Torch 2.11 does not have the last.
_WRONG_UNDER_VMAP = (
    torch.select_scatter,
    Tensor.select_scatter,
    getattr(F, "linear_cross_entropy", None),
)
_POOLS = F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d
RULES: dict[object, Callable[..., object]] = {
    F.linear: linear,
    F.multi_head_attention_forward: multi_head_attention,
    F.embedding: _embedding,
    F.conv2d: _conv2d,
    F.scaled_dot_product_attention: dot_product_attention,
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    F.batch_norm: _batch_norm,
    **{norm: functools.partial(_in_the_inputs_dtype, norm) for norm in _OTHER_NORMS},
    **{f: functools.partial(_refused, f.__name__) for f in _WRONG_UNDER_VMAP if f},
    **{pool: functools.partial(_pooling, pool) for pool in _POOLS},
}
