"""What happens when an accelerated module has to leave a call to its own code."""

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._backends.selection import TRACED
from .._op.context import forced, note
from .._torch.notices import say_once


def leave_to_its_own_code(module: nn.Module, reason: str, is_a_container: bool) -> None:
    """A container's layers still run one by one, so it is they that answer to a forced backend."""
    name = type(module).__name__
    if forced.name != "auto" and reason != TRACED and not is_a_container:
        raise RuntimeError(
            f"the {forced.name} backend cannot run this call of {name}: {reason}. Without "
            "use_backend, the layer's own forward takes it"
        )
    note(None, reason)
    if not is_dynamo_compiling():
        say_once(f"linstack leaves a call of {name} to its own forward: {reason}", False)
