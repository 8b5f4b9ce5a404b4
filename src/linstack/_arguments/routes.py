"""A `stack_subset` that is checked and sorted once, and may serve several calls."""

from dataclasses import dataclass, field

from torch import Tensor

from .._core.selection import is_sure_of_the_cpu_kernel
from .._op.spec import Routing
from .._torch.calls import Mode
from . import indices
from .rows import Rows


@dataclass
class Routes:
    index: Tensor  # It holds valid positions, except that with `skips` some may be one too high.
    ignored: Tensor | None = None  # This mask has the shape of the index.
    skips: bool = (
        False  # Whether the kernel leaves out the ignored rows. Else the caller masks them.
    )
    routings: dict[object, Routing | None] = field(default_factory=dict)

    def applied_to(self, batch: Rows, mode: Mode) -> Rows:
        """`batch`, with the routing of an earlier call that had the same rows."""
        if mode != "eager":
            return batch
        routing = self.routings.setdefault((batch.leading, batch.spec.run), batch.routing)
        return Rows(batch.spec._replace(ignores=self.skips), batch.x, batch.leading, routing)


def routes_for(
    index: indices.IndexLike,
    ignore_index: int | None,
    stacks: int,
    mode: Mode,
    x: Tensor,
    *parameters: Tensor | None,
) -> Routes:
    """The parameters are those of all the calls that are to take these routes."""
    name, device = "stack_subset", x.device
    if ignore_index is None:
        return Routes(indices.positions(name, index, stacks, device, mode))
    given = indices.integers(name, index, stacks, device)
    ignored = given == ignore_index
    if mode == "eager" and given.is_cpu and not ignored.any():  # Only a CPU can tell at no cost.
        return Routes(indices.positions(name, given, stacks, device, mode))
    index = indices.positions(name, given.masked_fill(ignored, 0), stacks, device, mode)
    if is_sure_of_the_cpu_kernel(mode, x, *parameters) and index.numel():
        return Routes(index.masked_fill_(ignored, stacks), ignored, skips=True)
    return Routes(index, ignored.to(device))
