"""Reads the torch layers that ours are built from."""

from typing import Any

from torch import nn


def linear_arguments(linear: nn.Linear) -> dict[str, Any]:
    """The keyword arguments that build a layer like `linear`."""
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"expected an nn.Linear, got {type(linear).__name__}")
    weight = linear.weight
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"expected a layer that has its weights, got {linear}: call it once first")
    return {
        "in_features": weight.shape[1],
        "out_features": weight.shape[0],
        "bias": linear.bias is not None,
        "device": weight.device,
        "dtype": weight.dtype,
    }
