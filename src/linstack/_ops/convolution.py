"""A rank-1 ensemble around torch's convolution, with fewer tensors made and kept than autograd's.

x is (N, C, ...). A scale or bias is (G, C), with a row for each of G equal blocks of the batch.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch_internals import bare_apply, uncompiled
from . import replay

Geometry = tuple[Any, ...]  # stride, padding, dilation, transposed, output padding and groups
# Elements that a member's input and output need, to repay a weight and a call of its own.
_LEAST_BLOCK_CPU, _LEAST_BLOCK_ACCELERATOR = 1 << 19, 1 << 23
_ELEMENTS_A_WEIGHT = 32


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
    *_, transposed, _, groups = geometry
    if _is_cheaper_by_member(x, weight, s, transposed):
        biases = [None] * len(r) if bias is None else bias.unbind()
        factors = weight_factors(r, s, transposed, groups, x.dim() - 2)
        parts = zip(x.chunk(len(r)), factors, biases, strict=True)
        results = [torch.convolution(block, weight * f, b, *geometry) for block, f, b in parts]
        return results[0] if len(results) == 1 else torch.cat(results)
    if torch.is_grad_enabled():
        return _scale(_convolve_scaled(x, r, weight, geometry), s, bias)
    z = torch.convolution(_scaled(x, r), weight, None, *geometry)
    return _scaled(z, s, bias, out=z)


def _is_cheaper_by_member(x: Tensor, weight: Tensor, s: Tensor, transposed: bool) -> bool:
    """Whether to scale the weight for each block of rows, which leaves the batch alone."""
    least = _LEAST_BLOCK_CPU if x.is_cpu else _LEAST_BLOCK_ACCELERATOR
    if x.is_cpu and transposed:  # oneDNN adds its bias slowly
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
    # Two passes, because torch does not vectorise addcmul when two operands are broadcast.
    blocks = torch.mul(_blocks(x, count), _spread(scale, x), out=_blocks(out, count))
    if bias is not None:
        blocks.add_(_spread(bias, x))
    return out


def _block_sums(x: Tensor, count: int) -> Tensor:
    return _blocks(x, count).sum((1, *range(3, x.dim() + 1)))


def _replayable_scaled(x: Tensor, scale: Tensor) -> Tensor:
    return plain_scaled(x, scale.repeat_interleave(x.shape[0] // scale.shape[0], 0))


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, scale)
        return _scaled(x, scale, bias)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale), (for_x, for_scale, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        dbias = _block_sums(dy, len(scale)) if for_bias else None
        products = dy * x if for_scale else None
        dscale = None if products is None else _block_sums(products, len(scale))
        if not for_x:
            return None, dscale, dbias
        if replay.is_needed(dy):
            return _replayable_scaled(dy, scale), dscale, dbias
        return _scaled(dy, scale, out=products), dscale, dbias


class _ConvolveScaled(torch.autograd.Function):
    """Recomputes x * r in the backward pass, where autograd would keep it beside x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, r: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, r, weight)
        ctx.geometry = geometry
        return torch.convolution(_scaled(x, r), weight, None, *geometry)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, r, weight), needed = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if replay.is_needed(dy):

            def plain(x: Tensor, r: Tensor, weight: Tensor) -> Tensor:
                return torch.convolution(_replayable_scaled(x, r), weight, None, *ctx.geometry)

            return *replay.gradients(plain, (x, r, weight), needed, dy), None

        def gradient(of: int, inputs: Tensor) -> Tensor:
            mask = [of == position for position in range(3)]
            return torch.ops.aten.convolution_backward(
                dy, inputs, weight, None, *ctx.geometry, mask
            )[of]

        for_x, for_r, for_weight = needed
        dweight = gradient(1, _scaled(x, r)) if for_weight else None
        if not (for_x or for_r):
            return None, None, dweight, None
        dscaled = gradient(0, x)
        dr = _block_sums(dscaled * x, len(r)) if for_r else None
        return _scaled(dscaled, r, out=dscaled) if for_x else None, dr, dweight, None


_scale, _convolve_scaled = bare_apply(_Scale), bare_apply(_ConvolveScaled)
