"""Draws the masks that torch's dropout would draw on a CPU, and leaves its generator as it would.

The extension has two functions for them.

    draw_mask(address of the generator, p, count, mask)
    drop(x, p, mask, y)

The second multiplies a contiguous vector by the mask and by 1 / (1 - p). y may be x.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._op.masks import bytes_for, packed
from .._torch import operators
from .._torch.dispatch import any_dispatch_mode
from .._torch.names import address_of
from . import cpu

_GENERATOR = address_of(torch.default_generator)


@functools.cache
def obstacle(extension: Any) -> str | None:
    """Why torch has to draw the masks itself. This compares one draw, on generators of our own."""
    seed, count, p = 0x1234_5678_9ABC_DEF0, 2000, 0.3
    ours, theirs = (torch.Generator("cpu").manual_seed(seed) for _ in range(2))
    try:
        extension.check_generator(address_of(ours), seed)
    except RuntimeError as error:
        return f"in torch {torch.__version__} {error}"
    noise = torch.empty(count, dtype=torch.float32, device="cpu")
    expected = packed(noise.bernoulli_(1 - p, generator=theirs).byte())
    extension.draw_mask(address_of(ours), p, count, mask := torch.zeros_like(expected))
    if torch.equal(mask, expected) and torch.equal(ours.get_state(), theirs.get_state()):
        return None
    return f"torch {torch.__version__} draws its masks in another way"


def _empty_mask(like: Tensor, count: int, p: float) -> Tensor:
    return like.new_empty_strided((bytes_for(count),), (1,), dtype=torch.uint8)


def _draw(like: Tensor, count: int, p: float) -> Tensor:
    extension: Any = cpu.EXTENSION
    if obstacle(extension):
        return packed(like.new_empty(count, dtype=torch.uint8).bernoulli_(1 - p))
    extension.draw_mask(_GENERATOR, p, count, mask := _empty_mask(like, count, p))
    return mask


_as_an_operator = operators.opaque(
    "draw_mask",
    "(Tensor like, SymInt count, float p) -> Tensor",
    _draw,
    _empty_mask,
    torch.Tag.nondeterministic_seeded,
)


def draw_mask(like: Tensor, count: int, p: float) -> Tensor:
    """Compilers and our own modes must see that a call draws, so for them it is an operator."""
    if any_dispatch_mode():
        # A compiler merges calls that have the same arguments, except those of `empty`.
        return _as_an_operator(torch.empty(0, device=like.device), count, p)
    return _draw(like, count, p)
