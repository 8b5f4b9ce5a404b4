"""Rank-1 ensembles."""

from typing import Any

import torch
from torch import Tensor, nn

import linstack

from ..candidate import OURS, Candidate, Case, Shape, Table, Target, loaded
from ..peers import original_batch_linear


def build(shape: Shape, like: dict[str, Any]) -> Case:
    rows, members, inputs, outputs = shape
    ours = linstack.BatchLinear(inputs, outputs, members, **like)
    weight, r, s, bias = ours.weight, ours.r_group, ours.s_group, ours.bias
    x = torch.randn(members * rows, inputs, **like)

    def in_tabm_order(blocked: Tensor) -> Tensor:
        return blocked.view(members, rows, -1).transpose(0, 1).contiguous()

    def original() -> Candidate:
        layer = original_batch_linear()(inputs, outputs, members, **like)
        return Candidate.of(loaded(layer, **ours.state_dict()), x)

    def tabm() -> Candidate:
        from tabm import LinearBatchEnsemble

        layer = LinearBatchEnsemble(inputs, outputs, k=members, scaling_init="ones", **like)
        return Candidate.of(loaded(layer, weight=weight, r=r, s=s, bias=bias), in_tabm_order(x))

    def ours_like_tabm() -> Candidate:
        layer = linstack.BatchLinear(inputs, outputs, members, member_dim=-2, **like)
        return Candidate.of(loaded(layer, **ours.state_dict()), in_tabm_order(x))

    def expected(x: Tensor) -> Tensor:
        if x.dim() == 3:
            return (x * r.double()) @ weight.double().T * s.double() + bias.double()
        return expected(in_tabm_order(x)).transpose(0, 1).flatten(0, 1)

    builders = {
        OURS: lambda: Candidate.of(ours, x),
        f"{OURS} member_dim=-2": ours_like_tabm,
        "original": original,
        "TabM": tabm,
        "nn.Linear": lambda: Candidate.of(nn.Linear(inputs, outputs, **like), x, is_floor=True),
    }
    return Case(builders, expected, 2.0 * rows * members * inputs * outputs)


def _table(name: str, shapes: list[Shape], **options: Any) -> Table:
    columns = ["original", "TabM", "nn.Linear"]
    return Table(name, "rows a member, M, I, O", shapes, build, columns, **options)


def _near_the_floor(mode: str, most_time: float) -> Target:
    remark = f"at most {most_time} of its time, from 128 rows a member"
    return Target("nn.Linear", mode, 1 / most_time, False, lambda shape: shape[0] >= 128, remark)


_TARGETS = [
    Target("original", "forward", 2.5),
    Target("original", "train", 1.8),
    Target("TabM", "forward", 1.3),
    Target("TabM", "train", 1.2),
    Target("TabM", "forward", 0.95, every_shape=True),
    Target("TabM", "train", 0.95, every_shape=True),
    _near_the_floor("forward", 1.05),
    _near_the_floor("train", 1.2),
]
RANK_ONE = _table(
    "rank-1",
    [
        (2, 4, 20, 30),
        (1, 32, 512, 512),
        (128, 4, 784, 256),
        (256, 32, 32, 256),
        (256, 32, 128, 128),
        (256, 32, 512, 512),
        (128, 4, 768, 3072),
    ],
    compiled=(OURS, "original", "TabM"),
    targets=_TARGETS,
)
RANK_ONE_OTHER = _table(
    "rank-1-other",
    [
        (1, 4, 1024, 1024),
        (4, 16, 256, 256),
        (8, 32, 300, 200),
        (16, 8, 512, 128),
        (32, 4, 128, 10),
        (256, 32, 512, 1),
        (256, 32, 1, 64),
        (3, 500, 12, 12),
        (5000, 2, 100, 101),
    ],
    targets=_TARGETS,
)
RANK_ONE_SCALING = _table(
    "rank-1-scaling", [(512, 8, 128, 128), (5120, 8, 128, 128), (512, 80, 128, 128)], scaling=True
)
