"""Weight decay and initialisation that respect the member axis."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments.checks import check_amount, check_module, label
from .._layers.members import HoldsModels
from .._layers.rank_one import Child, RankOneLayer
from .._layers.stacked_linear import StackedLinearLayer
from .._layers.transposed_linear import _TransposedBatchLinear
from .axis import member_counts, member_tensors, outer_modules
from .foreign import foreign_layers
from .shards import check_not_sharded
from .undeclared import check_nothing_undeclared


def param_groups(
    model: nn.Module, *, weight_decay: float, member_lr: float | None = None
) -> list[dict[str, Any]]:
    """Groups for an optimizer, with no weight decay on r, s, biases, norms and other vectors.

    Args:
        member_lr: The learning rate of a rank-1 ensemble's r, s and bias.

    Example:
        >>> groups = param_groups(linstack.BatchLinear(8, 2, 3), weight_decay=0.1, member_lr=0.01)
        >>> [(len(g["params"]), g["lr"]) for g in torch.optim.AdamW(groups, 0.001).param_groups]
        [(1, 0.001), (3, 0.01)]
    """
    check_module(model)
    check_amount("weight_decay", weight_decay)
    rank_one: dict[str, Any] = {"params": [], "weight_decay": 0.0}
    if member_lr is not None:
        check_amount("member_lr", member_lr)
        rank_one["lr"] = member_lr
    matrices: dict[str, object] = {"params": [], "weight_decay": weight_decay}
    vectors: dict[str, object] = {"params": [], "weight_decay": 0.0}

    is_rank_one = {
        tensor: isinstance(module, RankOneLayer)
        for module, _, tensor in member_tensors(model, views=True)
    }
    for count in member_counts(model, views=True):
        check_nothing_undeclared(model, count, "param_groups", with_counts=False)
    for layer in foreign_layers(model):
        if not layer.is_packed:  # A packed matrix or vector looks like an ordinary one.
            is_rank_one |= dict.fromkeys(layer.tensors, layer.is_rank_one)
    norms = (nn.LayerNorm, nn.RMSNorm)  # the others' parameters are always vectors
    of_norms = {p for m in model.modules() if isinstance(m, norms) for p in m.parameters()}
    for parameter in model.parameters():
        if is_rank_one.get(parameter):
            group = rank_one
        else:
            is_matrix = parameter.dim() - (parameter in is_rank_one) > 1
            group = matrices if is_matrix and parameter not in of_norms else vectors
        group["params"].append(parameter)
    if member_lr is not None and not rank_one["params"]:
        warnings.warn(
            f"member_lr={member_lr} has no effect: it is the rate of r, s and the bias of rank-1 "
            f"layers, and {type(model).__name__} has none. Give the rate to the optimizer instead",
            stacklevel=2,
        )
    return [group for group in (matrices, vectors, rank_one) if group["params"]]


@torch.no_grad()
def init_members_(layer: nn.Module, init_fn: Callable[[Tensor], object]) -> None:
    """Initialise each (O, I) matrix of a stacked layer, as if it were a layer of its own.

    Torch's initialisers misread the fan-in of an (S, O, I) weight. A rank-1 layer's shared weight
    is initialised once, and in a whole model every such layer is. In an `Ensemble`, each member's
    linear layers and convolutions are.

    Args:
        init_fn: Fills the tensor that it is given, or returns the values.

    Example:
        >>> layer = linstack.StackedLinearLayer(2, 3, 3)
        >>> init_members_(layer, torch.nn.init.eye_)
        >>> layer.weight.sum().item()
        6.0
    """
    check_module(layer)
    check_not_sharded(layer)
    matrices: list[Tensor] = []
    for name, module in outer_modules(layer).items():
        if isinstance(module, (StackedLinearLayer, RankOneLayer)):
            weight = module.weight
            if not isinstance(weight, nn.Parameter):
                raise ValueError(f"the weight of {label(name, module)} is pruned or parametrized")
            weight = weight.T if isinstance(module, _TransposedBatchLinear) else weight
            matrices += weight.unbind() if isinstance(module, StackedLinearLayer) else [weight]
        elif isinstance(module, HoldsModels):
            for inner, key, tensor in module._inner_tensors():
                matrices += tensor.unbind() if isinstance(inner, Child) and key == "weight" else ()
            own = module._owners()
            matrices += [
                m.weight for m in module.modules() if isinstance(m, Child) and m.weight in own
            ]
    if others := [each.label for each in foreign_layers(layer)]:
        raise ValueError(
            f"init_members_ does not know the matrices of {', '.join(others)}: initialise them "
            "yourself, and pass it linstack's layers"
        )
    if not matrices:
        raise ValueError(f"expected a stacked or rank-1 layer, got {type(layer).__name__}")
    # On copies, so that an error leaves the layer as it was.
    copies = [matrix.clone() for matrix in matrices]
    for scratch in copies:
        if isinstance(returned := init_fn(scratch), Tensor):
            scratch.copy_(returned)
    for matrix, values in zip(matrices, copies, strict=True):
        matrix.copy_(values)
