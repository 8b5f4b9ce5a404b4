"""Gradient clipping that does not couple the members."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import amount_for_each, check_amount, check_module, label
from . import shards
from .axis import declared_names, member_tensors, owners
from .undeclared import count_with_foreign, known_layers

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float | Sequence[float] | Tensor) -> Tensor:
    """Clip each member's gradients by their own norm, and those of shared parameters by theirs.

    Under FSDP2 every process must call it, and each gets the norms of all the members.

    Args:
        max_norm: One for all, or one for each member. Shared parameters then get the largest.

    Returns:
        The members' norms before clipping, (M,).

    Example:
        >>> layer = linstack.StackedLinearLayer(3, 8, 2)
        >>> layer(torch.randn(16, 1, 8)).sum().backward()
        >>> clip_grad_norm_(layer, max_norm=1.0).shape
        torch.Size([3])
    """
    check_module(model)
    shards.show_shards(model)
    count = count_with_foreign(model, views=True)
    limits: Any = max_norm
    is_for_each = isinstance(max_norm, Sequence) or getattr(max_norm, "shape", ()) not in ((), (1,))
    if is_for_each:
        limits = amount_for_each("max_norm", max_norm, count)
    else:
        check_amount("max_norm", max_norm)
    with_members = dict.fromkeys(tensor for _, _, tensor in member_tensors(model, views=True))
    packed: dict[Tensor, None] = {}
    for layer in known_layers(model, "clip_grad_norm_", count):
        with_members |= dict.fromkeys(layer.tensors)
        if layer.is_packed:
            shards.check_not_sharded(layer.module)
            packed |= dict.fromkeys(layer.tensors)
    if packed:
        _check_no_packed_norms(model)
    layouts = shards.by_layout(
        _unpacked(tensor.grad, count) if tensor in packed else tensor.grad
        for tensor in with_members
        if tensor.grad is not None
    )
    owner_of = owners(model)
    shared: list[Tensor] = []
    own: list[list[Tensor]] = [[] for _ in range(count)]
    for parameter in model.parameters():
        if parameter not in with_members and parameter.grad is not None:
            (own[owner_of[parameter]] if parameter in owner_of else shared).append(parameter)
    zeros = torch.zeros(count, device=next((t.device for t in (*with_members, *owner_of)), None))
    parts = [_member_norms(gradients, count) for gradients in layouts]
    if any(own):
        parts.append(
            torch.stack([_norm(each).to(zeros.device) if each else zeros[0] for each in own])
        )
    norms = _combined(parts) if parts else zeros

    if shared:
        _clip_together(shared, max(limits) if is_for_each else limits, _norm(shared))
    for member, each in enumerate(own):
        _clip_together(each, limits[member] if is_for_each else limits, norms[member])
    limits = norms.new_tensor(limits) if is_for_each else limits
    factors = (limits / (norms + 1e-6)).clamp(max=1)  # as in torch
    for gradients in layouts:
        rows = factors[_rows(gradients[0])]
        for part in map(shards.local, gradients):
            part.mul_(rows.to(part.device).view(-1, *[1] * (part.dim() - 1)))
    return norms


def _unpacked(gradient: Tensor, count: int) -> Tensor:
    """A view with a row for each member. A first layer has them all in its one stack."""
    return (gradient[0] if len(gradient) < count else gradient).unflatten(0, (count, -1))


def _check_no_packed_norms(model: nn.Module) -> None:
    norms = [
        label(name, module)
        for name, module in model.named_modules()
        if isinstance(module, _NORMS)
        and module.weight is not None
        and declared_names(module) is None
    ]
    if norms:
        raise ValueError(
            f"clip_grad_norm_ cannot tell whether the members share {', '.join(norms[:3])}, or "
            "each has a part of it: build it without affine parameters, or set per_member = () on "
            "it to clip it as shared"
        )


def _rows(gradient: Tensor) -> list[int] | slice:
    return shards.local_members(gradient) if shards.is_sharded(gradient) else slice(None)


def _combined(norms: list[Tensor]) -> Tensor:
    if len(norms) == 1:
        return norms[0]
    return torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]), dim=0)


def _member_norms(gradients: list[Tensor], count: int) -> Tensor:
    """Of gradients that have one layout."""
    norms = _combined(
        [
            torch.linalg.vector_norm(
                part.unsqueeze(-1).flatten(1),
                dim=1,
                dtype=torch.promote_types(part.dtype, torch.float32),
            )
            for part in map(shards.local, gradients)
        ]
    )
    if not shards.is_sharded(gradients[0]):
        return norms
    squares = norms.new_zeros(count)
    squares[_rows(gradients[0])] = norms.square()
    return shards.summed(squares, like=gradients[0]).sqrt()


def _norm(parameters: list[Any]) -> Tensor:
    """Torch's functions for clipping refuse sharded parameters beside ordinary ones."""
    layouts = shards.by_layout(parameters)
    norms = [nn.utils.get_total_norm([p.grad for p in own]) for own in layouts]  # type: ignore[misc]
    return _combined([shards.whole(norm) for norm in norms])


def _clip_together(parameters: list[Any], max_norm: float, norm: Tensor) -> None:
    for own in shards.by_layout(parameters):
        nn.utils.clip_grads_with_norm_(own, max_norm, norm)
