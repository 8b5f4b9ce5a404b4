"""Compiles the Triton kernels for a GPU that need not be there, and says what each needs of it."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import linstack
from linstack._backends.cards import Card

from . import jobs
from .posing import absent_driver, in_precision, posing_as


class Resources(NamedTuple):
    job: str
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    uses_tensor_cores: bool


def _read(job: str, binary: Any) -> Resources:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = (int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK"))
    multiplies = re.search(r"\b(mma\.sync|wgmma\.mma|tcgen05\.mma)", binary.asm["ptx"])
    return Resources(job, binary.name, registers, spilled, binary.metadata.shared, bool(multiplies))


def of_call(
    architecture: int, precision: str, name: str, call: Callable[[torch.dtype], object]
) -> list[Resources]:
    """Those of each kernel that `call` launches on meta tensors. It also fills Triton's cache."""
    binaries: dict[str, Any] = {}
    with (
        posing_as(Card(80 << 30, divmod(architecture, 10)), "meta"),
        absent_driver(
            architecture, lambda binary, _: binaries.setdefault(binary.hash, binary), compiles=True
        ),
        in_precision(precision) as dtype,
        linstack.use_backend("triton"),
    ):
        call(dtype)
    return [_read(name, binary) for binary in binaries.values()]


def of_job(architecture: int, precision: str, name: str, rows: int = 128) -> list[Resources]:
    return of_call(
        architecture,
        precision,
        name,
        lambda dtype: jobs.prepared(name, rows, dtype, "meta").train(),
    )
