"""The machine that a run is on: a GPU, or in a rehearsal a CPU that poses as one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch

from linstack._backends.cards import card_of

from .posing import H100, posing_as

_R = TypeVar("_R")
# A stage yields these: what names a result, and the function that finds it.
Item = tuple[dict[str, Any], Callable[[], dict[str, Any]]]


@dataclass(frozen=True)
class Rig:
    is_rehearsal: bool
    precisions: tuple[str, ...]

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda"

    @property
    def architecture(self) -> int:
        major, minor = card_of(torch.device(self.device)).capability or (0, 0)
        return 10 * major + minor

    def either(self, real: _R, rehearsed: _R) -> _R:
        return rehearsed if self.is_rehearsal else real


def captured(step: Callable[[], _R]) -> tuple[torch.cuda.CUDAGraph, _R]:
    """The step as a CUDA graph, and the tensors that each replay fills."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


def peak_bytes(function: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """CUDA's functions become mocks that check their arguments and do nothing."""
    answers = {"get_device_name": "none", "memory_allocated": 0, "max_memory_allocated": 1}
    answers |= {"current_stream": mock.create_autospec(torch.cuda.Stream, instance=True)}
    names = "CUDAGraph Stream stream graph reset_peak_memory_stats set_sync_debug_mode synchronize"
    with posing_as(H100), contextlib.ExitStack() as stack:
        for name in [*names.split(), *answers]:
            stand_in = stack.enter_context(mock.patch.object(torch.cuda, name, autospec=True))
            if name in answers:
                stand_in.return_value = answers[name]
        yield
