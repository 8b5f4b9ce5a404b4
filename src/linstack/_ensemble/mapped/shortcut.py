"""A model made only of torch's own layers, which has run as one chain, need not run its code again.

That code is known to do nothing else, and it would take longer than the chain of a small batch.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from torch import Tensor

from ..._core import chains
from ..._op.chain import Layer
from ..._torch.modules import any_global_hook
from ..._torch.patches import patched_function
from ..picks import Pick
from .request import Request
from .storage import Key


class Shortcut(NamedTuple):
    layers: tuple[Layer, ...]
    keys: Sequence[Key | None]  # The tensor of each step.
    classes: Set[type]  # Those of the model's modules.

    def run(
        self, request: Request, stacked: dict[Key, Tensor], members: int, pick: Pick | None
    ) -> Tensor | None:
        """None if this call must take the usual way."""
        x = only_input(request)
        if x is None or chains.obstacle(x) or any_global_hook():
            return None
        if any(map(patched_function, self.classes)):
            return None
        tensors = [key and stacked[key] for key in self.keys]
        is_flipped = False
        if pick is not None:
            members = len(pick.members)
            # Two members in falling order are a slice in reverse. It is cheaper to flip the result.
            is_flipped = members == 2 and pick.members[0] > pick.members[1]
            pick = Pick(pick.members[::-1]) if is_flipped else pick
            tensors = [t if t is None else pick.rows(t) for t in tensors]
        count, y = chains.run_first(self.layers, x.expand(members, *x.shape), tuple(tensors))
        if y is None or count < len(self.layers):
            return None
        return y.flip(0) if is_flipped else y


def only_input(request: Request) -> Tensor | None:
    is_usual = request.function is None and len(request.args) == 1 and not request.kwargs
    return x if is_usual and type(x := request.args[0]) is Tensor else None
