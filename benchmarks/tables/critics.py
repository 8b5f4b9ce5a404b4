"""Ensembles of critics: `accelerate(stack(...))` against `baddbmm` by hand, and against JAX."""

import copy
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack

from ..candidate import OURS, Candidate, Case, Shape, Table, Target
from .steps import COMPILED_KEEPS_UP, flops_of, mlp, ours, squared_error, trained

DROQ_P = 0.01


class ByHand(nn.Module):
    """Members outermost and weights as (S, I, O), which is the layout that suits `baddbmm`."""

    def __init__(self, critics: list[nn.Sequential]) -> None:
        super().__init__()

        def stacked(kind: type, name: str) -> list[Tensor]:
            found = [[getattr(m, name) for m in c if isinstance(m, kind)] for c in critics]
            tensors = [torch.stack(same).detach() for same in zip(*found, strict=True)]
            tensors = [t.mT.contiguous() if t.dim() == 3 else t[:, None] for t in tensors]
            return [nn.Parameter(t) for t in tensors]

        # A call reads plain lists, which is faster than reading a `ParameterList`.
        self.weights, self.biases = stacked(nn.Linear, "weight"), stacked(nn.Linear, "bias")
        self.gains, self.shifts = stacked(nn.LayerNorm, "weight"), stacked(nn.LayerNorm, "bias")
        self.all = nn.ParameterList([*self.weights, *self.biases, *self.gains, *self.shifts])

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 1).expand(len(self.weights[0]), -1, -1)
        for layer in range(len(self.weights) - 1):
            x = torch.baddbmm(self.biases[layer], x, self.weights[layer])
            if self.gains:
                x = F.layer_norm(F.dropout(x, DROQ_P, self.training), x.shape[-1:])
                x = torch.addcmul(self.shifts[layer], x, self.gains[layer])
            x = x.relu_()
        return torch.baddbmm(self.biases[-1], x, self.weights[-1])


def _critics(shape: Shape, like: dict[str, Any], is_droq: bool) -> list[nn.Sequential]:
    def after(width: int) -> list[nn.Module]:
        return [nn.Dropout(DROQ_P), nn.LayerNorm(width), nn.ReLU()] if is_droq else [nn.ReLU()]

    _, members, *widths = shape
    return [mlp(widths, after).to(**like) for _ in range(members)]


def _training(shape: Shape, like: dict[str, Any], is_droq: bool) -> Case:
    rows, members, *widths = shape
    critics = _critics(shape, like, is_droq)
    x, target = torch.randn(rows, 1, widths[0], **like), torch.randn(rows, widths[-1], **like)
    loss = squared_error(target)
    builders = ours(lambda: linstack.stack(critics), squared_error(target[:, None]), x)
    builders["baddbmm"] = lambda: trained(ByHand(critics), loss, x)
    if importlib.util.find_spec("jax") and x.is_cpu:
        from . import jax_critics

        builders["JAX"] = lambda: jax_critics.candidate(ByHand(critics), x, target, DROQ_P)
    exact = [copy.deepcopy(critic).double().eval() for critic in critics]
    return Case(
        builders,
        lambda x: loss(torch.stack([critic(x[:, 0]) for critic in exact])),
        flops_of(rows * members, widths),
    )


def _acting(shape: Shape, like: dict[str, Any]) -> Case:
    """The models alone, with no loss and no optimizer."""
    rows, members, *widths = shape
    critics, x = _critics(shape, like, is_droq=False), torch.randn(rows, 1, widths[0], **like)
    exact = [copy.deepcopy(critic).double() for critic in critics]

    def by_hand() -> Candidate:
        model = ByHand(critics)
        return Candidate(lambda x: model(x).transpose(0, 1), x, list(model.parameters()))

    builders = {
        OURS: lambda: Candidate.of(linstack.accelerate(linstack.stack(critics)), x),
        "baddbmm": by_hand,
    }
    return Case(
        builders,
        lambda x: torch.cat([critic(x) for critic in exact], 1),
        flops_of(rows * members, widths),
    )


TABLES = [
    Table(
        name,
        "rows, critics, widths",
        [(256, members, 23, 256, 256, 1) for members in (2, 10)],
        functools.partial(_training, is_droq=is_droq),
        ["baddbmm", "JAX"],
        compiled=[OURS],
        targets=[Target("baddbmm", "train", goal), Target("JAX", "train", 1.5), *more],
        backends=False,
        burst=0.05,
    )
    for name, is_droq, goal, more in (
        ("critics-relu", False, 1.6, []),
        ("critics-droq", True, 2.3, [COMPILED_KEEPS_UP]),
    )
] + [
    Table(
        "critics-acting",
        "rows, critics, widths",
        [(1, 2, 23, 256, 256, 1), (1, 10, 23, 256, 256, 1), (8, 2, 23, 256, 256, 1)],
        _acting,
        ["baddbmm"],
        targets=[Target("baddbmm", "forward", 1.1, every_shape=True)],
        backends=False,
    )
]
