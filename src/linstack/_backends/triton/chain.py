"""A chain on a GPU: cuBLAS for each product, and one kernel for all the steps between two."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._op.description import Op, Routing, Step, Tensors
from ..._op.plan import Needed, replayed
from ..chain_plan import ChainPlan
from ..gpu import health
from . import steps
from .launch import ceil_div
from .shares import add_up, room_for
from .tiles import PROGRAMS

_LEAST_ROWS_A_SLICE = 16
_ALIGNMENT = 128  # In elements. cuBLAS is slower on a matrix that begins at an odd address.


class _Stage(NamedTuple):
    """A product, except in the first stage, and the steps from there to the next."""

    product: int | None  # Its position in the chain.
    stretch: steps.Stretch
    positions: slice
    shape: tuple[int, ...]  # That of the values all along the stage, as the user would see them.
    room: int  # The elements that the backward pass needs kept of the product's result.


class TritonChainPlan(ChainPlan):
    """All that lies between two kernels is contiguous in the user's shape."""

    backend = "triton"

    def __init__(self, op: Op, x: Tensor, tensors: Tensors, is_forced: bool) -> None:
        super().__init__(op, x, tensors)
        self._is_forced = is_forced
        slices = min(ceil_div(2 * PROGRAMS, op.groups), ceil_div(self.rows, _LEAST_ROWS_A_SLICE))
        self._stages = []
        for start, end in itertools.pairwise([-1, *self.product_widths, len(op.steps)]):
            own = op.steps[start + 1 : end]
            width = self.product_widths.get(start, x.shape[-1])
            is_read = start >= 0 and (end < len(op.steps) or any(s.kind != "shift" for s in own))
            room = ceil_div(self.rows * op.groups * width, _ALIGNMENT) * _ALIGNMENT * is_read
            stretch = steps.Stretch(own, op.layout == "blocked", op.groups, slices)
            shape = op.shape_of(x.shape, width)
            self._stages.append(
                _Stage(None if start < 0 else start, stretch, slice(start + 1, end), shape, room)
            )
        self._rooms = [stage.room for stage in self._stages]

    def forward(
        self, x: Tensor, tensors: Any, routing: Routing | None, needed: Needed
    ) -> tuple[Tensor, Tensor | None]:
        if not needed:
            return self._run(x, tensors, [None] * len(self._stages)), None
        kept = x.new_empty(sum(self._rooms))
        return self._run(x, tensors, self._products_in(kept)), kept

    def _products_in(self, kept: Tensor) -> list[Tensor | None]:
        size = self.rows * self.op.groups
        parts = zip(self._stages, kept.split_with_sizes(self._rooms), strict=True)
        return [z[: size * s.shape[-1]].view(s.shape) if s.room else None for s, z in parts]

    def _run(self, x: Tensor, tensors: Any, products: list[Tensor | None]) -> Tensor:
        grouped, last = self.op.grouped, self._stages[-1]
        for stage, z in zip(self._stages, products, strict=True):
            if stage.product is not None:
                if stage is last and not stage.stretch.steps:
                    z = self.result.allocated(x)
                z = x.new_empty(stage.shape) if z is None else z
                self._multiply(x, self._weight(stage.product, tensors).mT, z)
                x = z
            if stage.stretch.steps:
                y = self.result.allocated(x) if stage is last else x.new_empty(stage.shape)
                steps.forward(stage.stretch, grouped(x), grouped(y), (*tensors[stage.positions],))
                x = y
        return x

    def backward(
        self, x: Any, tensors: Any, routing: Routing | None, kept: Any, dy: Tensor, needed: Needed
    ) -> Tensors:
        try:
            return self.on_triton(x, tensors, kept, dy, needed)
        except health.LaunchError as error:
            health.give_up(error, self._is_forced)
        return replayed(self, x, tensors, routing, dy, needed)

    def on_triton(
        self, x: Tensor, tensors: Any, kept: Tensor, d: Tensor, needed: Needed
    ) -> Tensors:
        """The backward pass, or a `LaunchError`."""
        found = self.empty_gradients(x, (False, *needed[1:]))
        inputs, lowest = [x, *self._products_in(kept.contiguous())[1:]], needed.index(True) - 1
        grouped = self.op.grouped
        sums: list[tuple[Tensor | None, Tensor | None]] = []
        waiting: tuple[int, Tensor] | None = None  # A weight whose gradient needs this stage's end.
        for stage, z in zip(reversed(self._stages), reversed(inputs), strict=True):
            # If nothing was kept, the stage only adds to z, and any values will do for it.
            z = y = d if z is None else z
            first, own = stage.positions.start, (*tensors[stage.positions],)
            if own and (waiting or lowest < stage.positions.stop):
                y = x.new_empty(stage.shape)
                if lowest >= stage.positions.stop:
                    steps.forward(stage.stretch, grouped(z), grouped(y), own)
                else:
                    wanted = found[first + 1 : stage.positions.stop + 1]
                    shares = tuple(map(self._room_for, stage.stretch.steps, wanted))
                    dz = x.new_empty(stage.shape) if lowest < first else None
                    results = [t if t is None else grouped(t) for t in (dz, y if waiting else None)]
                    steps.backward(stage.stretch, grouped(z), grouped(d), *results, own, shares)
                    sums += zip(wanted, shares, strict=True)
                    d = d if dz is None else dz
            if waiting:
                self._weight_gradient(*waiting, y, found)
                waiting = None
            if stage.product is not None and lowest <= stage.product:
                waiting = (stage.product, d) if needed[stage.product + 1] else None
                if lowest < stage.product:
                    weight = self._weight(stage.product, tensors)
                    d = self._multiply(d, weight, x.new_empty(*stage.shape[:-1], weight.shape[-1]))
        add_up(*sums)
        return d if needed[0] else None, *found[1:]

    def _room_for(self, step: Step, gradient: Tensor | None) -> Tensor | None:
        _, _, groups, slices = self._stages[0].stretch
        return room_for(gradient, slices * (groups if step.members is None else 1))

    def _weight(self, position: int, tensors: Any) -> Tensor:
        """As (O, I) or (groups, O, I)."""
        weight = tensors[position]
        return weight if self.op.steps[position].kind == "product" else weight.mT

    def _matrices(self, rows: Tensor, rank: int) -> Tensor:
        """All rows as one matrix, or as one for each group."""
        if rank == 2:
            return rows.reshape(-1, rows.shape[-1])
        return self.op.grouped(rows).transpose(0, 1).expand(self.op.groups, -1, -1)

    def _multiply(self, x: Tensor, matrix: Tensor, into: Tensor) -> Tensor:
        multiply = torch.mm if matrix.dim() == 2 else torch.bmm
        multiply(self._matrices(x, matrix.dim()), matrix, out=self._matrices(into, matrix.dim()))
        return into

    def _weight_gradient(self, position: int, dz: Tensor, x: Tensor, found: Any) -> None:
        into = self._weight(position, found[1:])
        multiply = torch.mm if into.dim() == 2 else torch.bmm
        multiply(self._matrices(dz, into.dim()).mT, self._matrices(x, into.dim()), out=into)
