"""The first two stages: the machine's constants, and compiling every kernel on all its cores."""

import functools
import hashlib
import multiprocessing
import os
import timeit
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import linstack
from linstack._backends.cards import card_of

from .. import timing
from ..candidate import Candidate
from . import checks, jobs, resources, speeds
from .posing import in_precision
from .rig import Item, Rig


def fingerprint() -> str:
    """It changes with the code that the figures are of."""
    root = Path(linstack.__file__).parent / "_backends"
    files = sorted([*root.glob("triton/*.py"), *root.glob("aten/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _seconds(function: Any, x: torch.Tensor) -> float:
    return timing.median_seconds({"": Candidate(function, x, [])}, "forward", 0.05, 3)[""]


def _constants(rig: Rig) -> dict[str, Any]:
    size, card = rig.either(8192, 64), card_of(torch.device(rig.device))
    square = torch.randn(size, size, device=rig.device)
    rates = {}
    for precision in rig.precisions:
        with in_precision(precision) as dtype:
            rates[precision] = 2 * size**3 / _seconds(lambda x: x @ x, square.to(dtype))
    return {
        "card": torch.cuda.get_device_name(),
        "capability": card.capability,
        "memory": card.memory,
        "versions": {name: version(name) for name in ("torch", "triton")},
        "code": fingerprint(),
        "is rehearsal": rig.is_rehearsal,
        "cores": len(os.sched_getaffinity(0)),
        "seconds a Python call": timeit.timeit(lambda: None, number=100_000) / 100_000,
        "seconds a launch": _seconds(torch.neg, square[0, :1]),
        "bytes a second": 2 * square.nbytes / _seconds(torch.neg, square),
        "operations a second": rates,
    }


def constants(rig: Rig) -> Iterator[Item]:
    yield {}, functools.partial(_constants, rig)


def _compile(architecture: int, call: speeds.Timed | tuple[str, str]) -> dict[str, Any]:
    def train(dtype: torch.dtype) -> None:
        candidate = speeds.candidates_of(call, dtype, "meta", ("triton",))[0]["triton"]
        timing.step(candidate.without_optimizer(), "train")()

    if isinstance(call, speeds.Timed):
        with speeds.with_tile(call):
            found = resources.of_call(architecture, call.precision, call.table, train)
    else:
        found = resources.of_job(architecture, *call, checks.ROWS)
    return {"kernels": [each._asdict() for each in found]}


def compiling(rig: Rig) -> Iterator[Item]:
    """Other processes compile on meta tensors. This one finds the kernels in Triton's cache."""
    calls = [(precision, name) for precision in rig.precisions for name in jobs.JOBS]
    timed = speeds.ladder_calls(rig) + speeds.sweep_calls(rig)
    calls = rig.either([*calls, *timed], [(rig.precisions[0], "rank-1"), timed[2]])
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
        pool = multiprocessing.get_context("spawn").Pool(
            rig.either(len(os.sched_getaffinity(0)), 1)
        )
    with pool:
        pending = [pool.apply_async(_compile, (rig.architecture, call)) for call in calls]
        for call, result in zip(calls, pending, strict=True):
            yield {"call": call}, result.get
