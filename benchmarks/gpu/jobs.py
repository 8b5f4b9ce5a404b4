"""Small calls that between them reach every kernel and every path on a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import linstack
from linstack.functional import batch_linear, stacked_linear

New = Callable[..., nn.Parameter]  # It takes a shape.
Job = Callable[[New, int], Callable[[], Tensor]]  # It also takes a number of rows.


def _index(like: Tensor, size: int, *shape: int) -> Tensor:
    """Uneven, and with negative entries."""
    return (torch.arange(torch.Size(shape).numel(), device=like.device) ** 2 % 7 % size - 1).view(
        shape
    )


def _stacked(inputs: int, outputs: int, is_shared: bool = False, **options: Any) -> Job:
    def prepare(new: New, rows: int) -> Callable[[], Tensor]:
        stacks = () if is_shared else (4,)
        operands = new(rows, 4, inputs), new(*stacks, outputs, inputs), new(*stacks, outputs)
        return lambda: stacked_linear(*operands, **options)

    return prepare


def _routed(inputs: int, outputs: int, is_for_each_row: bool = True, **options: Any) -> Job:
    def prepare(new: New, rows: int) -> Callable[[], Tensor]:
        operands = new(rows, 2, inputs), new(4, outputs, inputs), new(4, outputs)
        index = _index(operands[0], 4, *[rows] * is_for_each_row, 2)
        return lambda: stacked_linear(*operands, stack_subset=index, **options)

    return prepare


def _rank_one(is_by_member: bool) -> Job:
    def prepare(new: New, rows: int) -> Callable[[], Tensor]:
        operands = new(rows, 4, 128), new(128, 128), new(4, 128), new(4, 128), new(4, 128)
        options = {"member": _index(operands[0], 4, rows)} if is_by_member else {"member_dim": -2}
        return lambda: batch_linear(*operands, **options)

    return prepare


def _run(p: float) -> Job:
    def prepare(new: New, rows: int) -> Callable[[], Tensor]:
        between = nn.Dropout(p), linstack.StackedLayerNorm(2, 256), nn.Mish()
        first, last = (
            linstack.StackedLinearLayer(2, 32, 256),
            linstack.StackedLinearLayer(2, 256, 1),
        )
        model, x = nn.Sequential(first, *between, last), new(rows, 1, 32)
        model.load_state_dict(
            {name: new(*p.shape) for name, p in model.state_dict().items()}, assign=True
        )
        linstack.accelerate(model, fast_dropout=True)
        return lambda: model(x)

    return prepare


NOISY = "fused run with dropout"
JOBS = {
    "shared logsumexp": _stacked(128, 2000, True, reduce="logsumexp"),
    "routed": _routed(256, 256),
    "per-stack logsumexp": _stacked(128, 1000, reduce="logsumexp"),
    "wide logsumexp": _stacked(256, 400, True, reduce="logsumexp"),
    "narrow logsumexp": _stacked(64, 401, True, reduce="logsumexp"),
    "odd logsumexp": _stacked(100, 401, reduce="logsumexp"),
    "wide odd logsumexp": _stacked(301, 401, reduce="logsumexp"),
    "sum": _stacked(128, 400, reduce="sum"),
    "odd routed": _routed(101, 301),
    "dense": _stacked(128, 128),
    "some stacks": _routed(256, 256, is_for_each_row=False),
    "routed logsumexp": _routed(256, 256, reduce="logsumexp"),
    "rank-1": _rank_one(is_by_member=False),
    "rank-1 by member": _rank_one(is_by_member=True),
    "fused run": _run(0),
    NOISY: _run(0.1),
}


class Prepared(NamedTuple):
    forward: Callable[[], Tensor]
    leaves: list[Tensor]
    dy: Tensor

    def train(self, create_graph: bool = False) -> list[Tensor]:
        """The result and every gradient."""
        y = self.forward()
        return [
            y.detach(),
            *torch.autograd.grad(y, self.leaves, self.dy, create_graph=create_graph),
        ]


def prepared(
    name: str, rows: int, dtype: torch.dtype, device: str, widens: bool = False
) -> Prepared:
    """Its values are always the same. If it `widens`, float64 holds them after rounding."""
    generator, leaves = torch.Generator().manual_seed(0), []

    def drawn(*shape: int) -> Tensor:
        values = (torch.randn(shape, generator=generator) / shape[-1] ** 0.25).to(dtype)
        return values.to(device, torch.float64 if widens else dtype)

    def new(*shape: int) -> nn.Parameter:
        leaves.append(nn.Parameter(drawn(*shape)))
        return leaves[-1]

    forward = JOBS[name](new, rows)
    with torch.no_grad():
        return Prepared(forward, leaves, drawn(*forward().shape))
