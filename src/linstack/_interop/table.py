"""The foreign classes that `accelerate` knows. They are found by name, and never imported."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from . import drvi, layers


@dataclass(frozen=True)
class Foreign:
    # It takes the module first, and returns None to leave a call to the class's own `forward`.
    forward: Callable[..., object]
    examples: Callable[[type], list[tuple[nn.Module, tuple[int, ...]]]]  # with their input shapes
    replaces: tuple[str, ...] = ("forward",)  # a subclass that overrides one is not ours to change


def foreign_class(cls: type) -> tuple[type, Foreign] | None:
    """The known class that `cls` is or derives from, and its entry."""
    for base in cls.__mro__:
        entry = _KNOWN.get((base.__module__.partition(".")[0], base.__qualname__))
        if entry:
            return base, entry
    return None


def _is_stacked_layer(module: nn.Module) -> bool:
    """Whether it is a foreign stacked layer that `accelerate` has accepted."""
    return getattr(type(module).forward, "foreign", None) is _STACKED


_STACKED = Foreign(layers.stacked_linear_layer, lambda cls: [(cls(3, 4, 5), (2, 3, 4))])
_KNOWN = {
    ("scvi", "StackedLinearLayer"): _STACKED,
    ("stacked_linear", "StackedLinearLayer"): _STACKED,
    ("torch_uncertainty", "BatchLinear"): Foreign(
        layers.torch_uncertainty_batch_linear, lambda cls: [(cls(4, 5, 4), (11, 4))]
    ),
    ("tabm", "LinearEnsemble"): Foreign(
        layers.tabm_linear_ensemble, lambda cls: [(cls(4, 5, k=3), (2, 3, 4))]
    ),
    ("tabm", "LinearBatchEnsemble"): Foreign(
        layers.tabm_linear_batch_ensemble,
        lambda cls: [(cls(4, 5, k=3, scaling_init="normal"), (2, 3, 4))],
    ),
    ("scvi", "DecoderDRVI"): Foreign(
        functools.partial(drvi.decoder, _is_stacked_layer), drvi.examples, ("forward", "_aggregate")
    ),
}
