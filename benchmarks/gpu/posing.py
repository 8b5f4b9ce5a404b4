"""Stand-ins for a GPU, so that its paths can run where there is none."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from linstack._backends import cards
from linstack._backends.cards import Card
from linstack._backends.gpu import health

from ..extensions import planned_anew

# One card of each architecture, with the most shared memory that a program can get on it.
CARDS = {
    75: (Card(16 << 30, (7, 5)), 64 << 10),  # T4
    80: (Card(40 << 30, (8, 0)), 163 << 10),  # A100
    86: (Card(24 << 30, (8, 6)), 99 << 10),  # RTX 3090
    89: (Card(24 << 30, (8, 9)), 99 << 10),  # L4
    90: (Card(80 << 30, (9, 0)), 227 << 10),  # H100
    100: (Card(180 << 30, (10, 0)), 227 << 10),  # B200
    120: (Card(32 << 30, (12, 0)), 99 << 10),  # RTX 5090
}
H100 = CARDS[90][0]
PRECISIONS = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}


@contextlib.contextmanager
def in_precision(name: str) -> Iterator[torch.dtype]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
    try:
        yield PRECISIONS[name]
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@contextlib.contextmanager
def described_as(card: Card, kind: str) -> Iterator[None]:
    """Give linstack this description of the devices of one kind."""
    describe = mock.patch.object(cards, "described", side_effect=lambda d: {kind: card}.get(d.type))
    with describe, mock.patch.object(health, "failures", []), planned_anew():
        yield


@contextlib.contextmanager
def posing_as(card: Card, kind: str = "cpu") -> Iterator[None]:
    """Make linstack take devices of this kind for the card.

    Tensors on "cpu" have real values. Those on "meta" have none, and so can be of any size.
    """
    importlib.import_module("torch._dynamo")  # It notes the attributes of a tensor as it loads.
    answers = {"is_cpu": lambda t: False}
    if kind == "meta":
        answers = {"is_cuda": lambda t: t.device.type == "meta", "is_meta": lambda t: False}
    with contextlib.ExitStack() as stack:
        patches = [
            mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
            *(mock.patch.object(torch.Tensor, name, property(f)) for name, f in answers.items()),
        ]
        for context in (*patches, described_as(card, kind)):
            stack.enter_context(context)
        yield


# It gets the compiled kernel, and all that Triton's launcher would get.
OnLaunch = Callable[[Any, tuple[Any, ...]], object]


@contextlib.contextmanager
def absent_driver(architecture: int, on_launch: OnLaunch, compiles: bool) -> Iterator[None]:
    """Triton runs as usual up to the call into CUDA. Unless it `compiles`, it skips that too."""
    import triton
    from triton.backends.compiler import GPUTarget

    def launch(binary: Any, *arguments: object) -> None:
        # Triton keeps the binary after this block, so it must not hold on to our `on_launch`.
        triton.runtime.driver._active.on_launch(binary, arguments)

    def skip_compiling(kernel: Any, key: str, _: object, device: int, *__: object) -> Any:
        binary = SimpleNamespace(name=kernel.fn.__name__, function=None, packed_metadata=None)
        binary.launch_metadata = lambda *_: None
        binary.run = functools.partial(launch, binary)
        return kernel.device_caches[device][0].setdefault(key, binary)

    def load(binary: Any) -> None:
        binary._run = functools.partial(launch, binary)

    driver = SimpleNamespace(
        # Triton keeps its kernels by device, so each architecture and mode gets another number.
        get_current_device=lambda: 2 * architecture + compiles,
        on_launch=on_launch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(health, "absence", return_value=None),
        mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", load)
        if compiles
        else mock.patch.object(triton.JITFunction, "_do_compile", skip_compiling),
    ):
        yield
