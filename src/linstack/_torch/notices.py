"""Warnings that a process gives only once."""

import functools
import warnings


@functools.cache
def say_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)
