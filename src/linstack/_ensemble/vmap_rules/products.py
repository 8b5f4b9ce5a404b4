"""The rules for linear layers and attention. `rules.py` says what a rule is."""

import functools
import inspect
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


def dot_product_attention(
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


def multi_head_attention(
    level: Level, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None] | None:
    """A mode sees torch's function as one call, so its projections would not reach the kernels."""
    given = dict(zip(_ATTENTION.parameters, args, strict=False)) | kwargs
    inputs = given["query"], given["key"], given["value"]
    has_static = given["static_k"] is not None or given["static_v"] is not None
    if has_static or {x.dim() for x in inputs} not in ({2}, {3}) or not inputs[0].numel():
        return None
    has_batch, padding, mask = inputs[0].dim() == 3, given["key_padding_mask"], given["attn_mask"]
    batch = inputs[0].shape[1] if has_batch else 1

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = linear(level, x, weight, bias)
        return F.linear(x, weight, bias) if y is None else y

    def joined(rows: Tensor) -> Tensor:
        """The members join the batch."""
        return level.stacked(rows).flatten(0, 1)

    def apart(rows: Tensor) -> Tensor:
        return level.batched(rows.unflatten(0, (-1, batch)) if has_batch else rows)

    def sequences(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return joined(project(x.transpose(0, 1) if has_batch else x[None], weight, bias))

    weight, bias = given["in_proj_weight"], given["in_proj_bias"]
    if given["use_separate_proj_weight"]:
        weight = None
    if weight is not None and inputs[0] is inputs[1] is inputs[2]:
        projected = sequences(inputs[0], weight, bias).chunk(3, -1)
    else:
        weights = [given[f"{x}_proj_weight"] for x in "qkv"] if weight is None else weight.chunk(3)
        projected = (
            *map(sequences, inputs, weights, [None] * 3 if bias is None else bias.chunk(3)),
        )
    for name in ("bias_k", "bias_v") if given["bias_k"] is not None else ():
        given[name] = joined(given[name].expand(batch, 1, -1))
    if padding is not None:
        given["key_padding_mask"] = joined(padding if has_batch else padding[None])
    if mask is not None and (mask.dim() == 3 or level.holds(mask)):
        given["attn_mask"] = joined(mask.expand(batch * given["num_heads"], *mask.shape[-2:]))
    given["dropout_p"] *= given["training"]
    attention = Attention(*[given[name] for name in Attention._fields])
    y, attended = level.outside(attention.__call__, *projected)
    y, attended = apart(y), None if attended is None else apart(attended)
    last = given["out_proj_weight"], given["out_proj_bias"]
    if has_batch and not inputs[0].is_contiguous():  # The module will put the batch first again.
        return project(y, *last).transpose(0, 1), attended
    return project(y.transpose(0, 1) if has_batch else y, *last), attended
