"""Independent normalisation layers, side by side."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from .._arguments.checks import OperandError, check_count, check_routed_rows, check_stacked_features
from .._arguments.indices import IndexLike, positions
from .._fusing import chains
from .._fusing.steps import stacked_norm
from .._torch.calls import mode_of, never_compiled, unviewed
from .._torch.modules import attributes
from .._torch.process import follow_new_children
from .members import HasMembers


class _StackedNorm(HasMembers):
    """Each stacked norm also derives from torch's class, by which other tools recognise a norm."""

    weight: Any
    bias: Any

    def __init__(
        self, n_stacks: int, width: int, eps: float, affine: bool, bias: bool, **like: Any
    ) -> None:
        nn.Module.__init__(self)  # torch's norm would make tensors without a stack axis
        self.n_stacks, self.eps = check_count("n_stacks", n_stacks, 1), eps
        for name, is_there in (("weight", affine), ("bias", affine and bias)):
            values = nn.Parameter(torch.empty(self.n_stacks, width, **like)) if is_there else None
            self.register_parameter(name, values)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _for_every_stack(self, x: Tensor, width: int) -> Tensor:
        check_stacked_features(x, self.n_stacks, width)
        return x.expand(*x.shape[:-2], self.n_stacks, width)


class StackedLayerNorm(_StackedNorm, nn.LayerNorm):
    """`n_stacks` independent `nn.LayerNorm`s of one dimension.

    It takes (..., n_stacks or 1, C) to (..., n_stacks, C).

    Attributes:
        weight, bias: (n_stacks, C), or None.

    Example:
        >>> StackedLayerNorm(4, 8)(torch.randn(32, 4, 8)).shape
        torch.Size([32, 4, 8])
    """

    def __init__(
        self,
        n_stacks: int,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if len(shape) != 1:
            raise ValueError(f"expected normalized_shape to have one size, got {normalized_shape}")
        width = check_count("normalized_shape", shape[0], 0)
        super().__init__(n_stacks, width, eps, elementwise_affine, bias, device=device, dtype=dtype)
        self.normalized_shape, self.elementwise_affine = (width,), elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor, stack_subset: IndexLike | None = None) -> Tensor:
        """`stack_subset` is the stack of each row, as in `functional.stacked_linear`."""
        width, (weight, bias) = self.normalized_shape[0], attributes(self, "weight", "bias")
        if stack_subset is not None:
            index = positions(
                "stack_subset", stack_subset, self.n_stacks, input.device, mode_of(input)
            )
            check_routed_rows(input, tuple(index.shape))
            input = input.expand(*torch.broadcast_shapes(input.shape[:-1], index.shape), -1)
            weight, bias = (t if t is None else t[index] for t in (weight, bias))
        elif type(input) is Tensor and not chains.obstacle(input):
            layer, tensors = stacked_norm(self.n_stacks, width, self.eps, weight, bias)
            if (fused := chains.run_first((layer,), input, tensors)[1]) is not None:
                return fused
        x = self._for_every_stack(input, width) if stack_subset is None else input
        y = F.layer_norm(x, self.normalized_shape, eps=self.eps)
        if weight is None:
            return y
        return (y * weight if bias is None else torch.addcmul(bias, y, weight)).to(y.dtype)

    def plain_member(self, member: int) -> nn.Module:
        plain = nn.LayerNorm(self.normalized_shape[0], self.eps, self.elementwise_affine)
        return self._filled(plain, member)

    def extra_repr(self) -> str:
        return (
            f"{self.n_stacks}, {self.normalized_shape}, eps={self.eps}, "
            f"elementwise_affine={self.elementwise_affine}"
        )


class StackedBatchNorm1d(_StackedNorm, nn.BatchNorm1d):
    """`n_stacks` independent `nn.BatchNorm1d`s.

    It takes (..., n_stacks or 1, C) to (..., n_stacks, C), with statistics over all leading
    dimensions.

    Attributes:
        weight, bias, running_mean, running_var: (n_stacks, C), or None.
        num_batches_tracked: (n_stacks,), or None.

    Example:
        >>> StackedBatchNorm1d(4, 8)(torch.randn(32, 4, 8)).shape
        torch.Size([32, 4, 8])
    """

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any
    # `stack` sets this. Where torch's layer takes (N, C, L), this one then takes (N, C, S, L).
    _has_channels_second = False

    def __init__(
        self,
        n_stacks: int,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        width = check_count("num_features", num_features, 1)
        super().__init__(n_stacks, width, eps, affine, bias, device=device, dtype=dtype)
        self.num_features, self.momentum = width, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        buffers = {
            "running_mean": torch.empty(self.n_stacks, width, device=device, dtype=dtype),
            "running_var": torch.empty(self.n_stacks, width, device=device, dtype=dtype),
            "num_batches_tracked": torch.empty(self.n_stacks, device=device, dtype=torch.long),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()
        _guard_against_sync_batch_norm()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _guard_against_sync_batch_norm()

    def reset_running_stats(self) -> None:
        if self.running_mean is not None:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if not self._has_channels_second or input.dim() == 3:
            return self._normalised(input)
        if input.dim() != 4:
            raise OperandError(f"expected (N, S, C) or (N, C, S, L), got {tuple(input.shape)}")
        return self._normalised(input.transpose(1, 3)).transpose(1, 3)

    def _normalised(self, input: Tensor) -> Tensor:
        x = self._for_every_stack(input, self.num_features)
        rows = x.reshape(-1, self.n_stacks * self.num_features)
        running = [self.running_mean, self.running_var]
        updates = self.training and self.track_running_stats and running[0] is not None
        if self.training and not updates:
            running = [None, None]
        # A cumulative average has another momentum for each stack, which torch cannot apply.
        cumulative = updates and self.momentum is None
        statistics = [torch.zeros_like(t) for t in running] if cumulative else running
        flat: Any = [t if t is None else t.view(-1) for t in statistics]
        flat += [t if t is None else t.reshape(-1) for t in (self.weight, self.bias)]
        from_batch = self.training or running[0] is None
        momentum = 1 if self.momentum is None else self.momentum
        y = F.batch_norm(rows, *flat, from_batch, momentum, self.eps)  # type: ignore[call-arg]
        if updates:
            count = self.num_batches_tracked.add_(1)
            for average, batch in zip(running, statistics, strict=True) if cumulative else ():
                average.lerp_(batch, 1 / count.unsqueeze(1).to(average.dtype))
        return unviewed(y.view(x.shape))

    def plain_member(self, member: int) -> nn.Module:
        options = self.eps, self.momentum, self.affine, self.running_mean is not None
        plain = nn.BatchNorm1d(self.num_features, *options)
        plain.track_running_stats = self.track_running_stats
        return self._filled(plain, member)

    def extra_repr(self) -> str:
        return (
            f"{self.n_stacks}, {self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={self.affine}, track_running_stats={self.track_running_stats}"
        )


@functools.cache
def _guard_against_sync_batch_norm() -> None:
    # The hook sees modules that are still being built, on which Dynamo would fail.
    follow_new_children(never_compiled(_keep_stacked_norm))


def _keep_stacked_norm(parent: nn.Module, name: str, new: nn.Module | None) -> Any:
    """Refuse the `SyncBatchNorm` that `convert_sync_batchnorm` makes of a stacked norm.

    It would hold tensors with a stack axis, and take the stacks for its channels.
    """
    if not isinstance(new, nn.SyncBatchNorm):
        return None
    old = getattr(parent, name, None)
    if not isinstance(old, StackedBatchNorm1d) or new.num_features != old.num_features:
        return None
    warnings.warn(
        f"{name} (StackedBatchNorm1d) stays as it is, because SyncBatchNorm has no stacked form: "
        "each process normalises by its own batch. To share statistics, keep the models separate",
        stacklevel=4,
    )
    return old
