"""Many linear layers in one pass."""

from . import functional
from ._interop.accelerate import accelerate
from ._interop.subclass import _new_accelerated
from ._layers.batch_linear import BatchLinear
from ._layers.stacked_linear import StackedLinearLayer
from ._ops.selection import backends, use_backend

__all__ = [
    "BatchLinear",
    "StackedLinearLayer",
    "accelerate",
    "backends",
    "functional",
    "use_backend",
]

# Pickles name these by their module: give them the public one, so that files may move.
BatchLinear.__module__ = StackedLinearLayer.__module__ = _new_accelerated.__module__ = __name__
