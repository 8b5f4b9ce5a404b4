"""Speeds up the layers inside other people's models."""

import copy
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._arguments.checks import label
from .._core.fusing import longest_chain
from .._core.selection import use_backend
from .._op.chain import plain
from .readers import is_known, read
from .sequences import FAST_DROPOUT, flattened
from .subclass import accelerated_class, is_accelerated
from .table import Foreign, foreign_class

_Model = TypeVar("_Model")
_log = logging.getLogger("linstack")


def accelerate(model: _Model, *, fast_dropout: bool = False) -> _Model:
    """Fuse the runs of layers in `model`, and make other packages' layers in it run on linstack.

    It works in place, and returns `model`: an `nn.Module`, or an object with one in `.module`.
    Results change by rounding only; parameters, hooks and state keys not at all. Each change goes
    to the `linstack` logger, and a layer that has to be left alone gets a warning that says why.

    Args:
        fast_dropout: Draw the masks of dropout in the kernel, which is many times faster. They
            repeat under `torch.manual_seed`, but are not the masks that torch would have drawn.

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
    if not isinstance(fast_dropout, bool):
        raise TypeError(f"expected fast_dropout to be True or False, got {fast_dropout!r}")
    difference: Callable[[type, Foreign], str | None] = functools.cache(_difference_on_examples)
    accepted, containers = {}, []
    for name, module in root.named_modules():
        cls: type = type(module)
        found = foreign_class(cls)
        if found is None:
            continue
        base, entry = found
        if not is_accelerated(cls):
            if entry.children and not _has_a_run(entry.children(module), fast_dropout):
                continue
            if base is nn.Sequential and _is_no_mere_sequence(module, entry):
                continue
            if obstacle := _obstacle(module, base, entry) or difference(base, entry):
                text = f"linstack left {label(name, module)} as it is: {obstacle}"
                warnings.warn(text, stacklevel=2)
                continue
            accepted[label(name, module)] = module, accelerated_class(cls)
        if entry.children:
            containers.append((module, entry.children(module)))
    if fast_dropout:
        _warn_of_other_dropouts(root, [child for _, children in containers for child in children])
    # Only now, because a warning may be set to raise.
    for text, (module, cls) in accepted.items():
        module.__class__ = cls
        _log.info("accelerated %s", text)
    for module, _ in containers:
        setattr(module, FAST_DROPOUT, fast_dropout)
    if not accepted:
        _log.info("found nothing more to accelerate in %s", type(model).__name__)
    return model


def _has_a_run(children: Iterable[nn.Module], fast_dropout: bool) -> bool:
    """Whether a chain could form. Other containers are spared the cost of looking at each call."""
    modules = flattened(children, fast_dropout)
    known = [is_known(module) or _has_a_reader(type(module)) for module in modules]
    has_dropout = fast_dropout and any(type(module) is nn.Dropout for module in modules)
    return has_dropout or any(map(all, itertools.pairwise(known)))


def _has_a_reader(cls: type) -> bool:
    found = foreign_class(cls)
    return found is not None and found[1].reader is not None


def _is_no_mere_sequence(module: nn.Module, entry: Foreign) -> bool:
    """Torch's quantization looks up its own kinds of `nn.Sequential` by their exact class."""
    is_special = type(module) is not nn.Sequential and type(module).__module__.startswith("torch.")
    return is_special or _obstacle(module, nn.Sequential, entry) is not None


def _warn_of_other_dropouts(root: nn.Module, children: list[nn.Module]) -> None:
    reached = set(children)
    missed = [
        label(name, module)
        for name, module in root.named_modules()
        if isinstance(module, nn.Dropout)
        and module.p
        and not (module in reached and is_known(module))
    ]
    if missed:
        more = f" and {len(missed) - 3} more" if len(missed) > 3 else ""
        warnings.warn(
            f"fast_dropout does not reach {', '.join(missed[:3])}{more}: it takes only a plain "
            "nn.Dropout that is called as part of an nn.Sequential",
            stacklevel=3,
        )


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
                if entry.reader and (as_a_chain := _as_a_chain(faster, x)) is not None:
                    torch.testing.assert_close(as_a_chain, original(x))
    except Exception as error:
        return f"this version of {base.__name__} does not compute what linstack expects ({error})"
    return None


def _as_a_chain(layer: nn.Module, x: Tensor) -> Tensor | None:
    """What a chain takes the layer to compute, unless it would leave this input to the layer."""
    reading = read(layer)
    if reading is None:
        return None
    steps, tensors = reading
    chain = longest_chain([steps], x, tensors)[1]
    return None if chain is None else plain(chain, x, tensors)
