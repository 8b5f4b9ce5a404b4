"""A template made only of torch's own layers, which has run as one chain, need not run again.

Their code is known to do nothing else, and would take longer than the chain of a small batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._fusing import chains
from .._fusing.steps import READERS
from .._op.description import Steps
from .._torch.patches import patched_function
from .mode import Vectorising
from .request import Request
from .slots import Slot
from .template import Template

_LAYERS: list[type] = [nn.Sequential, nn.Identity, *READERS]
_OF_A_CHAIN = {base for cls in _LAYERS for base in cls.__mro__}


def may_be_one_chain(template: Template, request: Request) -> bool:
    is_usual = request.function is None and len(request.args) == 1 and not request.kwargs
    is_plain = template.classes <= _OF_A_CHAIN and not (template.functions or template.shared)
    return is_usual and is_plain


class Shortcut(NamedTuple):
    layers: tuple[Steps, ...]
    slots: list[Slot | None]  # The tensor of each step.
    classes: set[type]

    @classmethod
    def of(cls, template: Template, request: Request, mode: Vectorising) -> "Shortcut | None":
        """After a call under that mode."""
        if not may_be_one_chain(template, request) or (chain := mode.only_chain()) is None:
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
