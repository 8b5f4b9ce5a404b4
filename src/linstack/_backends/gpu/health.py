"""Whether Triton can run here, and what happens if it turns out that it cannot.

Where "auto" chose it, a Triton that cannot build or launch a kernel gives one warning, and torch's
operators take over for good. Where the user named it, the error is raised.
"""

import functools
import importlib
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from ..._op.description import Op
from ..._op.memo import forget_all
from ..._torch.notices import say_once
from ..cards import card_of
from ..layer_plan import Kernel
from ..operands import Gradients, Operands

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# This gets the first error after which "auto" has given up on Triton.
failures: list[str] = []


class LaunchError(RuntimeError):
    """Triton could not be imported, or could not build or launch a kernel."""


@functools.cache
def runs_on() -> str:
    return "interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@functools.cache
def absence() -> str | None:
    has_device = runs_on() == "interpreter" or (torch.version.cuda and torch.cuda.is_available())
    if has_device and importlib.util.find_spec("triton"):
        return None
    return "it needs Triton (pip install triton), and CUDA or TRITON_INTERPRET=1"


def capability_of(device: torch.device) -> tuple[int, int]:
    card = card_of(device)
    return (card and card.capability) or (0, 0)


def refusal_of(dtype: torch.dtype, device: torch.device) -> str | None:
    is_interpreted = runs_on() == "interpreter" and device.type in ("cpu", "cuda")
    if dtype not in DTYPES or not (is_interpreted or capability_of(device) >= (8, 0)):
        return (
            f"it expects one of {DTYPES} on a GPU of compute capability 8.0 or more, "
            f"got {dtype} on {device}"
        )
    return absence()


def kernels(module: str) -> Any:
    """The module of this name among Triton's kernels."""
    try:
        return importlib.import_module(f"..triton.{module}", __package__)
    except Exception as error:
        raise LaunchError(f"Triton cannot be imported: {error!r}") from error


def give_up(error: LaunchError, is_forced: bool) -> None:
    if is_forced:
        raise error
    if not failures:
        failures.append(str(error))
        forget_all()
        say_once(
            f"linstack runs on torch's own operators from now on. {error}. Triton needs a C "
            "compiler, Python's headers (Python.h, from a package such as python3-dev) and a "
            "folder that it may write to (TRITON_CACHE_DIR)"
        )


class OrElse:
    """A `Kernel` on Triton, or else on torch's operators."""

    def __init__(self, kernel: Kernel, fallback: Kernel) -> None:
        self._kernel, self._fallback = kernel, fallback

    def forward(self, op: Op, operands: Operands, y: Tensor) -> None:
        if not failures:
            try:
                return self._kernel.forward(op, operands, y)
            except LaunchError as error:
                give_up(error, is_forced=False)
        self._fallback.forward(op, operands, y)

    def backward(
        self, op: Op, operands: Operands, y: Tensor | None, dy: Tensor, into: Gradients
    ) -> None:
        if not failures:
            try:
                return self._kernel.backward(op, operands, y, dy, into)
            except LaunchError as error:
                give_up(error, is_forced=False)
        self._fallback.backward(op, operands, y, dy, into)
