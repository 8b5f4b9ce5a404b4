"""How much memory a training step takes, beyond its input and parameters."""

import ctypes
import multiprocessing
import re
from pathlib import Path
from typing import Any

import torch

from .candidate import Candidate, Shape, Table
from .suites import TABLES
from .timing import step

_MIB = 1 << 20
_M_MMAP_THRESHOLD = -3


def peak_mib(table: Table, shape: Shape, name: str, like: dict[str, Any]) -> float | None:
    """The rise in peak allocated memory on a GPU, else in peak resident size in a fresh process."""
    if like["device"].type == "cuda":
        return _on_gpu(table.build(shape, like).candidate(name))
    if not Path("/proc/self/clear_refs").exists():
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "tabm", "stacked_linear", "torch._dynamo"])
    with context.Pool(1) as pool:
        return pool.apply(_in_this_process, (table.name, shape, name, like))


def _on_gpu(candidate: Candidate) -> float:
    train = step(candidate, "train")
    with candidate.context():
        train()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
    return (torch.cuda.max_memory_allocated() - before) / _MIB


def _in_this_process(table: str, shape: Shape, name: str, like: dict[str, Any]) -> float:
    # Freed tensors go back to the system, so that the step cannot hide in what warming up left.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    candidate = TABLES[table].build(shape, like).candidate(name)
    train = step(candidate, "train")
    with candidate.context():
        train()  # pages in the code, and each library's fixed workspace
        Path("/proc/self/clear_refs").write_text("5")
        before = _status_kib("VmRSS")
        result = train()
        peak = _status_kib("VmHWM")
    del result
    return (peak - before) / 1024


def _status_kib(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
