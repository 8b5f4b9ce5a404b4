"""Indices that many rows share, against the indexing that a user would write."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from linstack.functional import batch_linear, stacked_linear

from ..candidate import OURS, Candidate, Case, Shape, Table

Function = Callable[..., Tensor]


def _baddbmm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias.unsqueeze(1), x.transpose(0, 1), weight.mT).transpose(0, 1)


def _members(x: Tensor, weight: Tensor, *vectors: Tensor, index: Tensor) -> Tensor:
    r, s, bias = (each[index].unsqueeze(1) for each in vectors)
    return F.linear(x * r, weight) * s + bias


def _build(kind: str, shape: Shape, like: dict[str, Any]) -> Case:
    rows, picks, stacks, inputs, outputs = shape

    def new(*shape: int) -> Tensor:
        return (torch.randn(shape, **like) / inputs**0.5).requires_grad_()

    def drawn(size: int, *shape: int) -> Tensor:
        return torch.randint(size, shape, device=like["device"])

    x = torch.randn(rows, stacks if kind == "some-outputs" else picks, inputs, **like)
    parameters = [new(stacks, outputs, inputs), new(stacks, outputs)]
    ours: Function
    by_hand: Function
    if kind == "some-stacks":
        index = drawn(stacks, picks)
        ours = functools.partial(stacked_linear, stack_subset=index)
        by_hand = lambda x, weight, bias: _baddbmm(x, weight[index], bias[index])  # noqa: E731
    elif kind == "some-outputs":
        index = drawn(outputs, picks)
        ours = functools.partial(stacked_linear, output_subset=index)
        by_hand = lambda x, w, b: _baddbmm(x, w[:, index], b[:, index])  # noqa: E731
    elif kind == "stack-a-sequence":
        index = drawn(stacks, rows)
        ours = functools.partial(stacked_linear, stack_subset=index[:, None])
        by_hand = lambda x, w, b: torch.baddbmm(b[index][:, None], x, w[index].mT)  # noqa: E731
    else:
        index = drawn(stacks, rows)
        parameters = [
            new(outputs, inputs),
            new(stacks, inputs),
            *(new(stacks, outputs) for _ in "sb"),
        ]
        ours = functools.partial(batch_linear, member=index)
        by_hand = functools.partial(_members, index=index)

    def candidate(function: Function) -> Candidate:
        return Candidate(lambda x: function(x, *parameters), x, parameters)

    builders = {OURS: lambda: candidate(ours), "by hand": lambda: candidate(by_hand)}
    return Case(builders, lambda x: by_hand(x, *(p.double() for p in parameters)), 0)


TABLES = [
    Table(kind, "rows, K, S, I, O", [shape], functools.partial(_build, kind), ["by hand"])
    for kind, shape in (
        ("some-stacks", (256, 2, 10, 256, 256)),
        ("some-outputs", (128, 400, 32, 128, 2000)),
        ("stack-a-sequence", (32, 128, 16, 256, 256)),
        ("member-a-sequence", (32, 128, 4, 256, 256)),
    )
]
