"""Rank-1 ensembles of convolutions, each with a kernel of 3."""

import copy
import functools
from typing import Any

import torch

import linstack

from ..candidate import OURS, Candidate, Case, Shape, Table, Target, loaded
from ..peers import original_batch_layer


def build(shape: Shape, like: dict[str, Any], name: str) -> Case:
    rows, members, inputs, outputs, size = shape
    arguments = inputs, outputs, 3, members
    ours = getattr(linstack, name)(*arguments, padding=1, **like)
    original = loaded(
        original_batch_layer(name)(*arguments, padding=1, **like), **ours.state_dict()
    )
    sizes = [size * size] if name == "BatchConv1d" else [size, size]
    x = torch.randn(rows * members, inputs, *sizes, **like)
    builders = {OURS: lambda: Candidate.of(ours, x), "original": lambda: Candidate.of(original, x)}
    flops = 2.0 * x.numel() * outputs * 3 ** len(sizes)
    return Case(builders, copy.deepcopy(original).double(), flops)


_SHAPES = [
    (32, 4, 3, 32, 32),
    (32, 4, 64, 64, 16),
    (16, 4, 32, 32, 56),
    (8, 4, 512, 512, 4),
    (2, 16, 16, 16, 8),
]
_TARGETS = [Target("original", mode, 1, every_shape=True) for mode in ("forward", "train")]
_TARGETS.append(Target("original", "memory", 1))
TABLES = [
    Table(
        table,
        "rows a member, M, I, O, side",
        _SHAPES,
        functools.partial(build, name=name),
        ["original"],
        targets=_TARGETS,
        backends=False,
    )
    for table, name in (
        ("conv1d", "BatchConv1d"),
        ("conv2d", "BatchConv2d"),
        ("conv-transpose2d", "BatchConvTranspose2d"),
    )
]
