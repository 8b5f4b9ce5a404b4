"""Routed rows: each picks its own stacks."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import linstack

from ..candidate import FASTEST_OTHER, OPERANDS, OURS, Candidate, Case, Shape, Table, Target, loaded
from ..peers import original_stacked


def _sorted_loop(x: Tensor, weight: Tensor, bias: Tensor, index: Tensor) -> Tensor:
    flat = index.flatten()
    order = flat.argsort()
    counts = flat.bincount(minlength=len(weight)).tolist()
    blocks = x.flatten(0, 1).index_select(0, order).split(counts)
    parts = zip(blocks, weight.unbind(), bias.unbind(), strict=True)
    y = torch.cat([F.linear(block, w, b) for block, w, b in parts if len(block)])
    return torch.empty_like(y).index_copy_(0, order, y).view(*index.shape, -1)


def _grouped_mm(x: Tensor, weight: Tensor, bias: Tensor, index: Tensor) -> Tensor:
    flat = index.flatten()
    stacks, order = flat.sort()
    every_stack = torch.arange(len(weight), device=x.device)
    ends = torch.searchsorted(stacks, every_stack, right=True, out_int32=True)
    y = F.grouped_mm(x.flatten(0, 1).index_select(0, order), weight.mT, offs=ends)
    y = torch.empty_like(y).index_copy_(0, order, y) + bias.index_select(0, flat)
    return y.view(*index.shape, -1)


def build(shape: Shape, like: dict[str, Any], skewed: bool) -> Case:
    rows, picks, stacks, inputs, outputs = shape
    ours = linstack.StackedLinearLayer(stacks, inputs, outputs, **like)
    weight, bias = ours.weight, ours.bias
    x = torch.randn(rows, picks, inputs, **like)
    index = torch.randint(stacks, (rows, picks), device=x.device)
    if skewed:  # one stack gets four fifths of the rows
        index[torch.rand(rows, picks) < 0.8] = stacks // 2

    def of_layer(layer: torch.nn.Module) -> Candidate:
        call = functools.partial(layer, stack_subset=index)
        return Candidate(call, x, list(layer.parameters()))

    def original() -> Candidate:
        layer = original_stacked()(stacks, inputs, outputs, **like)
        return of_layer(loaded(layer, weight=weight, bias=bias))

    def by_hand(function: Any) -> Candidate:
        return Candidate(lambda x: function(x, weight, bias, index), x, [weight, bias])

    builders = {
        OURS: lambda: of_layer(ours),
        "original": original,
        "sort, loop": lambda: by_hand(_sorted_loop),
        "grouped_mm": lambda: by_hand(_grouped_mm),
    }
    if inputs * x.element_size() % 16 or outputs * x.element_size() % 16:
        del builders["grouped_mm"]  # It refuses such widths.
    floats = rows * picks * (2 * inputs + outputs) + weight.numel() + bias.numel()
    return Case(
        builders,
        lambda x: _sorted_loop(x, weight.double(), bias.double(), index),
        2.0 * rows * picks * inputs * outputs,
        floats * x.element_size() / (1 << 20),
    )


_SHAPES = [
    (512, 2, 16, 256, 256),
    (128, 8, 32, 128, 512),
    (256, 4, 64, 64, 64),
    (4096, 1, 256, 32, 32),
]
_TARGETS = [
    *(
        Target("original", mode, 50, False, _SHAPES[:2].__contains__, "first two shapes")
        for mode in ("forward", "train")
    ),
    Target(FASTEST_OTHER, "forward", 2),
    Target(FASTEST_OTHER, "train", 2),
    Target(OPERANDS, "memory", 0.5, every_shape=True, remark="at most twice those"),
]
ROUTED, SKEWED = (
    Table(
        name,
        "rows, K, S, I, O",
        _SHAPES,
        functools.partial(build, skewed=name != "routed"),
        ["original", "sort, loop", "grouped_mm"],
        compiled=[OURS, "original"],
        weighs_compiled=name == "routed",
        targets=_TARGETS,
    )
    for name in ("routed", "routed-skewed")
)
