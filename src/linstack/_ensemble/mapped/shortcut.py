"""A template made only of torch's own layers, which has run as one chain, need not run again.

Their code is known to do nothing else, and would take longer than the chain of a small batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..._core import chains
from ..._op.chain import Layer
from ..._torch.patches import patched_function
from .mode import Vectorising
from .request import Request
from .slots import Slot
from .template import Template


class Shortcut(NamedTuple):
    layers: tuple[Layer, ...]
    slots: list[Slot | None]  # The tensor of each step.
    classes: set[type]

    @classmethod
    def of(cls, template: Template, request: Request, mode: Vectorising) -> "Shortcut | None":
        """After a call under that mode."""
        is_torchs = all(c.__module__.startswith("torch.nn.modules.") for c in template.classes)
        is_usual = request.function is None and len(request.args) == 1 and not request.kwargs
        if not (is_torchs and is_usual) or template.functions or template.shared:
            return None
        if (chain := mode.only_chain()) is None:
            return None
        slots = [None if number is None else template.slots[number] for number in chain[1]]
        return cls(chain[0], slots, template.classes)

    def run(self, x: Any, members: int, gather: Callable[[Slot], Tensor]) -> Tensor | None:
        """None if this call must take the usual way."""
        if chains.obstacle(x) or any(map(patched_function, self.classes)):
            return None
        tensors = tuple([None if slot is None else gather(slot) for slot in self.slots])
        count, y = chains.run_first(self.layers, x.expand(members, *x.shape), tensors)
        return y if count == len(self.layers) else None
