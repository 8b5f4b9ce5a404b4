"""Faster `forward` methods for other packages' layers.

Each handles the calls on which linstack and the original agree. For any other it returns None, and
the original runs, with its own results and errors. So it does where linstack would only launch the
same operators after more Python.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.selection import runs_plain_torch
from .._torch.modules import bare_weight
from ..functional import batch_linear, stacked_linear


def _is_plain_index(index: object, any_rank: bool) -> bool:
    if not isinstance(index, Tensor):
        return index is None
    if index.dtype in (torch.int64, torch.int32):
        return any_rank or index.dim() == 1
    return index.dtype == torch.bool and index.dim() == 1


def stacked_linear_layer(
    layer: Any, x: Tensor, output_subset: Tensor | None = None, stack_subset: Tensor | None = None
) -> Tensor | None:
    if not (_is_plain_index(output_subset, False) and _is_plain_index(stack_subset, True)):
        return None
    weight = layer.weight
    if stack_subset is None and (x.shape[-2:-1] != weight.shape[:1] or runs_plain_torch(x)):
        return None
    return stacked_linear(
        x, weight, layer.bias, output_subset=output_subset, stack_subset=stack_subset
    )


def torch_uncertainty_batch_linear(layer: Any, inputs: Tensor) -> Tensor | None:
    weight, r, members = bare_weight(layer.linear, nn.Linear), layer.r_group, layer.num_estimators
    if inputs.dim() != 2 or not len(inputs) >= members == len(r) or weight is None:
        return None
    return batch_linear(inputs, weight, r, layer.s_group, layer.bias)


def tabm_linear_ensemble(layer: Any, x: Tensor) -> Tensor | None:
    weight = layer.weight
    if x.dim() != 3 or x.shape[1] != weight.shape[0] or runs_plain_torch(x):
        return None
    return stacked_linear(x, weight.mT, layer.bias)


def tabm_linear_batch_ensemble(layer: Any, x: Tensor) -> Tensor | None:
    if x.dim() != 3 or runs_plain_torch(x):
        return None
    return batch_linear(x, layer.weight, layer.r, layer.s, layer.bias, member_dim=-2)


def only_in_a_chain(layer: Any, x: Tensor) -> None:
    """For a layer that is as fast as it can be alone."""
