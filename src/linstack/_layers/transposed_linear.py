"""The rank-1 form of transformers' `Conv1D`, which is a linear layer with a transposed weight."""

import torch
from torch import Tensor, nn

from .._arguments.indices import IndexLike
from ..functional import batch_linear
from .rank_one import RankOneLayer, in_dtype_of, observed


def is_transposed_linear(cls: type) -> bool:
    """The class is found by name, and never imported."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


class _TransposedBatchLinear(RankOneLayer):
    """As `BatchLinear`, but `linear` only holds the weight, of shape (inputs, outputs)."""

    child_name, child_class = "linear", nn.Module

    def __init__(
        self, source: nn.Module, members: int, init: str | float, keep_weights: bool
    ) -> None:
        super().__init__(members, init)
        self.plain_class = next(filter(is_transposed_linear, type(source).__mro__))
        weight, bias = source.get_parameter("weight"), source.get_parameter("bias")
        self.in_features, self.out_features = weight.shape
        holder = nn.Module()
        holder.weight = nn.Parameter(torch.empty_like(weight))
        holder.register_parameter("bias", None)
        self._create_parameters(holder, self.in_features, self.out_features, bias=True)  # type: ignore[arg-type]
        self._widen_scales()
        if keep_weights:
            self._take_values(weight, bias)
        else:
            self.weight.detach().copy_(
                self.plain_class(self.out_features, self.in_features).weight.detach()
            )

    def _fan_in(self) -> int:
        return self.in_features

    def forward(self, x: Tensor, *, member: IndexLike | None = None) -> Tensor:
        if observed.by is not None:
            return observed.by.call(self, _TransposedBatchLinear.forward, x, member)
        r, s, x = in_dtype_of(self.child.weight, self.r_group, self.s_group, x)
        return batch_linear(x, self.child.weight.T, r, s, self.bias, member=member)

    @torch.no_grad()
    def plain_member(self, member: int) -> nn.Module:
        with torch.device("meta"):
            plain = self.plain_class(self.out_features, self.in_features)
        factors = self.r_group[member].outer(self.s_group[member])
        return self._with_member_values(plain, self.child.weight * factors, member)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_estimators={self.num_estimators}"
        )
