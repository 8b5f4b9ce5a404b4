"""Whole training steps of a small model around each op, eager and under torch.compile."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import linstack
from linstack.functional import stacked_linear

from ..candidate import OURS, Candidate, Case, Shape, Table, compiled_keeps_up
from ..peers import original_batch_linear, original_stacked
from ..timing import MODES


class _Ensemble(nn.Sequential):
    """A BatchEnsemble of MLPs."""

    def __init__(self, ours: bool, members: int, width: int, outputs: int) -> None:
        layer = linstack.BatchLinear if ours else original_batch_linear()
        hidden = [layer(width, width, members), nn.GELU(), layer(width, width, members), nn.GELU()]
        super().__init__(*hidden, layer(width, outputs, members))


class _Experts(nn.Module):
    """A mixture of MLPs, of which each row uses two."""

    def __init__(self, ours: bool, experts: int, width: int, hidden: int) -> None:
        super().__init__()
        layer = linstack.StackedLinearLayer if ours else original_stacked()
        self.gate = nn.Linear(width, experts)
        self.up, self.down = layer(experts, width, hidden), layer(experts, hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.gate(x).topk(2)
        hidden = F.gelu(self.up(x[:, None].expand(-1, 2, -1), stack_subset=chosen))
        return (self.down(hidden, stack_subset=chosen) * scores.softmax(1)[..., None]).sum(1)


class _Additive(nn.Module):
    """A decoder for each part of the input, with a shared head and a logsumexp over the parts."""

    def __init__(self, ours: bool, parts: int, width: int, outputs: int) -> None:
        super().__init__()
        layer = linstack.StackedLinearLayer if ours else original_stacked()
        self.is_fused, self.parts = ours, parts
        self.body = nn.Sequential(
            layer(parts, width // parts, width), nn.ELU(), layer(parts, width, width), nn.ELU()
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.body(x.unflatten(1, (self.parts, -1)))
        if self.is_fused:
            return stacked_linear(hidden, self.head.weight, self.head.bias, reduce="logsumexp")
        return self.head(hidden).logsumexp(1)


def _build(kind: Any, shape: Shape, like: dict[str, Any]) -> Case:
    rows, *sizes = shape
    plain, x = kind(False, *sizes).to(**like), torch.randn(rows, sizes[1], **like)

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        return -model(x).log_softmax(1)[:, 0].mean()

    def candidate(ours: bool) -> Candidate:
        model = kind(ours, *sizes).to(**like)
        model.load_state_dict(plain.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
        return Candidate(functools.partial(loss, model), x, [], optimizer=optimizer)

    builders = {OURS: lambda: candidate(True), "original": lambda: candidate(False)}
    return Case(builders, functools.partial(loss, copy.deepcopy(plain).double()), 0)


TABLES = [
    Table(
        name,
        axes,
        shapes,
        functools.partial(_build, kind),
        ["original"],
        compiled=[OURS, "original"],
        targets=compiled_keeps_up(*MODES),
        weighs_compiled=True,
        backends=False,
    )
    for name, kind, axes, shapes in (
        ("mlp-rank-1", _Ensemble, "rows, M, width, O", [(512, 4, 256, 10), (8192, 32, 256, 10)]),
        ("experts", _Experts, "rows, S, width, hidden", [(512, 16, 128, 256), (4096, 64, 64, 128)]),
        ("additive", _Additive, "rows, S, width, O", [(128, 32, 128, 2000), (512, 8, 64, 500)]),
    )
]
