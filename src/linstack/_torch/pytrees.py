"""The containers that users and packages have registered with torch."""

import sys
from collections.abc import Callable
from typing import Any

_NODES = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})


def is_registered(value: object) -> bool:
    return type(value) in _NODES


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    node = _NODES[type(value)]
    children, context = node.flatten_fn(value)
    return node.unflatten_fn([function(child) for child in children], context)
