"""`nn.MultiheadAttention` with a rank-1 layer for each projection."""

import torch
from torch import Tensor, nn

from .._arguments.checks import OperandError
from .._torch.modules import replicas_of, set_has_one_input_weight
from .attention import Attention
from .batch_linear import BatchLinear

PROJECTIONS = "q_proj", "k_proj", "v_proj"


class _BatchMultiheadAttention(nn.MultiheadAttention):
    """The members share out the batch in blocks, whichever dimension that is.

    Its `in_proj_weight` and `in_proj_bias` are None, which keeps torch's fused layers from
    bypassing `q_proj`, `k_proj`, `v_proj` and `out_proj`.
    """

    @classmethod
    def _from(
        cls, source: nn.MultiheadAttention, members: int, init: str | float, keep_weights: bool
    ) -> "_BatchMultiheadAttention":
        """Its `out_proj` is still that of the source."""
        layer = replicas_of([source])[id(source)]
        layer.__class__ = cls
        for at, name in enumerate(PROJECTIONS):
            weight, bias = getattr(source, f"{name}_weight"), source.in_proj_bias
            plain = nn.Linear(1, 1, device="meta")
            plain.weight = _third(source.in_proj_weight, at) if weight is None else weight
            plain.bias = None if bias is None else _third(bias, at)
            projection = BatchLinear._from(plain, members, init, keep_weights)
            projection.weight.requires_grad_(plain.weight.requires_grad)
            layer.add_module(name, projection.train(source.training))
            setattr(layer, f"{name}_weight", None)
        layer.in_proj_weight = layer.in_proj_bias = None
        set_has_one_input_weight(layer, False)
        return layer

    def become_plain(self) -> None:
        """For a copy in which `nn.Linear` layers have taken the place of the rank-1 ones."""
        layers = [self.get_submodule(name) for name in PROJECTIONS]
        is_packed = self.kdim == self.vdim == self.embed_dim
        for name, layer in zip(PROJECTIONS, layers, strict=True):
            delattr(self, name)
            setattr(self, f"{name}_weight", None if is_packed else layer.weight)
        for name in ("weight", "bias") if is_packed else ("bias",):
            parts = [getattr(layer, name) for layer in layers]
            if parts[0] is not None:
                joined = nn.Parameter(torch.cat(parts), any(p.requires_grad for p in parts))
                setattr(self, f"in_proj_{name}", joined)
        set_has_one_input_weight(self, is_packed)
        self.__class__ = nn.MultiheadAttention  # type: ignore[assignment]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = query, key, value
        if query.is_nested or {x.dim() for x in inputs} not in ({2}, {3}):
            got = "a nested tensor" if query.is_nested else [tuple(x.shape) for x in inputs]
            raise OperandError(
                f"expected query, key and value of 2 or 3 dimensions each, got {got}"
            )
        has_batch = query.dim() == 3
        if not has_batch:
            inputs = query[None], key[None], value[None]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        elif not self.batch_first:
            inputs = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
        attention = Attention(
            num_heads=self.num_heads,
            dropout_p=self.dropout * self.training,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            is_causal=is_causal,
            need_weights=need_weights,
            average_attn_weights=average_attn_weights,
        )
        pairs = zip(PROJECTIONS, inputs, strict=True)
        y, weights = attention(*[getattr(self, name)(x) for name, x in pairs])
        y = self.out_proj(y)
        if not has_batch:
            return y[0], None if weights is None else weights[0]
        return y if self.batch_first else y.transpose(0, 1).contiguous(), weights


def _third(packed: Tensor, position: int) -> nn.Parameter:
    return nn.Parameter(packed.detach().chunk(3)[position], packed.requires_grad)
