"""The fastest arrangement of torch's own operators, for any device and dtype."""

from .linear import linear
from .reduction import prepare, reduce, reduce_backward

__all__ = ["linear", "prepare", "reduce", "reduce_backward"]
