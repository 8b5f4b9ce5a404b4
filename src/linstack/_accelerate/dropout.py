"""The `nn.Dropout` of `fast_dropout`. It draws the same mask alone as in any fused run."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

# TorchScript compiles the `forward` that ours wraps, and looks up its names in this file.
from torch.nn import functional as F  # noqa: F401

from .._fusing import chains
from .._fusing.steps import dropout
from .._other_packages.matching import UNACCELERATED
from .._torch.modules import children_in_turn, has_state
from .._torch.patches import patched_function
from . import readers
from .torch_layers import Dropout, dropout_forward


@functools.wraps(nn.Dropout.forward)
def _forward(self: Any, input: Any) -> Any:
    """This runs only where no fused run has taken the module, as when it has a hook."""
    is_active = self.training and isinstance(self.p, (int, float)) and 0 < self.p < 1
    is_seeded = (
        is_active and type(input) in (Tensor, nn.Parameter) and not patched_function(nn.Dropout)
    )
    factors = chains.dropout_factors(input, float(self.p)) if is_seeded else None
    if factors is None:
        return dropout_forward(self, input)
    return input.mul_(factors) if self.inplace else input * factors


def _new_fast_dropout() -> object:
    """Pickles call this, as `linstack._new_fast_dropout`."""
    return object.__new__(FastDropout)


# With torch's `__module__`, torch.fx keeps it as a layer, and so does not freeze its mode.
FastDropout: Any = type(
    "Dropout",
    (nn.Dropout,),
    {
        "forward": _forward,
        "__reduce_ex__": lambda self, protocol: (_new_fast_dropout, (), self.__getstate__()),
        "__module__": nn.Dropout.__module__,
        UNACCELERATED: nn.Dropout,
    },
)
readers.register(
    FastDropout,
    lambda state: dropout("seeded dropout", state["p"], state["training"]),
    stands_for=nn.Dropout,
)


def dropouts_among(children: Iterable[nn.Module | None]) -> list[nn.Module]:
    """Those that a container with these children calls, also through plain lists and sequences."""
    found = []
    for child in children:
        if type(child) in (nn.Dropout, FastDropout):
            found.append(child)
        # In a pickle with a cycle, a child may have no state yet.
        elif type(child) in (nn.ModuleList, nn.Sequential) and has_state(child):  # type: ignore[arg-type]
            found += dropouts_among(children_in_turn(child))  # type: ignore[arg-type]
    return found  # type: ignore[return-value]


def set_fast_dropout(children: Iterable[nn.Module | None], is_fast: bool) -> None:
    for module in dropouts_among(children):
        module.__class__ = FastDropout if is_fast else Dropout
