"""Reads the torch layers that ours are built from."""

from typing import Any

from torch import nn


def common_arguments(source: nn.Module, kind: type[nn.Module]) -> dict[str, Any]:
    if not isinstance(source, kind):
        raise TypeError(f"expected an nn.{kind.__name__}, got {type(source).__name__}")
    weight: Any = source.weight
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"expected a layer that has its weights, got {source}: call it once first")
    return {"bias": source.bias is not None, "device": weight.device, "dtype": weight.dtype}


def linear_arguments(linear: nn.Module) -> dict[str, Any]:
    """The keyword arguments that build a layer like `linear`."""
    common = common_arguments(linear, nn.Linear)
    outputs, inputs = linear.weight.shape  # type: ignore[misc]
    return {"in_features": inputs, "out_features": outputs, **common}
