"""What a thread has asked of its calls: a backend by name, and notes for `explain`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class _Forced(threading.local):
    def __init__(self) -> None:
        # If this were a class attribute, Dynamo would not notice when an instance overrides it.
        self.name = "auto"


forced = _Forced()


class Note(NamedTuple):
    backend: str | None  # None means that linstack left the work to the modules' own code.
    reason: str | None = None  # This says why no faster backend ran.
    modules: tuple[nn.Module, ...] = ()  # Without any, the note is of the module in its `forward`.


class _Journal(threading.local):
    def __init__(self) -> None:
        self.notes: list[Note] | None = None


journal = _Journal()


def note(backend: str | None, reason: str | None = None, *modules: nn.Module) -> None:
    if journal.notes is not None:
        journal.notes.append(Note(backend, reason, modules))


def credit(*modules: nn.Module) -> None:
    """Say that the last note is of these modules, in whose place an op has just run or declined."""
    if journal.notes:
        journal.notes[-1] = journal.notes[-1]._replace(modules=modules)


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """For a trial, which is no part of the user's call."""
    notes, journal.notes = journal.notes, None
    try:
        yield
    finally:
        journal.notes = notes
