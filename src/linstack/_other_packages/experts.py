"""Knows the experts of transformers' models by the decorator that gives them a common interface.

That interface says what any implementation must compute from the module's tensors and flags.
"""

import inspect
import sys
from typing import Any

_INTERFACE = "transformers.integrations.moe"
_UNDERSTOOD_FLAGS = "is_concatenated", "is_transposed", "has_bias", "has_gate"


def holds_experts(cls: type) -> bool:
    return any(
        _is_decorated(base)
        or (base.__name__.endswith("Experts") and base.__module__.startswith("transformers."))
        for base in cls.__mro__
    )


def _is_decorated(cls: type) -> bool:
    return getattr(vars(cls).get("forward"), "__globals__", {}).get("__name__") == _INTERFACE


def obstacle_to_experts(cls: Any) -> str | None:
    base: Any = next(filter(_is_decorated, cls.__mro__), None)
    if base is None:
        return "it does not use transformers' interface for experts"
    if cls.forward is not base.forward:
        return "it has its own forward"
    if cls.__call__ is not base.__call__:
        return "it has its own __call__"
    interface = sys.modules[_INTERFACE]
    settings = {**_closure_of(base.__init__), **_closure_of(base.forward)}
    if (
        settings.get("experts_interface", interface.ALL_EXPERTS_FUNCTIONS)
        is not interface.ALL_EXPERTS_FUNCTIONS
    ):
        return "it has kernels of its own, as quantized experts do"
    for flag, default in (interface.use_experts_implementation.__kwdefaults__ or {}).items():
        if flag not in _UNDERSTOOD_FLAGS and settings.get(flag, default) != default:
            return f"linstack does not understand its {flag}={settings[flag]!r}"
    return None


def _closure_of(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)
