"""Speeds up the layers inside other people's models."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._arguments.checks import label
from .._core.selection import use_backend
from .subclass import accelerated_class, is_accelerated
from .table import Foreign, foreign_class

_Model = TypeVar("_Model")
_log = logging.getLogger("linstack")


def accelerate(model: _Model) -> _Model:
    """Make the layers of scvi-tools, torch-uncertainty and TabM inside `model` run on linstack.

    It works in place, and returns `model`: an `nn.Module`, or an object with one in `.module`.
    Results change by rounding only; parameters, hooks and state keys not at all. Each change goes
    to the `linstack` logger, and a layer that has to be left alone gets a warning that says why.

    Example:
        >>> import tabm
        >>> model = accelerate(torch.nn.Sequential(tabm.LinearEnsemble(4, 5, k=3)))
        >>> model(torch.randn(8, 3, 4)).shape
        torch.Size([8, 3, 5])
    """
    root = model if isinstance(model, nn.Module) else getattr(model, "module", None)
    if not isinstance(root, nn.Module):
        raise TypeError(
            f"expected an nn.Module, or an object with one in .module, got {type(model).__name__}"
        )
    difference: Callable[[type, Foreign], str | None] = functools.cache(_difference_on_examples)
    accepted = {}
    for name, module in root.named_modules():
        cls: type = type(module)
        found = foreign_class(cls)
        if found is None or is_accelerated(cls):
            continue
        obstacle = _obstacle(module, *found) or difference(*found)
        if obstacle:
            warnings.warn(f"linstack left {label(name, module)} as it is: {obstacle}", stacklevel=2)
        else:
            accepted[label(name, module)] = module, accelerated_class(cls)
    # Only now, because a warning may be set to raise.
    for text, (module, cls) in accepted.items():
        module.__class__ = cls
        _log.info("accelerated %s", text)
    if not accepted:
        _log.info("found nothing more to accelerate in %s", type(model).__name__)
    return model


def _obstacle(module: nn.Module, base: type, entry: Foreign) -> str | None:
    for method in entry.replaces:
        if not hasattr(base, method):
            return f"this version of {base.__name__} has no {method}"
        if method in vars(module) or getattr(type(module), method) is not getattr(base, method):
            return f"it has its own {method}"
    if parametrize.is_parametrized(module):
        return "it is parametrized; call accelerate first"
    return None


def _difference_on_examples(base: type[nn.Module], entry: Foreign) -> str | None:
    """Catch a version that computes something else, on small instances of our own making."""
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            use_backend("aten"),
        ):
            for original, shape in entry.examples(base):
                faster = copy.deepcopy(original.double())
                for module in faster.modules():
                    cls: type = type(module)
                    module.__class__ = accelerated_class(cls)
                x = torch.randn(shape, dtype=torch.float64)
                torch.testing.assert_close(faster(x), original(x))
    except Exception as error:
        return f"this version of {base.__name__} does not compute what linstack expects ({error})"
    return None
