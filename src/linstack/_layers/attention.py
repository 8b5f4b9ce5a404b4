"""What `nn.MultiheadAttention` computes between its projections."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._arguments.checks import OperandError


class Attention(NamedTuple):
    """The settings and masks of one call, under the names that torch gives them."""

    num_heads: int
    dropout_p: float
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    key_padding_mask: Tensor | None
    attn_mask: Tensor | None
    is_causal: bool
    need_weights: bool
    average_attn_weights: bool

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result and the weights, for projections of shape (batch, positions, features)."""
        if self.is_causal and self.attn_mask is None:
            raise OperandError("is_causal is only a hint about attn_mask, and attn_mask is None")
        if k.shape != v.shape or k.shape[0] != q.shape[0]:
            shapes = ", ".join(str(tuple(t.shape)) for t in (q, k, v))
            raise OperandError(f"expected one batch size, and a value for each key, got {shapes}")
        trusts_hint = self.is_causal and self.key_padding_mask is None and not self.need_weights
        mask = None if trusts_hint else self._mask(q, k)
        given = k.shape[1]
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and (self.bias_k is not None or self.add_zero_attn):
            mask = F.pad(mask, (0, k.shape[1] - given))
        q, k, v = (t.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
        weights = None
        if self.need_weights:
            scores = (q / math.sqrt(q.shape[-1])) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = F.dropout(weights, self.dropout_p)
            y = weights @ v
            weights = weights.mean(1) if self.average_attn_weights else weights
        else:
            y = F.scaled_dot_product_attention(q, k, v, mask, self.dropout_p, trusts_hint)
        return y.transpose(1, 2).flatten(2), weights

    def _extended(self, rows: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, with the positions that the layer adds to every sequence."""
        more = [] if learned is None else [learned.expand(rows.shape[0], 1, -1)]
        more += [rows.new_zeros(rows.shape[0], 1, rows.shape[2])] if self.add_zero_attn else []
        return torch.cat([rows, *more], 1) if more else rows

    def _mask(self, q: Tensor, k: Tensor) -> Tensor | None:
        """Both masks as one, which is added to scores of shape (batch, heads, queries, keys)."""
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
        mask, padding = self.attn_mask, self.key_padding_mask
        if mask is not None:
            shape = (queries, keys) if mask.dim() == 2 else (batch * self.num_heads, queries, keys)
            mask = _additive("attn_mask", mask, shape, q.dtype)
            mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, -1))
        if padding is None:
            return mask
        padding = _additive("key_padding_mask", padding, (batch, keys), q.dtype)[:, None, None]
        return padding if mask is None else mask + padding


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape or not (mask.is_floating_point() or mask.dtype is torch.bool):
        raise OperandError(
            f"expected {name} to be a boolean or floating tensor of shape {shape}, "
            f"got {mask.dtype} of shape {tuple(mask.shape)}"
        )
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
