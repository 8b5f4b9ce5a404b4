"""BatchEnsemble's linear layer: one shared weight, and a rank-1 factor for each member."""

import torch
from torch import Tensor, nn
from torch.types import Device

from .._arguments import checks, rows
from .._arguments.indices import IndexLike
from .._arguments.routes import checked_member, member_of_each_row
from .._op.reference import gathered
from .._torch.hooks import bare_weight
from .._torch.modules import attributes
from ..functional import batch_linear
from .rank_one import RankOneLayer, in_dtype_of, observed
from .sources import linear_arguments


class BatchLinear(RankOneLayer):
    """An ensemble of `num_estimators` linear layers for about the price of one.

    A drop-in for the class of this name in torch-uncertainty. Member m computes
    `((x * r_group[m]) @ weight.T) * s_group[m] + bias[m]`.

    Args:
        init: How `r_group` and `s_group` start: "normal" (mean 1, standard deviation 0.5),
            "signs" (±1), "ones", or a float, the standard deviation around 1.
        member_dim: With 0, the members share out the rows of an (N, ..., in_features) input in
            blocks. With -2, the input is (..., num_estimators or 1, in_features).

    Attributes:
        linear: The bias-free `nn.Linear` that holds the shared weight.
        r_group: (num_estimators, in_features).
        s_group: (num_estimators, out_features).
        bias: (num_estimators, out_features), or None.

    Example:
        >>> layer = BatchLinear(20, 30, num_estimators=4)
        >>> layer(torch.randn(8, 20)).shape  # two rows for each member
        torch.Size([8, 30])
    """

    __constants__ = ("in_features", "out_features", "num_estimators")
    in_features: int
    out_features: int
    linear: nn.Linear
    child_name, child_class = "linear", nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_estimators: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        init: str | float = "normal",
        member_dim: int = 0,
    ) -> None:
        super().__init__(num_estimators, init)
        self.in_features = checks.check_count("in_features", in_features, 0)
        self.out_features = checks.check_count("out_features", out_features, 0)
        checks.check_member_dim(member_dim)
        self.member_dim = member_dim
        linear = nn.Linear(self.in_features, self.out_features, False, device, dtype)
        self._create_parameters(linear, self.in_features, self.out_features, bias)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        num_estimators: int,
        *,
        init: str | float = "auto",
        keep_weights: bool = True,
    ) -> "BatchLinear":
        """An ensemble around a copy of `linear`'s weight, in which every member has its bias.

        The mode and the frozen state carry over. `init="auto"` is "normal" for a fresh layer and
        0.1 for a trained one. Only with "ones" does each member compute just what `linear` does.
        `keep_weights=False` takes the shape alone and draws everything afresh.

        Example:
            >>> BatchLinear.from_linear(torch.nn.Linear(20, 30), 3, init="ones").bias.shape
            torch.Size([3, 30])
        """
        return cls._from(linear, num_estimators, init, keep_weights)

    @classmethod
    def _arguments_like(cls, source: nn.Module) -> dict[str, object]:
        return linear_arguments(source)

    def _fan_in(self) -> int:
        return self.in_features  # whatever has replaced the child

    def forward(self, inputs: Tensor, *, member: IndexLike | None = None) -> Tensor:
        """See `functional.batch_linear` for the shapes, and for which member gets which row."""
        if observed.by is not None:
            return observed.by.call(self, BatchLinear.forward, inputs, member)
        linear, r, s, bias = attributes(self, "linear", "r_group", "s_group", "bias")
        weight = bare_weight(linear, nn.Linear)
        if weight is None:
            return self._forward_through_child(inputs, member)
        if r.dtype is not weight.dtype:
            r, s, inputs = in_dtype_of(weight, r, s, inputs)
        return batch_linear(inputs, weight, r, s, bias, member=member, member_dim=self.member_dim)

    def _forward_through_child(self, x: Tensor, member: IndexLike | None) -> Tensor:
        """Call `linear`, so that its hooks, pruning, quantization or replacement take effect."""
        if getattr(x, "is_nested", False) and self.member_dim == 0:
            return rows.on_nested(lambda padded: self._forward_through_child(padded, member), x)
        r, s, bias = self.r_group, self.s_group, self.bias
        r, s, x = in_dtype_of(next(self.linear.parameters(), None), r, s, x)
        checks.check_member_dim(self.member_dim)
        # The child may have no weight that can be read, so the check gets one that fits r and s.
        fitting = r.new_empty(()).expand(s.shape[-1], r.shape[-1])
        members = checks.check_rank_one(x, fitting, r, s, bias, self.member_dim)
        if member is not None:
            member = checked_member(x, member, self.member_dim)
        if self.member_dim:
            batch = rows.by_stack(x, members)
        else:
            batch, index = member_of_each_row(x, members, member)
            r, s, bias = gathered(index, r, s, bias)
        z = self.linear(batch.flattened(x) * r)
        y = z * s.to(z.dtype)
        return batch.unflattened(y if bias is None else y + bias.to(z.dtype))

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_estimators={self.num_estimators}, bias={self.bias is not None}"
        )
        return text + (f", member_dim={self.member_dim}" if self.member_dim else "")
