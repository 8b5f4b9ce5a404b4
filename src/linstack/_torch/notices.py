"""Warnings and lines of the log that a process gives only once."""

import functools
import logging
import warnings

log = logging.getLogger("linstack")


@functools.lru_cache(maxsize=1024)
def say_once(text: str, is_a_warning: bool = True) -> None:
    if is_a_warning:
        warnings.warn(text, stacklevel=1)
    else:
        log.info(text)
