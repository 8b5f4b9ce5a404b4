"""The installed layers that linstack is compared with, by the benchmark and by the tests."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from torch import nn


def original_stacked() -> type[nn.Module]:
    """The class that scvi-tools ships, from its stand-alone package."""
    from stacked_linear import StackedLinearLayer

    return StackedLinearLayer


def original_batch_linear() -> type[nn.Module]:
    return original_batch_layer("BatchLinear")


def original_batch_layer(name: str) -> type[nn.Module]:
    return getattr(_batch_layers(), name)


@functools.cache
def _batch_layers() -> ModuleType:
    """Loaded by path: torch-uncertainty's own `__init__` needs torchvision and Lightning."""
    package = importlib.util.find_spec("torch_uncertainty")
    if package is None:
        raise ModuleNotFoundError("torch-uncertainty is not installed: run `make setup`")
    sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    path = Path(package.origin).parent / "layers" / "batch_ensemble.py"
    spec = importlib.util.spec_from_file_location("torch_uncertainty.layers.batch_ensemble", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # for pickle
    spec.loader.exec_module(module)
    return module
