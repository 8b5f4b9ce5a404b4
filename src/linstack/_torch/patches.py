"""Notices that someone has replaced a function of torch's, which a kernel would then pass by."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

_Expected = tuple[tuple[object, str, object], ...]


def own_function(owner: object, name: str) -> object:
    """Torch's function of this name, or None if someone has replaced it already."""
    function: Any = getattr(owner, name)
    # `functools.wraps` copies `__module__`, and cannot copy the globals.
    is_torchs = isinstance(function, BuiltinFunctionType) or (
        isinstance(function, FunctionType)
        and function.__globals__.get("__name__", "").startswith("torch.")
    )
    return function if is_torchs and function.__name__ == name else None


def _expected(*places: tuple[object, str]) -> _Expected:
    return tuple((*place, own_function(*place)) for place in places if hasattr(*place))


# The layers of other packages are made of these.
_COMMON = (F, "linear"), (F, "layer_norm"), (torch, "bmm"), (torch, "matmul"), (torch, "einsum")
EXPECTED: dict[type, _Expected] = {nn.Module: _expected(*_COMMON)}


def expect(cls: type, name: str = "") -> None:
    """Note the `forward` of a class, and the function of this name that it calls."""
    EXPECTED[cls] = _expected((cls, "forward"), (F, name), (torch, name))


expect(nn.Sequential)
expect(nn.Identity)
expect(nn.Conv1d, "conv1d")
expect(nn.Conv2d, "conv2d")
expect(nn.ConvTranspose2d, "conv_transpose2d")


def patched_function(cls: type) -> str | None:
    """The name of a replaced function that this class of torch's calls.

    `nn.Module` stands for any layer of another package.
    """
    for owner, name, function in EXPECTED.get(cls, ()):
        if getattr(owner, name) is not function:
            return name
    return None
