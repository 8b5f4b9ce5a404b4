"""The fastest arrangement of torch's own operators, for any device and dtype.

These are differentiable as they stand, so autograd supplies the backward pass.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._groups import Groups
from .packing import Packing

# Up to this many elements, gathering a weight for each row beats sorting the rows.
_GATHER_LIMIT_CPU = 1 << 19
_GATHER_LIMIT_ACCELERATOR = 1 << 23


def linear(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    if groups.index is not None:
        return _routed(x, weight, r, s, bias, groups.index)
    if x.dim() == 2:
        return _blocked(x, weight, r, s, bias, groups)
    if weight.dim() == 2:
        return scale_rows(x, weight, r, s, bias)
    x = x.transpose(0, 1)
    if x.shape[0] != groups.size:
        x = x.expand(groups.size, -1, -1)
    return _batched(x, weight, bias).transpose(0, 1)


def _batched(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(S, rows, I) to (S, rows, O)."""
    if bias is None:
        return torch.bmm(x, weight.mT)
    if x.is_cpu and x.shape[2] > 32 and x.numel() > 1 << 16:  # MKL is slower when it adds
        return torch.bmm(x, weight.mT).add_(bias.unsqueeze(1))
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def scale_rows(
    x: Tensor, weight: Tensor, r: Tensor | None, s: Tensor | None, bias: Tensor | None
) -> Tensor:
    """One product with a shared weight; r, s and the bias broadcast against the rows."""
    y = F.linear(x if r is None else x * r, weight)
    if s is None:
        return y if bias is None else y + bias
    return y * s if bias is None else torch.addcmul(bias, y, s)


def _blocked(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    groups: Groups,
) -> Tensor:
    members, run = groups.size, groups.run
    rows, inputs = x.shape
    outputs = weight.shape[0]
    if r is None or s is None:  # a single group
        return F.linear(x, weight, None if bias is None else bias[0])
    if rows < members * run:
        return _routed(x, weight, r, s, bias, groups.of_rows(x))
    if rows > members * run:
        parts = x.split([members * run, rows - members * run])
        return torch.cat([_blocked(part, weight, r, s, bias, groups) for part in parts])

    x = x.view(members, run, inputs)
    # Scale whichever is smaller: each member's rows, or a copy of the weight for each member.
    if 2 * inputs * outputs < run * (inputs + outputs):
        y = _batched(x, weight * s.unsqueeze(2) * r.unsqueeze(1), bias)
    else:
        bias = None if bias is None else bias.unsqueeze(1)
        y = scale_rows(x, weight, r.unsqueeze(1), s.unsqueeze(1), bias)
    return y.view(rows, outputs)


def _routed(
    x: Tensor,
    weight: Tensor,
    r: Tensor | None,
    s: Tensor | None,
    bias: Tensor | None,
    index: Tensor,
) -> Tensor:
    if weight.dim() == 2:
        r, s, bias = (p if p is None else p.index_select(0, index) for p in (r, s, bias))
        return scale_rows(x, weight, r, s, bias)

    if gathers_weights(x, weight):
        bias = None if bias is None else bias.index_select(0, index)
        return _batched(x.unsqueeze(1), weight.index_select(0, index), bias).squeeze(1)

    packing = Packing(index, weight)
    batch, blocks = packing.packed(x)
    parts = [_batched(batch, weight, bias).flatten(0, 1)] if packing.depth else []
    if blocks:
        weights, biases = weight.unbind(), [None] * len(weight) if bias is None else bias.unbind()
        parts += [F.linear(block, weights[k], biases[k]) for k, block in blocks.items()]
    return packing.unpacked(parts)


def gathers_weights(x: Tensor, weight: Tensor) -> bool:
    """Whether routed rows are too few to sort, or their index cannot be read on the host."""
    limit = _GATHER_LIMIT_CPU if x.is_cpu else _GATHER_LIMIT_ACCELERATOR
    return (
        x.shape[0] * weight.shape[1] * weight.shape[2] <= limit
        or x.is_meta
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )
