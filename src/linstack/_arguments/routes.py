"""A `stack_subset` or a `member` that is checked and sorted once, and may serve several calls."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._backends.selection import is_sure_of_the_cpu_kernel
from .._op.description import Routing
from .._op.reference import group_of_each_row
from .._torch.calls import Mode, mode_of
from . import checks, indices
from .indices import IndexLike
from .rows import Rows, Shape, by_member


@dataclass(slots=True)
class Routes:
    # Valid positions, unless it `is_raw` or `skips`. On an accelerator it may be a slice of them.
    index: Tensor | slice
    shape: Shape  # That in which the index broadcasts with the rows.
    is_raw: bool = False  # As in `Routing`.
    ignored: Tensor | None = None  # This mask has the shape of the index.
    # Whether the kernel leaves out the ignored rows, whose entries are then one too high.
    skips: bool = False
    _routings: dict[object, Routing] = field(default_factory=dict)

    def routing(self, rows: Rows, mode: Mode, device: torch.device) -> Routing:
        """Eager calls with the same rows get the same object, and so share one sort."""
        key = (rows.index_shape, rows.op.block_rows) if mode == "eager" else None
        if key in self._routings:
            return self._routings[key]
        index = self.index
        if isinstance(index, slice):
            index = indices.positions("stack_subset", index, rows.op.groups, device)
        if rows.index_shape is not None:
            index = index if index.dim() == len(self.shape) else index.view(self.shape)
            index = index.expand(rows.index_shape)
        routing = Routing(index.flatten(), self.is_raw)
        if mode == "eager":
            self._routings[key] = routing
        return routing


def routes_to_stacks(index: IndexLike, stacks: int, mode: Mode, x: Tensor) -> Routes:
    name = "stack_subset"
    if mode == "eager" and type(index) is Tensor and 0 in index.stride():
        index = _without_repeats(index, x)
    if x.is_cpu:
        index = indices.positions(name, index, stacks, x.device, mode)
        return Routes(index, index.shape)
    key = indices.key_for(name, index, stacks, x.device, mode)
    if isinstance(key, Tensor):
        return Routes(key, key.shape, is_raw=mode == "eager")
    return Routes(key, (len(range(stacks)[key]),) if isinstance(index, slice) else ())


def checked_routes(
    index: IndexLike,
    ignore_index: int | None,
    stacks: int,
    mode: Mode,
    x: Tensor,
    *parameters: Tensor | None,
) -> Routes:
    """Routes for several calls, which have these parameters between them."""
    name, device, ignored = "stack_subset", x.device, None
    if mode == "eager" and type(index) is Tensor:
        index = _without_repeats(index, x)
    if ignore_index is not None:
        index = indices.integers(name, index, stacks, device)
        ignored = index == ignore_index
        # Only a CPU can tell at no cost that no row is ignored.
        if mode == "eager" and index.is_cpu and not ignored.any():
            ignored = None
        else:
            index = index.masked_fill(ignored, 0)
    index = indices.positions(name, index, stacks, device, mode)
    if ignored is not None and is_sure_of_the_cpu_kernel(mode, x, *parameters) and index.numel():
        return Routes(index.masked_fill_(ignored, stacks), index.shape, ignored=ignored, skips=True)
    return Routes(index, index.shape, ignored=None if ignored is None else ignored.to(device))


def _without_repeats(index: Tensor, x: Tensor) -> Tensor:
    """Undo an `expand` of the index along each dimension that x has too."""
    if index.dtype in (torch.int64, torch.int32):
        for dim in range(-min(index.dim(), x.dim() - 1), 0):
            if index.stride(dim) == 0 and 1 < index.shape[dim] == x.shape[dim - 1]:
                index = index.narrow(dim, 0, 1)
    return index


def routes_to_members(
    member: IndexLike, members: int, member_dim: int, mode: Mode, x: Tensor
) -> Routes:
    """x is (N, ..., I), and `member` names one member for all of it, or one for each of the N."""
    member = checked_member(x, member, member_dim)
    index = indices.positions("member", member, members, x.device, mode)
    return Routes(index, (*index.shape, *[1] * (x.dim() - 2)) if index.dim() else ())


def checked_member(x: Tensor, member: IndexLike, member_dim: int) -> Tensor | int:
    if member_dim:
        raise ValueError(f"member needs member_dim=0, got member_dim={member_dim}")
    if type(member) is int:
        return member
    member = member if isinstance(member, Tensor) else indices.as_tensor("member", member)
    checks.check_member_rows(x, member)
    return member


def member_of_each_row(x: Tensor, members: int, member: IndexLike | None) -> tuple[Rows, Tensor]:
    """How the rows of an (N, ..., I) input are flattened, and the member that gets each."""
    mode = mode_of()
    routes = None if member is None else routes_to_members(member, members, 0, mode, x)
    rows = by_member(x, members, 0, None if routes is None else routes.shape, mode)
    routing = None if routes is None else routes.routing(rows, mode, x.device)
    return rows, group_of_each_row(rows.op, rows.flattened(x), routing)
