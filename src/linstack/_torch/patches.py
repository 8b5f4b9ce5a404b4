"""Notices that someone has replaced a function of torch's, which a kernel would then pass by."""

from types import BuiltinFunctionType, FunctionType

import torch
from torch import nn
from torch.nn import functional as F

# What the `forward` of each class calls, in `F` and in `torch` itself.
_FUNCTIONS: dict[type, str] = {
    nn.Linear: "linear",
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.ConvTranspose2d: "conv_transpose2d",
    nn.LayerNorm: "layer_norm",
    nn.Dropout: "dropout",
    nn.Identity: "",
    nn.Sequential: "",
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.ELU: "elu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Mish: "mish",
    nn.Tanh: "tanh",
}
_Expected = tuple[tuple[object, str, object], ...]


def _expected(*places: tuple[object, str]) -> _Expected:
    """With torch's own function for each place, or None if that was replaced before our import."""
    found = []
    for owner, name in places:
        if (function := getattr(owner, name, None)) is not None:
            # `functools.wraps` copies `__module__`, and cannot copy the globals.
            is_torchs = isinstance(function, BuiltinFunctionType) or (
                isinstance(function, FunctionType)
                and function.__globals__.get("__name__", "").startswith("torch.")
            )
            is_own = is_torchs and function.__name__ == name
            found.append((owner, name, function if is_own else None))
    return tuple(found)


EXPECTED = {
    cls: _expected((cls, "forward"), (F, name), (torch, name)) for cls, name in _FUNCTIONS.items()
}
# The layers of other packages are made of these.
EXPECTED[nn.Module] = _expected(
    (F, "linear"), (F, "layer_norm"), (torch, "bmm"), (torch, "matmul"), (torch, "einsum")
)


def patched_function(cls: type) -> str | None:
    """The name of a replaced function that this class of torch's calls.

    `nn.Module` stands for any layer of another package.
    """
    for owner, name, function in EXPECTED.get(cls, ()):
        if getattr(owner, name) is not function:
            return name
    return None
