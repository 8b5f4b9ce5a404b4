"""Dense stacks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack

from ..candidate import FASTEST, OURS, Candidate, Case, Shape, Table, Target, loaded
from ..peers import original_stacked


def build(shape: Shape, like: dict[str, Any]) -> Case:
    rows, stacks, inputs, outputs = shape
    ours = linstack.StackedLinearLayer(stacks, inputs, outputs, **like)
    weight, bias = ours.weight, ours.bias
    x = torch.randn(rows, stacks, inputs, **like)

    def original() -> Candidate:
        layer = original_stacked()(stacks, inputs, outputs, **like)
        return Candidate.of(loaded(layer, weight=weight, bias=bias), x)

    def tabm() -> Candidate:
        from tabm import LinearEnsemble

        layer = LinearEnsemble(inputs, outputs, k=stacks, **like)
        return Candidate.of(loaded(layer, weight=weight.mT, bias=bias), x)

    def baddbmm(x: Tensor) -> Tensor:
        return torch.baddbmm(bias.unsqueeze(1), x.transpose(0, 1), weight.mT).transpose(0, 1)

    mapped = torch.vmap(F.linear, in_dims=(1, 0, 0), out_dims=1)

    def loop() -> Candidate:
        layers = nn.ModuleList(
            loaded(nn.Linear(inputs, outputs, **like), weight=w, bias=b)
            for w, b in zip(weight, bias, strict=True)
        )

        def call(x: Tensor) -> Tensor:
            parts = zip(layers, x.unbind(1), strict=True)
            return torch.stack([layer(part) for layer, part in parts], 1)

        return Candidate(call, x, list(layers.parameters()))

    builders = {
        OURS: lambda: Candidate.of(ours, x),
        "original": original,
        "TabM": tabm,
        "baddbmm": lambda: Candidate(baddbmm, x, [weight, bias]),
        "vmap": lambda: Candidate(lambda x: mapped(x, weight, bias), x, [weight, bias]),
        "loop": loop,
    }
    return Case(
        builders,
        lambda x: torch.einsum("nsi,soi->nso", x, weight.double()) + bias.double(),
        2.0 * rows * stacks * inputs * outputs,
    )


def _table(name: str, shapes: list[Shape], **options: Any) -> Table:
    return Table(name, "rows, S, I, O", shapes, build, ["original"], **options)


def _never_below(goal: float) -> list[Target]:
    return [Target("original", mode, goal, every_shape=True) for mode in ("forward", "train")]


_TARGETS = [
    Target("original", "forward", 1.5),
    Target("original", "train", 1.3),
    Target(FASTEST, "forward", 1.1),
    Target(FASTEST, "train", 1.1),
    *_never_below(0.95),
]

DENSE = _table(
    "dense",
    [
        (32, 4, 64, 128),
        (256, 2, 256, 256),
        (256, 10, 256, 256),
        (256, 10, 256, 1),
        (1, 10, 256, 256),
        (256, 7, 200, 200),
        (128, 128, 1, 128),
        (128, 32, 128, 2000),
        (1024, 64, 64, 64),
        (256, 32, 512, 512),
    ],
    compiled=(OURS, "original", "TabM"),
    targets=_TARGETS,
)
_ODD = (1, 3, 100, 101)
ODD_WIDTHS = _table(
    "odd-widths", [(256, 64, i, o) for i in _ODD for o in _ODD], targets=_never_below(1)
)
DENSE_OTHER = _table(
    "dense-other",
    [
        (1, 2, 8, 8),
        (4, 5, 1024, 1024),
        (8, 16, 128, 128),
        (20, 3, 400, 300),
        (256, 10, 17, 256),
        (512, 5, 256, 10),
        (64, 1000, 16, 16),
        (20000, 3, 48, 24),
        (2048, 1, 1024, 1024),
        (100, 3, 5000, 37),
    ],
    targets=_TARGETS,
)
DENSE_SCALING = _table(
    "dense-scaling", [(512, 8, 128, 128), (5120, 8, 128, 128), (512, 80, 128, 128)], scaling=True
)
