"""What happens when an accelerated module has to leave a call to its own code."""

import functools
import logging

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._core import journal
from .._core.selection import WATCHED, forced

_log = logging.getLogger("linstack")


def leave_to_its_own_code(module: nn.Module, reason: str, is_a_container: bool) -> None:
    """A container's layers still run one by one, so it is they that answer to a forced backend."""
    name = type(module).__name__
    if forced.name != "auto" and reason != WATCHED and not is_a_container:
        raise RuntimeError(
            f"the {forced.name} backend cannot run this call of {name}: {reason}. Without "
            "use_backend, the layer's own forward takes it"
        )
    journal.note(None, reason)
    if not is_dynamo_compiling():
        _log_once(name, reason)


@functools.lru_cache(256)
def _log_once(name: str, reason: str) -> None:
    _log.info("linstack leaves a call of %s to its own forward: %s", name, reason)
