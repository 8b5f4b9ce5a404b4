"""Subclasses of foreign classes with a faster `forward`.

A module is accelerated by giving it such a class. Everything that it holds stays as it is, and
copies and replicas, which take the class along, use their own parameters.
"""

import abc
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._arguments.checks import OperandError
from .._backends.selection import TRACED
from .._op import second_order
from .._other_packages.matching import MATCH, UNACCELERATED, Match, match_of_class
from .._stored import had_fast_dropout
from .._torch.calls import is_traced, mode_of
from .._torch.modules import CALL, CHILDREN
from .._torch.patches import patched_function
from . import readers
from .containers import call_sequential
from .dropout import set_fast_dropout
from .fallbacks import leave_to_its_own_code
from .kinds import WAYS, Way
from .sequences import SEQUENTIALS, call_in_turn, obstacle_to_runs
from .torch_layers import PLAIN_IN_A_PICKLE


def is_accelerated(module: nn.Module) -> bool:
    return hasattr(type(module), UNACCELERATED)


def way_of(match: Match) -> Way:
    assert match.row.kind is not None
    return WAYS[match.row.kind]


@functools.cache
def accelerated_class(cls: Any, match: Match) -> Any:
    way = way_of(match)

    def reduce_ex(self: object, protocol: int) -> tuple[object, ...]:
        return _new_accelerated, (cls,), self.__getstate__()

    def set_state(self: object, state: Any) -> None:
        if had_fast_dropout(state):
            set_fast_dropout(state[CHILDREN].values(), True)
        cls.__setstate__(self, state)

    members = {"__reduce_ex__": reduce_ex, "__module__": __name__, UNACCELERATED: cls, MATCH: match}
    if match.row.kind == "experts":  # However a language model is saved, it must open anywhere.
        members |= PLAIN_IN_A_PICKLE
    if way.is_a_container:
        members["__setstate__"] = set_state
    if match.row.kind == "sequential":
        members["forward"] = functools.wraps(cls.forward)(_of_a_sequential(cls))
    elif way.forward is not None:
        members["forward"] = functools.wraps(cls.forward)(_guarded(cls, match, way.forward))
    if cls is nn.Sequential:
        members[CALL] = call_sequential
    faster = _quiet_subclass(cls, members)
    if way.reader is not None:
        readers.register(faster, way.reader, match.code, stands_for=nn.Module)
    if cls is nn.Sequential:
        SEQUENTIALS.append(faster)
    return faster


class _Quiet(nn.Module):
    def __init_subclass__(cls) -> None:
        """The classes behind this one in the order of bases do not hear of the subclass."""


def _quiet_subclass(cls: Any, members: dict[str, Any]) -> Any:
    """One that neither `__init_subclass__` nor a metaclass sees, since they may keep a registry."""
    new = abc.ABCMeta.__new__ if isinstance(cls, abc.ABCMeta) else type.__new__
    return new(type(cls), cls.__name__, (_Quiet, cls), members)


def _of_a_sequential(cls: Any) -> Callable[..., Any]:
    """An `nn.Sequential` takes and gives anything, and its calls are the shortest of all."""
    original = None if patched_function(nn.Sequential) else cls.forward

    def forward(self: nn.Module, input: object) -> object:
        if cls.forward is original:
            return call_in_turn(self.__dict__[CHILDREN].values(), input)
        return cls.forward(self, input)

    return forward


def _guarded(cls: Any, match: Match, faster: Callable[..., Any]) -> Callable[..., Any]:
    code, is_a_container = match.code, way_of(match).is_a_container
    signature = inspect.getfullargspec(inspect.unwrap(cls.forward))
    names = frozenset(signature.args[1:] + signature.kwonlyargs)
    most = sys.maxsize if signature.varargs else len(signature.args) - 1
    first, takes_any_name = signature.args[1], signature.varkw is not None

    def obstacle(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        x = args[0] if args else kwargs.get(first)
        if len(args) > most or (kwargs and not takes_any_name and not names.issuperset(kwargs)):
            return "it got an argument that linstack does not know"
        if not isinstance(x, Tensor):
            return "its input is no tensor"
        if name := code.replaced_function() or code.own_method_of(module):
            return f"its {name} was replaced after it had been accelerated"
        if name := patched_function(nn.Module):
            return f"torch's {name} was replaced"
        if is_a_container:
            return obstacle_to_runs(x)
        if is_traced():
            return None if mode_of() == "compiled" else TRACED
        return second_order.REASON if second_order.is_expected(module, x) else None

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> object:
        reason = obstacle(self, args, kwargs)
        if reason is None:
            try:
                result = faster(self, *args, **kwargs)
            except OperandError as error:  # The original may broadcast or promote what we refuse.
                result = error.args[0]  # torch 2.11 cannot compile str(error).
            if type(result) is Tensor and not (is_a_container or is_dynamo_compiling()):
                return second_order.follow(result, self)
            if type(result) is not str:
                return result
            reason = result
        leave_to_its_own_code(self, reason, is_a_container)
        return cls.forward(self, *args, **kwargs)

    return forward


def _new_accelerated(cls: Any) -> object:
    """Pickles call this, as `linstack._new_accelerated`. The class may have changed since."""
    match = match_of_class(cls)
    if match is not None and match.obstacle is None:
        return object.__new__(accelerated_class(cls, match))
    reason = match.obstacle if match else "its code has changed"
    text = f"linstack no longer accelerates the {cls.__name__} in this copy or pickle: {reason}"
    warnings.warn(text, stacklevel=1)
    return object.__new__(cls)
