"""Other builds of the CPU kernel, for the benchmark and for the tests."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

from linstack._backends import cpu
from linstack._op.memo import forget_all


def load_extension(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{path.stem}._native", path)
    return importlib.util.module_from_spec(spec)


@contextlib.contextmanager
def on_extension(extension: cpu.Extension) -> Iterator[None]:
    """Put another build, or another instruction set, behind the "cpu" backend."""
    with mock.patch.object(cpu, "EXTENSION", extension), planned_anew():
        yield


@contextlib.contextmanager
def planned_anew() -> Iterator[None]:
    """No plan crosses into or out of this block."""
    forget_all()
    try:
        yield
    finally:
        forget_all()
