"""What `freeze` and `scale_lr` have in common. Both act around an optimizer's step."""

import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from . import shards
from .axis import member_tensors
from .undeclared import known_layers


class Handle:
    def __init__(self, endings: Iterable[Callable[[], object]]) -> None:
        self._endings = endings

    def remove(self) -> None:
        """End its effect."""
        endings, self._endings = self._endings, ()
        for end in endings:
            end()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors_with_members(
    caller: str, model: nn.Module, count: int, optimizer: torch.optim.Optimizer
) -> set[Tensor]:
    """Those of the model, after a check that the optimizer trains it."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch optimizer, got {type(optimizer).__name__}")
    shards.show_shards(model)
    trained = set(parameters_of(optimizer))
    if trained.isdisjoint(model.parameters()):
        # A part of a sharded model may show gathered copies, and to act on those would do nothing.
        if any(map(shards.is_sharded, trained)):
            raise ValueError(
                f"the optimizer's parameters are sharded, and {type(model).__name__} shows none of "
                "them: pass the module that fully_shard was called on"
            )
        warnings.warn(
            f"the optimizer trains none of the parameters of {type(model).__name__}, so {caller} "
            "does nothing to its steps: pass the optimizer that trains it",
            stacklevel=3,
        )
    layers = known_layers(model, caller, count)
    if packed := [layer.label for layer in layers if layer.is_packed]:
        raise ValueError(
            f"{caller} cannot tell apart the members of {', '.join(packed)}, which are packed end "
            "to end: build the members as separate models, and use linstack.Ensemble"
        )
    found = {tensor for _, _, tensor in member_tensors(model)}
    return found | {tensor for layer in layers for tensor in layer.tensors}
