"""Sums that several programs share. Each writes its part, and the parts are added in order.

With no atomics, results repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Launch, ceil_div, launcher
from .rows import span

_BLOCK, _AT_ONCE = 256, 8


@triton.jit
def share(part: tensor, parts: tensor, size: tensor) -> tuple[tensor, tensor]:
    """Where one of some equal parts begins and ends."""
    return size * part // parts, size * (part + 1) // parts


def room_for(result: Tensor | None, count: int) -> Tensor | None:
    """Where to write `count` shares of a contiguous result. A single one needs no sum."""
    if result is None or count == 1:
        return result
    return result.new_empty((count, *result.shape), dtype=torch.float32)


def add_up(*pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """Fill each result from what `room_for` gave for it, all in one launch."""
    if unfinished := [pair for pair in pairs if pair[0] is not pair[1]]:
        _launch(None, *zip(*unfinished, strict=True))


@triton.jit
def _add_up(
    results: tl.tuple, shares: tl.tuple, sizes: tl.tuple, odd_counts: tl.tuple,
    BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    at = span(tl.program_id(0), BLOCK)
    for which in tl.static_range(len(results)):
        size, count = sizes[which], odd_counts[which] // 2
        if tl.program_id(0).to(tl.int64) * BLOCK < size:
            sums = tl.zeros((AT_ONCE, BLOCK), tl.float32)
            for first in range(0, count, AT_ONCE):
                parts = (first + tl.arange(0, AT_ONCE))[:, None].to(tl.int64)
                inside = (parts < count) & (at < size)[None, :]
                sums += tl.load(shares[which] + parts * size + at[None, :], inside, 0)
            tl.store(results[which] + at, tl.sum(sums, 0), at < size)


@launcher(_add_up)
def _launch(setting: None, results: tuple[Tensor, ...], shares: tuple[Tensor, ...]) -> Launch:
    sizes = tuple(result.numel() for result in results)
    # Triton would compile anew whenever a count in a tuple became a multiple of 16.
    odd_counts = tuple(2 * len(each) + 1 for each in shares)
    return Launch(ceil_div(max(sizes), _BLOCK), (sizes, odd_counts, _BLOCK, _AT_ONCE))
