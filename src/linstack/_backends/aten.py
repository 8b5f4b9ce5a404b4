"""The fastest arrangement of torch's own operators, for any device and dtype.

These are differentiable as they stand, so autograd supplies the backward pass.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .._groups import Groups

# Up to this many elements, gathering a weight for each row beats sorting the rows.
_GATHER_LIMIT_CPU = 1 << 19
_GATHER_LIMIT_ACCELERATOR = 1 << 23
# Costs in multiply-adds: of one more call, and of moving one element.
_CALL_CPU, _CALL_ACCELERATOR, _MOVE = 1 << 21, 1 << 28, 32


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
        return _scale_rows(x, weight, r, s, bias)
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


def _scale_rows(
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
        y = _scale_rows(x, weight, r.unsqueeze(1), s.unsqueeze(1), bias)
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
        return _scale_rows(x, weight, r, s, bias)

    _, outputs, inputs = weight.shape
    rows = x.shape[0]
    limit = _GATHER_LIMIT_CPU if x.is_cpu else _GATHER_LIMIT_ACCELERATOR
    if rows * outputs * inputs <= limit or not _can_read(index):
        bias = None if bias is None else bias.index_select(0, index)
        return _batched(x.unsqueeze(1), weight.index_select(0, index), bias).squeeze(1)

    return _sorted(x, weight, bias, index)


def _sorted(x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor) -> Tensor:
    """One bmm takes the first `depth` rows of each stack, padded. Longer stacks add a call."""
    stacks, _, inputs = weight.shape
    sorted_index, order = index.sort(stable=True)
    starts = torch.searchsorted(sorted_index, torch.arange(stacks + 1, device=x.device))
    counts = starts.diff().tolist()
    depth = _cheapest_depth(counts, weight)
    leftovers = {stack: count - depth for stack, count in enumerate(counts) if count > depth}

    position = torch.arange(len(x), device=x.device) - starts[sorted_index]
    is_leftover = position >= depth
    slots = torch.where(
        is_leftover, is_leftover.cumsum(0) + (stacks * depth - 1), sorted_index * depth + position
    )
    slots = torch.empty_like(slots).scatter_(0, order, slots)
    sizes = [stacks * depth, *leftovers.values()]
    padded, *blocks = x.new_zeros(sum(sizes), inputs).index_copy_(0, slots, x).split(sizes)

    results = []
    if depth:
        results.append(_batched(padded.view(stacks, depth, inputs), weight, bias).flatten(0, 1))
    if leftovers:
        weights, biases = weight.unbind(), [None] * stacks if bias is None else bias.unbind()
        results += [
            F.linear(b, weights[k], biases[k]) for k, b in zip(leftovers, blocks, strict=True)
        ]
    return (torch.cat(results) if leftovers else results[0]).index_select(0, slots)


def _cheapest_depth(counts: list[int], weight: Tensor) -> int:
    stacks, outputs, inputs = weight.shape
    call = _CALL_CPU if weight.is_cpu else _CALL_ACCELERATOR
    row = outputs * inputs + _MOVE * (outputs + inputs)
    rows = sum(counts)
    costs: dict[int, int] = {}
    in_longer_stacks = 0
    for longer, depth in enumerate([*sorted(counts, reverse=True), 0]):
        all_rows = stacks * depth + in_longer_stacks - longer * depth
        if all_rows <= 4 * rows or not depth:  # so that memory follows the batch
            costs.setdefault(depth, all_rows * row + longer * call)
        in_longer_stacks += depth
    return min(costs, key=costs.__getitem__)


def _can_read(index: Tensor) -> bool:
    return not index.is_meta and not (index.is_cuda and torch.cuda.is_current_stream_capturing())
