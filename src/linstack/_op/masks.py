"""The two kinds of masks for dropout, in plain torch.

Torch's own masks have a bit for each value, in the order in which the values lie in memory.

With `fast_dropout`, the kernels draw the bits of `kept_by_seed`. Each call of a dropout takes one
seed from torch. SplitMix64 turns that and a row's number into a 64-bit key, and two rounds of
multiplying and shifting turn the key and the column into 31 bits. Rows are numbered as in the
dropout's own input, so a mask does not depend on what is fused with it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_GOLDEN_STEP = 0x9E3779B97F4A7C15
_LOW_HALF = (1 << 32) - 1
_PADDING = 4  # The CPU kernel reads a mask by words, and so past its end.


def bytes_for(count: int) -> int:
    """Those of a mask for so many values."""
    return (count + 7) // 8 + _PADDING


def _bits_of_a_byte(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def packed(kept: Tensor) -> Tensor:
    """The mask for a vector of zeros and ones."""
    bits = torch.nn.functional.pad(kept, (0, 8 * bytes_for(len(kept)) - len(kept))).view(-1, 8)
    return (bits * _bits_of_a_byte(kept.device)).sum(1, dtype=torch.uint8)


def kept_by_mask(mask: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Which values of a dense input with this shape and these strides survive the dropout."""
    return (mask[:, None] & _bits_of_a_byte(mask.device)).bool().as_strided(shape, strides)


def _signed(bits: int) -> int:
    """The int64 with these low 64 bits. Torch has no unsigned arithmetic, but its int64 wraps."""
    return (bits + (1 << 63)) % (1 << 64) - (1 << 63)


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shifted(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shifted(bits, 31)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint((1 << 63) - 1, (1,), device=device)


def kept_by_seed(seed: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """Which values of an input of this shape survive the dropout."""
    *rows, columns = shape
    numbers = torch.arange(math.prod(rows), device=seed.device).view(*rows, 1)
    row_key = _mixed(_mixed(seed) + numbers * _signed(_GOLDEN_STEP))
    bits = (row_key + torch.arange(columns, device=seed.device) * (_GOLDEN_STEP >> 32)) & _LOW_HALF
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _LOW_HALF
    bits = (bits ^ bits >> 15 ^ _shifted(row_key, 32)) * 0x735A2D97 & _LOW_HALF
    return bits >> 1 >= int(p * (1 << 31))
