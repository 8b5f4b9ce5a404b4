"""BatchEnsemble's convolutions, around torch's own."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _checks, _rows
from .._indices import IndexLike
from .._torch_internals import is_watched, runs_only_forward
from .rank_one import RankOneLayer
from .sources import common_arguments

# Elements that a block of the input needs in order to repay a call of its own.
_LEAST_BLOCK_CPU, _LEAST_BLOCK_ACCELERATOR = 1 << 14, 1 << 21
_WEIGHT_PASSES = 4  # that scaling a weight and its gradient takes, where scaling rows takes one
Size = int | tuple[int, ...]


class _BatchConv(RankOneLayer):
    child_name = "conv"
    spatial_dims: ClassVar[int]
    geometry: ClassVar[tuple[str, ...]] = ("stride", "padding", "dilation", "groups")
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    groups: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        num_estimators: int,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        init: str | float = "normal",
    ) -> None:
        super().__init__(num_estimators, init)
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        self._adopt(self.child_class(*sizes, bias=False, device=device, dtype=dtype), bias)

    def _adopt(self, child: Any, bias: bool) -> None:
        for name in ("in_channels", "out_channels", "kernel_size", *self.geometry):
            setattr(self, name, getattr(child, name))
        self._create_parameters(child, self.in_channels, self.out_channels, bias)

    @classmethod
    def _arguments_like(cls, source: Any) -> dict[str, Any]:
        common = common_arguments(source, cls.child_class)
        names = "in_channels", "out_channels", "kernel_size", *cls.geometry
        return {name: getattr(source, name) for name in names} | common

    def _weight_factors(self, r: Tensor, s: Tensor) -> Tensor:
        down, across = (t.unflatten(1, (self.groups, -1)) for t in (s, r))
        factors = (down.unsqueeze(3) * across.unsqueeze(2)).flatten(1, 2)
        return factors[(..., *[None] * self.spatial_dims)]

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = F.conv1d if self.spatial_dims == 1 else F.conv2d
        return convolve(x, weight, bias, *(getattr(self.child, name) for name in self.geometry))

    def forward(self, inputs: Tensor, *, member: IndexLike | None = None) -> Tensor:
        """The members share out dim 0 as in `BatchLinear`, or as `member` says."""
        r, s, bias, child = self.r_group, self.s_group, self.bias, self.child
        _checks.check_images(inputs, r, self.spatial_dims)
        x = _checks.promoted(inputs, r.dtype)
        rows = x.new_empty(x.shape[0], 1)
        _, groups = _rows.rows_by_member(rows, r.shape[0], 0, member)
        if member is None and self._is_cheaper_by_member(x, groups.run):
            return self._by_member(x.split(groups.run), r, s, bias)
        if isinstance(member, int) and self._is_cheaper_by_member(x, len(x)):
            own_bias = None if bias is None else bias[member, None]
            return self._by_member([x], r[member, None], s[member, None], own_bias)

        index = groups.of_rows(rows)

        def for_rows(parameter: Tensor) -> Tensor:
            return parameter.index_select(0, index)[(..., *[None] * self.spatial_dims)]

        y = child(x * for_rows(r))
        if bias is None:
            return y * for_rows(s).to(y.dtype)
        return (y * for_rows(s).to(y.dtype)).add_(for_rows(bias))

    def _is_cheaper_by_member(self, x: Tensor, rows: int) -> bool:
        """Whether to scale the weight for each member, which leaves the batch alone."""
        child = self.child
        if is_watched() or type(child) is not self.child_class or not runs_only_forward(child):
            return False
        if child.bias is not None or child.padding_mode != "zeros" or not len(x):
            return False
        least = _LEAST_BLOCK_CPU if x.is_cpu else _LEAST_BLOCK_ACCELERATOR
        block = rows * x[0].numel() * (1 + self.out_channels / max(self.in_channels, 1))
        return block >= max(least, _WEIGHT_PASSES * child.weight.numel())

    def _by_member(self, blocks: Any, r: Tensor, s: Tensor, bias: Tensor | None) -> Tensor:
        weights = [self.child.weight * factor for factor in self._weight_factors(r, s)]
        biases = [None] * len(r) if bias is None else bias.unbind()
        results = [
            self._convolve(block, weights[at % len(r)], biases[at % len(r)])
            for at, block in enumerate(blocks)
        ]
        return results[0] if len(results) == 1 else torch.cat(results)

    def extra_repr(self) -> str:
        names = "in_channels", "out_channels", "kernel_size", "num_estimators", "stride"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class BatchConv1d(_BatchConv):
    """An ensemble of `nn.Conv1d` layers, a drop-in for torch-uncertainty's class of this name.

    Member m scales the input's channels by `r_group[m]`, applies the shared child `conv`, scales
    the result by `s_group[m]` and adds `bias[m]`. `init` is as in `BatchLinear`.

    Example:
        >>> BatchConv1d(3, 8, kernel_size=3, num_estimators=4)(torch.randn(12, 3, 20)).shape
        torch.Size([12, 8, 18])
    """

    child_class, spatial_dims = nn.Conv1d, 1

    @classmethod
    def from_conv1d(
        cls,
        conv1d: nn.Conv1d,
        num_estimators: int,
        *,
        init: str | float = "normal",
        keep_weights: bool = True,
    ) -> "BatchConv1d":
        """As `BatchLinear.from_linear`."""
        return cls._from(conv1d, num_estimators, init, keep_weights)


class BatchConv2d(_BatchConv):
    """As `BatchConv1d`, for (N, in_channels, H, W) inputs.

    Example:
        >>> BatchConv2d(3, 8, 3, num_estimators=4)(torch.randn(12, 3, 9, 9), member=2).shape
        torch.Size([12, 8, 7, 7])
    """

    child_class, spatial_dims = nn.Conv2d, 2

    @classmethod
    def from_conv2d(
        cls,
        conv2d: nn.Conv2d,
        num_estimators: int,
        *,
        init: str | float = "normal",
        keep_weights: bool = True,
    ) -> "BatchConv2d":
        """As `BatchLinear.from_linear`."""
        return cls._from(conv2d, num_estimators, init, keep_weights)


class BatchConvTranspose2d(_BatchConv):
    """As `BatchConv2d`, around an `nn.ConvTranspose2d` named `conv_transpose`.

    Example:
        >>> BatchConvTranspose2d(3, 8, 2, num_estimators=4, stride=2)(torch.randn(4, 3, 5, 5)).shape
        torch.Size([4, 8, 10, 10])
    """

    child_name, child_class, spatial_dims = "conv_transpose", nn.ConvTranspose2d, 2
    geometry = ("stride", "padding", "output_padding", "groups", "dilation")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        num_estimators: int,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        init: str | float = "normal",
    ) -> None:
        RankOneLayer.__init__(self, num_estimators, init)
        sizes: Any = in_channels, out_channels, kernel_size, stride, padding, output_padding, groups
        rest: Any = False, dilation, padding_mode, device, dtype
        self._adopt(nn.ConvTranspose2d(*sizes, *rest), bias)

    @classmethod
    def from_conv_transpose2d(
        cls,
        conv_transpose2d: nn.ConvTranspose2d,
        num_estimators: int,
        *,
        init: str | float = "normal",
        keep_weights: bool = True,
    ) -> "BatchConvTranspose2d":
        """As `BatchLinear.from_linear`."""
        return cls._from(conv_transpose2d, num_estimators, init, keep_weights)

    def _weight_factors(self, r: Tensor, s: Tensor) -> Tensor:
        return super()._weight_factors(s, r)  # its weight has the inputs first

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        geometry = (getattr(self.child, name) for name in self.geometry)
        return F.conv_transpose2d(x, weight, bias, *geometry)

    def extra_repr(self) -> str:
        return ""
