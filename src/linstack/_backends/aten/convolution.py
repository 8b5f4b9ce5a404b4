"""A rank-1 ensemble around torch's convolution, with fewer tensors made and kept than autograd's.

x is (N, C, ...). A scale or bias is (G, C), with a row for each of G equal blocks of the batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._op.description import Routing, Tensors
from ..._op.plan import Needed, Plan, run_with_autograd
from ..._torch.calls import unviewed

# A member gets a weight and a call of its own only if its input and output have this many elements,
# and this many for each element of the weight.
_LEAST_BLOCK_CPU, _LEAST_BLOCK_ACCELERATOR = 1 << 19, 1 << 23
_ELEMENTS_A_WEIGHT = 32
_MOST_KEPT_BYTES = 1 << 27


class Geometry(NamedTuple):
    """The last arguments of `torch.convolution`, in their order."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def plain_scaled(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """x * scale + bias, for G = N, in operators that any transform can follow."""
    spread = (..., *[None] * (x.dim() - 2))
    return x * scale[spread] if bias is None else x * scale[spread] + bias[spread]


def weight_factors(
    r: Tensor, s: Tensor, transposed: bool, groups: int, spatial_dims: int
) -> Tensor:
    """For each row of r and s, what multiplies the shared weight to give that member's."""
    down, across = (t.unflatten(1, (groups, -1)) for t in ((r, s) if transposed else (s, r)))
    factors = (down.unsqueeze(3) * across.unsqueeze(2)).flatten(1, 2)
    return factors[(..., *[None] * spatial_dims)]


def rank_one_convolution(
    x: Tensor, weight: Tensor, r: Tensor, s: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    if _is_cheaper_by_member(x, weight, s, geometry.transposed):
        biases = [None] * len(r) if bias is None else bias.unbind()
        factors = weight_factors(r, s, geometry.transposed, geometry.groups, x.dim() - 2)
        parts = zip(x.chunk(len(r)), factors, biases, strict=True)
        results = [torch.convolution(block, weight * f, b, *geometry) for block, f, b in parts]
        return results[0] if len(results) == 1 else torch.cat(results)
    # For a small input on a GPU, keeping x * r beats launching it again.
    if not x.is_cpu and x.nbytes <= _MOST_KEPT_BYTES:
        z = torch.convolution(_in_blocks(x, r), weight, None, *geometry)
        return unviewed(_in_blocks(z, s, bias))
    if torch.is_grad_enabled():
        # With two plans, autograd can free z before the convolution's backward pass begins.
        z = run_with_autograd(_ScaleThenConvolve(geometry), None, x, r, weight)
        return run_with_autograd(_Scale(z, s, bias), None, z, s, bias)
    z = torch.convolution(_scaled(x, r), weight, None, *geometry)
    return _scaled(z, s, bias, out=z)


def _is_cheaper_by_member(x: Tensor, weight: Tensor, s: Tensor, transposed: bool) -> bool:
    """Whether to scale the weight for each block of rows, which leaves the batch alone."""
    least = _LEAST_BLOCK_CPU if x.is_cpu else _LEAST_BLOCK_ACCELERATOR
    if x.is_cpu and transposed:  # oneDNN adds the bias of such a convolution slowly.
        least *= 8
    blocks, out_channels = s.shape
    block = x.numel() // blocks * (1 + out_channels / x.shape[1])
    return block >= max(least, _ELEMENTS_A_WEIGHT * weight.numel())


def _blocks(x: Tensor, count: int) -> Tensor:
    return x.view(count, x.shape[0] // count, *x.shape[1:])


def _spread(vectors: Tensor, x: Tensor) -> Tensor:
    return vectors.view(vectors.shape[0], 1, vectors.shape[1], *[1] * (x.dim() - 2))


def _scaled(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    out, count = torch.empty_like(x) if out is None else out, scale.shape[0]
    # We add separately, because torch does not vectorise addcmul when two operands are broadcast.
    blocks = torch.mul(_blocks(x, count), _spread(scale, x), out=_blocks(out, count))
    if bias is not None:
        blocks.add_(_spread(bias, x))
    return out


def _in_blocks(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `_scaled`, for autograd to follow."""
    blocks = _blocks(x, scale.shape[0]) * _spread(scale, x)
    return (blocks if bias is None else blocks.add_(_spread(bias, x))).flatten(0, 1)


def _block_sums(x: Tensor, count: int) -> Tensor:
    return _blocks(x, count).sum((1, *range(3, x.dim() + 1)))


def _for_each_row(vectors: Tensor, x: Tensor) -> Tensor:
    return vectors.repeat_interleave(x.shape[0] // vectors.shape[0], 0)


class _Scale(Plan):
    """x * scale + bias."""

    def __init__(self, x: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        self.shapes = x.shape, scale.shape, None if bias is None else bias.shape
        self._count = len(scale)

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, None]:
        return _scaled(x, *tensors), None

    def saved(self, x: Tensor, tensors: Any, needed: Needed) -> Tensors:
        return x if needed[1] else None, tensors[0] if needed[0] else None, None

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Tensors:
        for_x, for_scale, for_bias = needed
        dbias = _block_sums(dy, self._count) if for_bias else None
        products = dy * x if for_scale else None
        dscale = None if products is None else _block_sums(products, self._count)
        return _scaled(dy, tensors[0], out=products) if for_x else None, dscale, dbias

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        scale, bias = tensors
        bias = None if bias is None else _for_each_row(bias, x)
        return plain_scaled(x, _for_each_row(scale, x), bias)


class _ScaleThenConvolve(Plan):
    """It recomputes x * r in the backward pass, where autograd would keep that beside x."""

    shapes = None, None, None  # It saves all three.

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, None]:
        r, weight = tensors
        return torch.convolution(_scaled(x, r), weight, None, *self._geometry), None

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Tensors:
        (r, weight), (for_x, for_r, for_weight) = tensors, needed

        def gradient(of: int, inputs: Tensor) -> Tensor:
            mask = [of == position for position in range(3)]
            arguments = dy, inputs, weight, None, *self._geometry, mask
            return torch.ops.aten.convolution_backward(*arguments)[of]

        dweight = gradient(1, _scaled(x, r)) if for_weight else None
        if not (for_x or for_r):
            return None, None, dweight
        dscaled = gradient(0, x)
        dr = _block_sums(dscaled * x, len(r)) if for_r else None
        return _scaled(dscaled, r, out=dscaled) if for_x else None, dr, dweight

    def plain(self, x: Tensor, tensors: Any, routing: Routing | None) -> Tensor:
        r, weight = tensors
        scaled = plain_scaled(x, _for_each_row(r, x))
        return torch.convolution(scaled, weight, None, *self._geometry)
