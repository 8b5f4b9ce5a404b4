"""The functions of torch for which vmap's own rule is slow or wrong.

A rule takes the level and the function's arguments, and returns None to leave the call to vmap.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._layers.attention import Attention
from ..._torch.batching import Level
from ...functional import stacked_linear


def linear(
    level: Level, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    if not (level.holds(weight) and weight.dim() == 2 and input.dim() and input.numel()):
        return None
    if input.layout is not torch.strided or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if level.holds(input):
        x = level.stacked(input).reshape(level.members, -1, input.shape[-1]).transpose(0, 1)
    else:
        x = input.reshape(-1, 1, input.shape[-1])
    bias = bias if bias is None else level.stacked(bias)
    y = level.outside(stacked_linear, x, level.stacked(weight), bias).transpose(0, 1)
    return level.batched(y.contiguous().view(level.members, *input.shape[:-1], weight.shape[0]))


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


def _dot_product_attention(
    level: Level,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    """The members join the batch, because vmap has no rule for torch's fused attention."""
    if any(t.dim() != 4 or t.shape[0] != query.shape[0] for t in (query, key, value)):
        return None
    batch = query.shape[0]
    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
        if level.holds(attn_mask) or attn_mask.shape[0] != 1:
            attn_mask = level.stacked(attn_mask.expand(batch, -1, -1, -1)).flatten(0, 1)
    q, k, v = (level.stacked(t).flatten(0, 1) for t in (query, key, value))
    attend = functools.partial(F.scaled_dot_product_attention, q, k, v, attn_mask, *args, **kwargs)
    return level.batched(level.outside(attend).unflatten(0, (level.members, batch)))


_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None] | None:
    """A mode sees torch's function as one call. Spelled out, its parts reach the other rules."""
    given = dict(zip(_ATTENTION.parameters, args, strict=False)) | kwargs
    inputs = given["query"], given["key"], given["value"]
    has_static = given["static_k"] is not None or given["static_v"] is not None
    if has_static or {x.dim() for x in inputs} not in ({2}, {3}):
        return None
    if inputs[0].dim() == 2:
        given |= {name: given[name][:, None] for name in ("query", "key", "value")}
        if given["key_padding_mask"] is not None:
            given["key_padding_mask"] = given["key_padding_mask"][None]
        y, attended = multi_head_attention(**given) or ()
        return y[:, 0], None if attended is None else attended[0]
    weight, bias = given["in_proj_weight"], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        weight = None
    if weight is not None and inputs[0] is inputs[1] is inputs[2]:
        projected = F.linear(inputs[0].transpose(0, 1), weight, bias).chunk(3, -1)
    else:
        weights = [given[f"{x}_proj_weight"] for x in "qkv"] if weight is None else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = (*map(F.linear, (x.transpose(0, 1) for x in inputs), weights, biases),)
    given["dropout_p"] *= given["training"]
    y, attended = Attention(*(given[name] for name in Attention._fields))(*projected)
    return F.linear(y.transpose(0, 1), given["out_proj_weight"], given["out_proj_bias"]), attended


def _requires_grad(level: Level, tensor: Tensor) -> bool:
    """A batched tensor says False, so a model that asks would skip its work on the gradient."""
    return level.unwrapped(tensor)[0].requires_grad


def needs_its_rule(function: object, kwargs: Mapping[str, object]) -> bool:
    """Whether compiled code, which has none of these rules, would compute something else."""
    if function is F.embedding:
        return kwargs["max_norm"] is not None or bool(kwargs["scale_grad_by_freq"])
    return RULES[function] is _requires_grad


_POOLS = F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d
RULES: dict[object, Callable[..., object]] = {
    F.linear: linear,
    F.embedding: _embedding,
    F.conv2d: _conv2d,
    F.scaled_dot_product_attention: _dot_product_attention,
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    **{pool: functools.partial(_pooling, pool) for pool in _POOLS},
}
