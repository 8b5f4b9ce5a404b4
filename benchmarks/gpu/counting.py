"""Counts what one step would ask of a GPU, on meta tensors that pose as its own.

Operators, Triton launches, host reads and Python calls are exact. The launches and bytes within
one of torch's operators are estimates, from reading its CUDA code.
"""

import contextlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import timing
from ..candidate import Candidate
from .posing import CARDS, absent_driver, posing_as

# Every other operator that computes something makes one launch.
_LAUNCHES = {
    "baddbmm": 2,  # It first copies the bias into the result.
    "index_add": 2,
    "index_put": 16,  # It sorts the index, and so do the two below.
    "index_put_": 16,
    "_index_put_impl_": 16,
    "logsumexp": 9,
    "native_layer_norm_backward": 2,
    "sort": 4,
}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_ONLY_WRITE = {"zeros", "new_zeros", "zeros_like", "ones_like", "zero_", "fill_"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_", "_grouped_mm"}
_TORCH, _HERE = str(Path(torch.__file__).parent), str(Path(__file__).parent)


@dataclass
class Counts:
    launches: int = 0
    host_reads: int = 0  # A copy from the host counts too, since it also waits for the GPU.
    python_calls: int = 0
    bytes: int = 0
    names: list[str] = field(default_factory=list)  # Those of Triton's kernels start with "_".


def _bytes(*values: object) -> int:
    """An expanded dimension takes no memory."""
    tensors = [t for t in tree_leaves(values) if isinstance(t, Tensor)]
    sizes = (
        [n if step else min(n, 1) for n, step in zip(t.shape, t.stride(), strict=True)]
        for t in tensors
    )
    return sum(
        torch.Size(size).numel() * t.element_size() for size, t in zip(sizes, tensors, strict=True)
    )


def _moved(name: str, arguments: tuple[Any, ...], result: object) -> int:
    written = _bytes(result)
    if name in _ONLY_WRITE:
        return written
    if name in ("index", "index_select"):
        return 2 * written
    if name == "copy_":
        return _bytes(arguments[1]) + written
    if name == "logsumexp":  # It takes the largest, subtracts it, exponentiates in place and sums.
        return 6 * _bytes(arguments[0]) + 12 * written
    return _bytes(arguments) + written * (3 if name == "baddbmm" else 1)


def _is_counted(file: str) -> bool:
    """Torch's autograd and Python's own library serve every candidate alike."""
    if file.startswith(_TORCH):
        return file.startswith((f"{_TORCH}/nn/", f"{_TORCH}/backends/"))
    is_standard = (
        file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    )
    return not (is_standard or file.startswith(_HERE))


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._counts, self._is_busy = Counts(), False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, counts = operator.overloadpacket.__name__, self._counts
        with self._busy():
            if name == "_local_scalar_dense" and args[0].device.type == "meta":
                counts.host_reads += 1
                return True
            result = operator(*args, **(kwargs or {}))
            on_card = any(
                t.device.type == "meta" for t in tree_leaves(result) if isinstance(t, Tensor)
            )
            if name == "_to_copy" and on_card and args[0].device.type == "cpu":
                counts.host_reads += 1
            if on_card and not (
                operator.is_view or name in _FREE or torch.Tag.inplace_view in operator.tags
            ):
                self._note(name, _LAUNCHES.get(name, 1), _moved(name, args, result))
        return result

    def on_launch(self, binary: Any, arguments: tuple[Any, ...]) -> None:
        with self._busy():
            self._note(binary.name, 1, _bytes(arguments))

    def read_as_list(self, tensor: Tensor) -> Any:
        self._counts.host_reads += tensor.device.type == "meta"
        return torch._C.TensorBase.tolist(
            torch.zeros_like(tensor, device="cpu") if tensor.is_cuda else tensor
        )

    def _note(self, name: str, launches: int, moved: int) -> None:
        self._counts.launches += launches
        self._counts.bytes += moved
        self._counts.names.append(name)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """Under a dispatch mode that it knew of, linstack would run its reference."""
        with self, mock.patch.object(torch._C, "_len_torch_dispatch_stack", int):
            yield

    def of_call(self, function: Callable[[], object]) -> Counts:
        """The counts of its second call, when every plan and kernel is cached."""

        def on_event(frame: Any, event: str, _: object) -> None:
            if event == "call" and not self._is_busy and _is_counted(frame.f_code.co_filename):
                self._counts.python_calls += 1

        with self._unseen():
            function()
            self._counts = found = Counts()
            sys.setprofile(on_event)
            try:
                function()
            finally:
                sys.setprofile(None)
                self._counts = Counts()
        return found

    def of(self, candidate: Candidate, mode: str) -> Counts:
        """A step of a whole model leaves out the optimizer, which is the same for all."""
        with self._unseen():  # This calls the model, which may read a value.
            step = timing.step(candidate.without_optimizer(), mode)
        with candidate.context(), torch.set_grad_enabled(mode == "train"):
            return self.of_call(step)


def _dropout_as_on_a_gpu(x: Tensor, p: float, training: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p else x


@contextlib.contextmanager
def counting_on(architecture: int) -> Iterator[Counter]:
    counter = Counter()
    with (
        posing_as(CARDS[architecture][0], "meta"),
        absent_driver(architecture, counter.on_launch, compiles=False),
        mock.patch.object(Tensor, "tolist", lambda t: counter.read_as_list(t), create=True),
        mock.patch.object(torch._VF, "dropout", _dropout_as_on_a_gpu, create=True),
    ):
        yield counter
