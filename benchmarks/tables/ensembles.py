"""Whole training steps of independent MLPs: `stack` against a loop and against vmap."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import linstack

from ..candidate import FASTEST, OURS, Candidate, Case, Shape, Table, Target, compiled_keeps_up
from ..timing import MODES


def _mlp(widths: list[int]) -> nn.Module:
    layers = [m for sizes in itertools.pairwise(widths) for m in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def build(shape: Shape, like: dict[str, Any]) -> Case:
    rows, members, *widths = shape
    models = [_mlp(widths).to(**like) for _ in range(members)]
    x, target = torch.randn(rows, widths[0], **like), torch.randn(rows, 1, widths[-1], **like)

    def loss(y: Tensor) -> Tensor:
        return (y - target).square().mean()

    def candidate(call: Callable[[Tensor], Tensor], parameters: Iterable[Tensor]) -> Candidate:
        optimizer = torch.optim.Adam(parameters, 1e-5, fused=True)
        return Candidate(lambda x: loss(call(x)), x, [], optimizer=optimizer)

    def one_by_one(models: Iterable[nn.Module], x: Tensor) -> Tensor:
        return torch.stack([model(x) for model in models], 1)

    def ours() -> Candidate:
        together = linstack.stack(models)
        return candidate(lambda x: together(x[:, None]), together.parameters())

    def loop() -> Candidate:
        own = nn.ModuleList(copy.deepcopy(models))
        return candidate(lambda x: one_by_one(own, x), own.parameters())

    def vmap() -> Candidate:
        state, _ = torch.func.stack_module_state(models)
        mapped = torch.vmap(torch.func.functional_call, (None, 0, None), out_dims=1)
        return candidate(lambda x: mapped(models[0], state, x), state.values())

    exact = [copy.deepcopy(model).double() for model in models]
    flops = 2.0 * rows * members * sum(a * b for a, b in itertools.pairwise(widths))
    return Case(
        {OURS: ours, "loop": loop, "vmap": vmap}, lambda x: loss(one_by_one(exact, x)), flops
    )


ENSEMBLES = Table(
    "ensembles",
    "rows, models, widths",
    [(256, 10, 17, 256, 256, 1), (256, 7, 23, 200, 200, 200, 200, 36)],
    build,
    ["loop", "vmap"],
    compiled=[OURS],
    targets=[Target(FASTEST, "train", 1.3, every_shape=True), *compiled_keeps_up(*MODES)],
    backends=False,
)
