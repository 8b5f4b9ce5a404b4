"""Independent linear layers, side by side."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.types import Device

from .._arguments.checks import check_count
from .._arguments.indices import IndexLike
from .._torch.modules import attributes
from ..functional import stacked_linear
from .members import HasMembers
from .scale_init import default_bound
from .sources import linear_arguments


class StackedLinearLayer(HasMembers):
    """`n_stacks` independent linear layers that run in one pass.

    A drop-in for the class of this name in scvi-tools. Stack k computes
    `x[..., k, :] @ weight[k].T + bias[k]`, which takes (..., n_stacks or 1, in_features) to
    (..., n_stacks, out_features).

    Attributes:
        weight: (n_stacks, out_features, in_features).
        bias: (n_stacks, out_features), or None.

    Example:
        >>> layer = StackedLinearLayer(n_stacks=4, in_features=64, out_features=128)
        >>> layer(torch.randn(32, 4, 64)).shape
        torch.Size([32, 4, 128])
    """

    __constants__ = ("n_stacks", "in_features", "out_features")
    n_stacks: int
    in_features: int
    out_features: int
    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        n_stacks: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_stacks = check_count("n_stacks", n_stacks, 1)
        self.in_features = check_count("in_features", in_features, 0)
        self.out_features = check_count("out_features", out_features, 0)
        shape = (self.n_stacks, self.out_features)
        self.weight = nn.Parameter(
            torch.empty(*shape, self.in_features, device=device, dtype=dtype)
        )
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    @classmethod
    def from_linears(cls, linears: Iterable[nn.Linear]) -> "StackedLinearLayer":
        """Stack copies of `nn.Linear` layers of one shape, dtype and device.

        A parameter must be frozen in all of them or in none. No random numbers are drawn.

        Example:
            >>> StackedLinearLayer.from_linears([torch.nn.Linear(4, 5) for _ in range(3)])
            StackedLinearLayer(in_features=4, out_features=5, n_stacks=3, bias=True)
        """
        linears = list(linears)
        if not linears:
            raise ValueError("expected at least one nn.Linear, got none")
        kinds = [linear_arguments(linear) for linear in linears]
        for position, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise ValueError(f"expected layers like {kinds[0]}, got {kind} at {position}")
        first = linears[0]
        kinds[0]["device"] = "meta"
        layer = cls(len(linears), **kinds[0])
        for name in ("weight", "bias") if first.bias is not None else ("weight",):
            sources = [getattr(linear, name) for linear in linears]
            frozen = [at for at, source in enumerate(sources) if not source.requires_grad]
            if 0 < len(frozen) < len(sources):
                raise ValueError(
                    f"expected the {name} to be frozen in all the layers or in none, got it frozen "
                    f"at {frozen}. Make them all trainable, and hold some with linstack.freeze"
                )
            stacked = torch.stack([source.detach() for source in sources])
            setattr(layer, name, nn.Parameter(stacked, not frozen))
        return layer.train(first.training)

    def reset_parameters(self) -> None:
        """Draw every stack afresh as `nn.Linear` would: uniform within ±1/√in_features."""
        bound = default_bound(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(
        self,
        x: Tensor,
        output_subset: IndexLike | None = None,
        stack_subset: IndexLike | None = None,
        *,
        reduce: str | None = None,
        gates: Tensor | None = None,
        ignore_index: int | None = None,
    ) -> Tensor:
        """(..., n_stacks or 1, in_features) to (..., n_stacks, out_features).

        See `functional.stacked_linear` for the other arguments.
        """
        weight, bias = attributes(self, "weight", "bias")
        return stacked_linear(
            x,
            weight,
            bias,
            output_subset=output_subset,
            stack_subset=stack_subset,
            reduce=reduce,
            gates=gates,
            ignore_index=ignore_index,
        )

    def plain_member(self, member: int) -> nn.Module:
        return self._filled(nn.Linear(self.in_features, self.out_features, device="meta"), member)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"n_stacks={self.n_stacks}, bias={self.bias is not None}"
        )
