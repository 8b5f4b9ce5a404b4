"""Finds the row of a module's class."""

import functools
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from .._layers.members import HasMembers
from .experts import holds_experts, obstacle_to_experts
from .fingerprints import Code, code_of
from .table import EXPERTS, KNOWN_CLASSES, SEQUENTIAL, KnownClass, MemberTensors

# An accelerated class has these two attributes: the class that it replaced, and that one's `Match`.
UNACCELERATED = "_linstack_unaccelerated"
MATCH = "_linstack_match"

_NOT_FOREIGN = {"torch", "linstack", "builtins"}
_BY_FINGERPRINT = {
    fingerprint: row for row in KNOWN_CLASSES for fingerprint in row.fingerprints.split()
}
_BY_BEGINNING = {key.partition("-")[0]: row for key, row in _BY_FINGERPRINT.items()}


class Match(NamedTuple):
    row: KnownClass
    code: Code
    package: str  # This is the package of the class that has the row's code or name.
    layout: MemberTensors | None
    obstacle: str | None = None  # This says why the class may compute something else than the row.


def match_of(module: nn.Module) -> Match | None:
    """It asks only the class, because the module may be half built."""
    cls = type(module)
    return match_of_class(cls.__bases__[0] if cls.__module__ == parametrize.__name__ else cls)


def match_of_class(cls: Any) -> Match | None:
    cls = getattr(cls, UNACCELERATED, cls)
    code, match = _examine(cls)
    if code.replaced_function():
        _examine.cache_clear()
        code, match = _examine(cls)
    return match


@functools.lru_cache(1024)
def _examine(cls: type[nn.Module]) -> tuple[Code, Match | None]:
    if issubclass(cls, nn.Sequential):
        return _as_a_sequential(cls)
    if issubclass(cls, HasMembers) or _NOT_FOREIGN.issuperset(map(_package_of, cls.__mro__)):
        return Code("", ()), None
    if holds_experts(cls):
        code = Code("", ((cls, "forward", cls.forward),))
        return code, Match(EXPERTS, code, "transformers", None, obstacle_to_experts(cls))
    code = code_of(cls, _BY_BEGINNING)
    if row := _BY_FINGERPRINT.get(code.fingerprint):
        return code, Match(row, code, _package_of(cls.forward), row.layout)
    bases = [base for base in cls.__bases__ if issubclass(base, nn.Module)]
    if inherited := next(filter(None, map(match_of_class, bases)), None):
        own = [name for _, name, f in inherited.code.methods if getattr(cls, name, None) is not f]
        obstacle = inherited.obstacle or f"it has its own {own[0] if own else '__call__'}"
        return code, inherited._replace(code=code, obstacle=obstacle)
    return code, _as_a_changed_class(cls, code)


def _as_a_sequential(cls: type[nn.Sequential]) -> tuple[Code, Match | None]:
    code = Code("", ((cls, "forward", cls.forward),))
    # Torch's quantization looks up its own kinds of `nn.Sequential` by their exact class.
    is_special = cls is not nn.Sequential and _package_of(cls) == "torch"
    is_mere = cls.forward is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__
    return code, Match(SEQUENTIAL, code, "torch", None) if is_mere and not is_special else None


def _as_a_changed_class(cls: type, code: Code) -> Match | None:
    package = _package_of(cls)
    named = [row for row in KNOWN_CLASSES if row.name == cls.__name__]
    at_home = next((row for row in named if package in row.packages), None)
    row = (
        at_home or _BY_BEGINNING.get(code.fingerprint.partition("-")[0]) or next(iter(named), None)
    )
    if row is None or (row.kind is None and at_home is None):
        return None
    obstacle = code.trouble or (
        f"its code differs from each {row.name} that linstack knows, so perhaps it does not "
        "compute what linstack expects. The manual lists the known versions"
    )
    return Match(row, code, package, at_home and at_home.layout, obstacle)


def _package_of(thing: object) -> str:
    return str(thing.__module__).partition(".")[0]
