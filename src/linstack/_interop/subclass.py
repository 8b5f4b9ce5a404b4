"""Subclasses of foreign classes with a faster `forward`.

A module is accelerated by giving it such a class. Everything that it holds stays as it is, and
copies and replicas, which take the class along, use their own parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._arguments.checks import OperandError
from .._ensemble.unstack import UNACCELERATED
from .._torch.calls import any_autocast_enabled, is_watched, mode_of
from . import readers
from .containers import call_sequential
from .sequences import FAST_DROPOUT, SEQUENTIALS
from .table import Foreign, foreign_class


def is_accelerated(cls: type[nn.Module]) -> bool:
    return hasattr(cls.forward, "foreign")


@functools.cache
def accelerated_class(cls: Any) -> Any:
    found = foreign_class(cls)
    if found is None:
        return cls
    _, entry = found
    forward = _of_a_layer(cls, entry) if entry.children is None else _of_a_container(cls, entry)

    def reduce_ex(self: object, protocol: int) -> tuple[object, ...]:
        return _new_accelerated, (cls,), self.__getstate__()

    forward.foreign = entry  # type: ignore[attr-defined]
    members = {"forward": forward, "__reduce_ex__": reduce_ex, "__module__": __name__}
    if entry.children is not None:
        members |= {FAST_DROPOUT: False, UNACCELERATED: cls}
    if cls is nn.Sequential:
        members["_call_impl"] = call_sequential
    faster = type(cls)(cls.__name__, (cls,), members)
    if entry.reader is not None:
        readers.register(faster, entry.reader)
    if cls is nn.Sequential:
        SEQUENTIALS.append(faster)
    return faster


def _of_a_layer(cls: Any, entry: Foreign) -> Callable[..., object]:
    @functools.wraps(cls.forward)
    def forward(self: object, *args: object, **kwargs: object) -> object:
        # Under autocast the originals' dtypes are their own, and an export should see their code.
        if (not is_watched() or mode_of() == "compiled") and not any_autocast_enabled():
            try:
                result = entry.forward(self, *args, **kwargs)
                if result is not None:
                    return result
            except OperandError:
                pass  # the original may broadcast or promote what linstack refuses
        return cls.forward(self, *args, **kwargs)

    return forward


def _of_a_container(cls: Any, entry: Foreign) -> Callable[..., object]:
    @functools.wraps(cls.forward)
    def forward(self: object, *args: object, **kwargs: object) -> object:
        return entry.forward(cls.forward, self, *args, **kwargs)

    return forward


def _new_accelerated(cls: type) -> object:
    """Pickles call this, as `linstack._new_accelerated`."""
    return object.__new__(accelerated_class(cls))
