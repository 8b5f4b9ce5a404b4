"""The installed layers that linstack is compared with, by the benchmark and by the tests."""

import importlib.util
import sys
from types import ModuleType

from torch import nn


def original_stacked() -> type[nn.Module]:
    """The class that scvi-tools ships, from its stand-alone package."""
    from stacked_linear import StackedLinearLayer

    return StackedLinearLayer


def original_batch_linear() -> type[nn.Module]:
    return original_batch_layer("BatchLinear")


def original_batch_layer(name: str) -> type[nn.Module]:
    return getattr(module_alone("torch_uncertainty.layers.batch_ensemble"), name)


def original_packed_layer(name: str = "PackedLinear") -> type[nn.Module]:
    return getattr(module_alone("torch_uncertainty.layers.packed"), name)


def module_alone(name: str) -> ModuleType:
    """Imported without its packages' own `__init__`, which need torchvision, Lightning and more."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            if (spec := importlib.util.find_spec(package)) is None:
                raise ModuleNotFoundError(f"{package} is not installed: see the Makefile")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)
