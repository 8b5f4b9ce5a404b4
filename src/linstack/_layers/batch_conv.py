"""BatchEnsemble's convolutions, around torch's own."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from .._arguments import checks, subsets
from .._arguments.indices import IndexLike
from .._arguments.routes import member_of_each_row
from .._backends.aten.convolution import (
    Geometry,
    plain_scaled,
    rank_one_convolution,
    weight_factors,
)
from .._op.reference import gathered
from .._torch.calls import any_autocast_enabled, mode_of
from .._torch.hooks import bare_weight
from .._torch.modules import attributes
from .rank_one import RankOneLayer, in_dtype_of, observed
from .sources import common_arguments

Size = int | tuple[int, ...]
Convolution = nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d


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
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        init: str | float = "normal",
    ) -> None:
        super().__init__(num_estimators, init)
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        self._adopt(self.child_class(*sizes, bias=False, device=device, dtype=dtype), bias)

    def _adopt(self, conv: Any, bias: bool) -> None:
        for name in ("in_channels", "out_channels", "kernel_size", *self.geometry):
            setattr(self, name, getattr(conv, name))
        self._create_parameters(conv, self.in_channels, self.out_channels, bias)

    @classmethod
    def _arguments_like(cls, source: nn.Module) -> dict[str, Any]:
        common = common_arguments(source, cls.child_class)
        names = "in_channels", "out_channels", "kernel_size", *cls.geometry
        return {name: getattr(source, name) for name in names} | common

    def _weight_factors(self, r: Tensor, s: Tensor) -> Tensor:
        transposed = self.child_class is nn.ConvTranspose2d
        return weight_factors(r, s, transposed, self.groups, self.spatial_dims)

    def forward(self, inputs: Tensor, *, member: IndexLike | None = None) -> Tensor:
        """The members share out dim 0 as in `BatchLinear`, or as `member` says."""
        return self._convolved(inputs, member=member)

    def _convolved(self, inputs: Tensor, member: IndexLike | None, **options: Any) -> Tensor:
        """The `options` are for the child's `forward`."""
        if observed.by is not None:
            again = functools.partial(_BatchConv._convolved, **options)
            return observed.by.call(self, again, inputs, member)
        conv, r, s, bias = attributes(self, self.child_name, "r_group", "s_group", "bias")
        checks.check_images(inputs, r, self.spatial_dims)
        weight = None if options else bare_weight(conv, self.child_class)
        r, s, x = in_dtype_of(
            next(conv.parameters(), None) if weight is None else weight, r, s, inputs
        )
        x = x.to(r.dtype) if torch.promote_types(x.dtype, r.dtype) == r.dtype else x
        mode = mode_of(x, weight, r, s, bias)
        is_eager = mode == "eager" and not any_autocast_enabled()
        is_fast = weight is not None and is_eager and x.numel() and not x.is_complex()
        geometry = _geometry(conv) if is_fast else None
        picked = None if member is None else subsets.of_members(x, member, 0, mode, r, s, bias)
        if picked is not None:
            r, s, bias = picked
        elif geometry is None or member is not None or len(x) % len(r):
            _, index = member_of_each_row(x.new_empty(x.shape[0], 1), r.shape[0], member)
            index = index[:1] if geometry and isinstance(member, int) else index
            r, s, bias = gathered(index, r, s, bias)
        if weight is None or geometry is None:
            y = conv(plain_scaled(x, r), **options)
            return plain_scaled(y, s.to(y.dtype), None if bias is None else bias.to(y.dtype))
        checks.common_dtype(weight, x, bias, r, s)
        return rank_one_convolution(x, weight, r, s, bias, geometry)

    def extra_repr(self) -> str:
        names = "in_channels", "out_channels", "kernel_size", "num_estimators", "stride"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _geometry(conv: Convolution) -> Geometry | None:
    """None if the child pads its input in a way that `torch.convolution` cannot."""
    if conv.padding_mode != "zeros":
        return None
    padding = conv.padding
    if isinstance(padding, str):
        spans = zip(conv.kernel_size, conv.dilation, strict=True)
        totals = [(size - 1) * step * (padding == "same") for size, step in spans]
        if any(total % 2 for total in totals):  # Then one side gets more than the other.
            return None
        padding = tuple(total // 2 for total in totals)
    return Geometry(
        conv.stride, padding, conv.dilation, conv.transposed, conv.output_padding, conv.groups
    )


class BatchConv1d(_BatchConv):
    """An ensemble of `nn.Conv1d` layers, a drop-in for torch-uncertainty's class of this name.

    Member m scales the input's channels by `r_group[m]`, applies the shared child `conv`, scales
    the result by `s_group[m]` and adds `bias[m]`. `init` is as in `BatchLinear`. It takes
    (N, in_channels, L) to (N, out_channels, L'), with the L' of `nn.Conv1d`.

    Attributes:
        r_group: (num_estimators, in_channels).
        s_group: (num_estimators, out_channels).
        bias: (num_estimators, out_channels), or None.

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
        init: str | float = "auto",
        keep_weights: bool = True,
    ) -> "BatchConv1d":
        """As `BatchLinear.from_linear`: every member gets the bias, (num_estimators, out_channels).

        Example:
            >>> source = torch.nn.Conv1d(3, 8, 2)
            >>> BatchConv1d.from_conv1d(source, 4).bias.shape
            torch.Size([4, 8])
        """
        return cls._from(conv1d, num_estimators, init, keep_weights)


class BatchConv2d(_BatchConv):
    """As `BatchConv1d`, from (N, in_channels, H, W) to (N, out_channels, H', W').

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
        init: str | float = "auto",
        keep_weights: bool = True,
    ) -> "BatchConv2d":
        """As `BatchLinear.from_linear`: every member gets the bias, (num_estimators, out_channels).

        Example:
            >>> source = torch.nn.Conv2d(3, 8, 2)
            >>> BatchConv2d.from_conv2d(source, 4).bias.shape
            torch.Size([4, 8])
        """
        return cls._from(conv2d, num_estimators, init, keep_weights)


class BatchConvTranspose2d(_BatchConv):
    """As `BatchConv2d`, around an `nn.ConvTranspose2d` named `conv_transpose`.

    It takes (N, in_channels, H, W) to (N, out_channels, H', W').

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
        device: Device = None,
        dtype: torch.dtype | None = None,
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
        init: str | float = "auto",
        keep_weights: bool = True,
    ) -> "BatchConvTranspose2d":
        """As `BatchLinear.from_linear`: every member gets the bias, (num_estimators, out_channels).

        Example:
            >>> source = torch.nn.ConvTranspose2d(3, 8, 2)
            >>> BatchConvTranspose2d.from_conv_transpose2d(source, 4).bias.shape
            torch.Size([4, 8])
        """
        return cls._from(conv_transpose2d, num_estimators, init, keep_weights)

    def forward(
        self,
        inputs: Tensor,
        output_size: list[int] | None = None,
        *,
        member: IndexLike | None = None,
    ) -> Tensor:
        """`output_size` is that of `nn.ConvTranspose2d`."""
        options = {} if output_size is None else {"output_size": output_size}
        return self._convolved(inputs, member, **options)

    def extra_repr(self) -> str:
        return ""
