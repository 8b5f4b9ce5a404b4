"""What the checks have in common: changing some members, and comparing the others."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from .._torch.names import sample_dirichlet, sample_gamma

# How many random numbers these samplers take depends on their arguments, so a change in one member
# would shift the draws of the others. In a check, each gives its mean instead.
STEADY_SAMPLERS: dict[object, Callable[..., Tensor]] = {
    torch.poisson: lambda input, *_, **__: input.round(),
    torch.binomial: lambda count, prob, *_, **__: (count * prob).round(),
    F.rrelu: lambda input, *_, **__: F.leaky_relu(input, 0.2),
    sample_gamma: lambda input, *_, **__: input.clone(),
    sample_dirichlet: lambda input, *_, **__: input / input.sum(-1, keepdim=True),
}


def separating_sets(count: int) -> list[list[int]]:
    """A few sets of members. For any two members, some set has the first but not the second.

    Each member is in a different half of the sets, and no half lies within another.
    """
    sets = next(size for size in itertools.count(2) if math.comb(size, size // 2) >= count)
    halves = list(itertools.islice(itertools.combinations(range(sets), sets // 2), count))
    found = [[m for m, half in enumerate(halves) if at in half] for at in range(sets)]
    return [members for members in found if 0 < len(members) < count]


def noise(shape: torch.Size, like: Tensor, seed: int = 0) -> Tensor:
    """Irregular values of either sign and of a size from 0.5 to 1. No generator is involved."""
    positions = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device="cpu")
    values = (positions.add_(seed * math.e).sin_().mul_(1e6) % 1 - 0.5).view(shape)
    return (values + 0.5 * values.sign()).to(like.dtype).to(like.device)


def away_from_zero(values: Tensor, shape: torch.Size, seed: int = 0) -> Tensor:
    """Other values with the same signs, large enough to have a clear effect.

    `shape` is the one that the tensor has in one model, where it may be a matrix with a fan-in.
    """
    factors, least = noise(values.shape, values, seed), 0.5 / max(math.prod(shape[1:]), 1) ** 0.5
    # The zeros of a matrix get either sign, or its rows would be nearly equal.
    signs = torch.where(values == 0, factors.sign() if len(shape) > 1 else 1, values.sign())
    return signs * values.abs().clamp(min=least) * factors.abs()


def is_unchanged(after: Tensor, before: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether two passes agree, given the dtype that they computed in.

    Most operations repeat bit for bit. The tolerance is for those that add in any order on a GPU.
    """
    if after.shape != before.shape or not (before.is_floating_point() or before.is_complex()):
        return torch.equal(after, before)
    tolerance = max(1e-4, 2 * torch.finfo(dtype or before.dtype).eps)
    sizes = before.detach().flatten()[:: before.numel() // 100_000 + 1].abs().float()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    # The largest values may be a mask such as -1e9, beside which every change would look small.
    scale = min(sizes.max().item(), 100 * sizes.quantile(0.1).item()) if len(sizes) else 0
    return torch.allclose(after, before, tolerance, tolerance * scale, equal_nan=True)
