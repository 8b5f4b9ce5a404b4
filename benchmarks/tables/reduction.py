"""A linear map followed by a reduction over its stacks."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from linstack.functional import stacked_linear

from ..candidate import COMPILED, OURS, Candidate, Case, Shape, Table, Target
from ..peers import original_stacked


def build(shape: Shape, like: dict[str, Any], shared: bool, reduce: str) -> Case:
    rows, stacks, inputs, outputs = shape
    if shared:
        layer = nn.Linear(inputs, outputs, **like)
    else:
        layer = original_stacked()(stacks, inputs, outputs, **like)
    parameters = [layer.weight, layer.bias]
    x = torch.randn(rows, stacks, inputs, **like)
    reduced = getattr(torch, reduce)

    def ours(x: Tensor) -> Tensor:
        return stacked_linear(x, *parameters, reduce=reduce)

    def exact(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        equation = "nsi,oi->nso" if shared else "nsi,soi->nso"
        return reduced(torch.einsum(equation, x, weight.double()) + bias.double(), 1)

    def expected(x: Tensor) -> Tensor:
        parts = zip(layer.weight.split(1000, -2), layer.bias.split(1000, -1), strict=True)
        return torch.cat([checkpoint(exact, x, *part, use_reentrant=False) for part in parts], 1)

    builders = {
        OURS: lambda: Candidate(ours, x, parameters),
        "eager": lambda: Candidate(lambda x: reduced(layer(x), 1), x, parameters),
    }
    multiplies_once = shared and reduce != "logsumexp"
    return Case(
        builders, expected, 2.0 * rows * (1 if multiplies_once else stacks) * inputs * outputs
    )


_SHAPES = [(128, 32, 128, 2000), (128, 128, 128, 2000), (128, 32, 128, 37000)]
_TENTH = Target("eager", "memory", 10)


def _table(
    name: str, shared: bool, reduce: str, shapes: list[Shape] = _SHAPES, **options: Any
) -> Table:
    builder = functools.partial(build, shared=shared, reduce=reduce)
    return Table(
        name,
        "rows, S, I, O",
        shapes,
        builder,
        ["eager", "eager compiled"],
        [OURS, "eager"],
        **options,
    )


SHARED = _table(
    "logsumexp-shared",
    True,
    "logsumexp",
    targets=[
        Target("eager", "forward", 2.5),
        Target("eager", "train", 1.7),
        Target("eager compiled", "train", 1.3),
        _TENTH,
        Target("eager", "memory", 10, remark="linstack compiled", ours=COMPILED),
    ],
    weighs_compiled=True,
)
PER_STACK = _table(
    "logsumexp-per-stack",
    False,
    "logsumexp",
    targets=[Target("eager", "forward", 1.8), Target("eager", "train", 1.3)],
)
MEAN_SHARED = _table(
    "mean-shared",
    True,
    "mean",
    _SHAPES[::2],
    targets=[Target("eager", "forward", 10), Target("eager", "train", 10)],
)
SUM_PER_STACK = _table(
    "sum-per-stack", False, "sum", [_SHAPES[0], (1024, 64, 64, 1), (256, 10, 256, 256)]
)


def _build_with_one_input(shape: Shape, like: dict[str, Any]) -> Case:
    rows, stacks, inputs, outputs = shape
    layer = original_stacked()(stacks, inputs, outputs, **like)
    weight, bias = parameters = layer.weight, layer.bias
    x = torch.randn(rows, 1, inputs, **like)
    calls = {
        OURS: lambda x: stacked_linear(x, weight, bias, reduce="sum"),
        "weights summed first": lambda x: F.linear(x.squeeze(1), weight.sum(0), bias.sum(0)),
        "eager": lambda x: layer(x.expand(-1, stacks, -1)).sum(1),
    }
    return Case(
        {name: functools.partial(Candidate, call, x, parameters) for name, call in calls.items()},
        lambda x: F.linear(x.squeeze(1), weight.double().sum(0), bias.double().sum(0)),
        2.0 * rows * inputs * outputs,
    )


SUM_OF_ONE_INPUT = Table(
    "sum-one-input",
    "rows, S, I, O",
    [_SHAPES[0], (256, 10, 256, 256), (1024, 64, 64, 8)],
    _build_with_one_input,
    ["eager", "weights summed first"],
    targets=[Target("weights summed first", mode, 1) for mode in ("forward", "train")],
    backends=False,
)
