"""Whole training steps with fused Adam, of models whose runs of layers `accelerate` fuses."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import linstack

from ..candidate import COMPILED, OURS, Candidate, Case, Shape, Table, Target

FAST_DROPOUT = f"{OURS} with fast_dropout"
Loss = Callable[[Tensor], Tensor]


def trained(model: nn.Module, loss: Loss, x: Tensor, in_eval: bool = True) -> Candidate:
    """`in_eval` says how it is checked. In training mode it must draw torch's own masks."""

    def without_noise(x: Tensor) -> Tensor:
        y = loss(model.train(not in_eval)(x))
        model.train()
        return y

    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    return Candidate(
        lambda x: loss(model(x)), x, [], optimizer=optimizer, without_noise=without_noise
    )


def ours(build: Callable[[], nn.Module], loss: Loss, x: Tensor) -> dict[str, Any]:
    """The builders of linstack's candidates. On a GPU a dropout is fused only with the option."""

    def accelerated(fast_dropout: bool) -> Candidate:
        return trained(linstack.accelerate(build(), fast_dropout=fast_dropout), loss, x)

    builders = {OURS: functools.partial(accelerated, not x.is_cpu)}
    if x.is_cpu and any(isinstance(module, nn.Dropout) for module in build().modules()):
        builders[FAST_DROPOUT] = functools.partial(accelerated, True)
    return builders


def squared_error(target: Tensor) -> Loss:
    return lambda y: nn.functional.mse_loss(y, target.to(y.dtype).expand_as(y))


def model_case(model: nn.Module, x: Tensor, target: Tensor, flops: float) -> Case:
    loss, build = squared_error(target), functools.partial(copy.deepcopy, model)
    exact = build().double().eval()
    builders = ours(build, loss, x) | {"plain": lambda: trained(build(), loss, x)}
    return Case(builders, lambda x: loss(exact(x)), flops)


def _tabm(shape: Shape, like: dict[str, Any], arch_type: str) -> Case:
    from tabm import TabM

    rows, members, features, width = shape
    model = TabM.make(
        n_num_features=features, d_out=1, k=members, d_block=width, arch_type=arch_type
    )
    x, target = torch.randn(rows, features, **like), torch.randn(rows, 1, 1, **like)
    flops = 2.0 * rows * members * width * (features + (len(model.backbone.blocks) - 1) * width)
    return model_case(model.to(**like), x, target, flops)


def mlp(widths: list[int], after: Callable[[int], list[nn.Module]]) -> nn.Sequential:
    """Linear layers, with `after(width)` behind all but the last."""
    hidden = [[nn.Linear(i, o), *after(o)] for i, o in itertools.pairwise(widths[:-1])]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(*widths[-2:]))


def flops_of(rows: int, widths: list[int]) -> float:
    return 2.0 * rows * sum(a * b for a, b in itertools.pairwise(widths))


def _single(shape: Shape, like: dict[str, Any], after: Callable[[int], list[nn.Module]]) -> Case:
    rows, *widths = shape
    x, target = torch.randn(rows, widths[0], **like), torch.randn(rows, widths[-1], **like)
    return model_case(mlp(widths, after).to(**like), x, target, flops_of(rows, widths))


class _OwnForward(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(widths[:-1])))
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(*widths[-2:])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.dropout(layer(x).relu())
        return self.head(x)


def _own_forward(shape: Shape, like: dict[str, Any]) -> Case:
    rows, *widths = shape
    x, target = torch.randn(rows, widths[0], **like), torch.randn(rows, widths[-1], **like)
    return model_case(_OwnForward(widths).to(**like), x, target, flops_of(rows, widths))


def _layer_norm(shape: Shape, like: dict[str, Any]) -> Case:
    _, stacks, width = shape
    x = torch.rand(shape, **like)  # The check draws a normal dy from this seed, which must differ.
    builders = {
        OURS: lambda: Candidate.of(linstack.StackedLayerNorm(stacks, width, **like), x),
        "nn.LayerNorm": lambda: Candidate.of(nn.LayerNorm(width, **like), x),
    }
    return Case(builders, lambda x: nn.functional.layer_norm(x, (width,)), 0)


COMPILED_KEEPS_UP = Target(OURS, "train", 0.95, remark="eager over compiled", ours=COMPILED)
_NEVER_SLOWER = [Target("plain", mode, 1, every_shape=True) for mode in ("forward", "train")]
_TABM_GOALS = [Target("plain", "train", 3), Target(FAST_DROPOUT, "train", 0.88)]
_SINGLE_SHAPES = [
    (1, 8, 16, 1),
    (1, 17, 256, 256, 6),
    (32, 4, 64, 64, 2),
    (256, 17, 256, 256, 6),
    (128, 784, 512, 512, 10),
    (16, 512, 1024, 512),
    (4096, 64, 512, 512, 512, 1),
    (512, 768, 3072, 768),
]
TABM = [
    Table(
        name,
        "rows, k, features, width",
        [(256, 32, 50, width) for width in (128, 256, 512)],
        functools.partial(_tabm, arch_type=name),
        ["plain"],
        compiled=[OURS],
        targets=[*goals, COMPILED_KEEPS_UP],
        backends=False,
    )
    for name, goals in (
        ("tabm", [*_TABM_GOALS, Target("plain", "memory", 2.5)]),
        ("tabm-mini", _TABM_GOALS),
        ("tabm-packed", []),
    )
]
SINGLE = [
    Table(
        name,
        "rows, widths",
        _SINGLE_SHAPES,
        functools.partial(_single, after=after),
        ["plain"],
        targets=_NEVER_SLOWER,
        backends=False,
    )
    for name, after in (
        ("mlp-relu", lambda width: [nn.ReLU()]),
        ("mlp-norm", lambda width: [nn.Dropout(0.1), nn.LayerNorm(width), nn.Mish()]),
    )
]
SINGLE.append(
    Table(
        "mlp-own-forward",
        "rows, widths",
        [(2048, 192, 192, 192, 192, 1)],
        _own_forward,
        ["plain"],
        targets=[Target("plain", "train", 1.5)],
        backends=False,
    )
)
LAYER_NORM = Table(
    "layer-norm",
    "rows, S, C",
    [(256, 10, 256), (256, 2, 256), (128, 32, 128), (256, 32, 512), (1024, 64, 50), (8, 4, 64)],
    _layer_norm,
    ["nn.LayerNorm"],
    targets=[Target("nn.LayerNorm", mode, 1) for mode in ("forward", "train")],
    backends=False,
)
