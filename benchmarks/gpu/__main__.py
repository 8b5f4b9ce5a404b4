"""Checks and times linstack on a GPU in ten minutes, and appends a JSON line for each result."""

import argparse
import contextlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from . import checks, preparing, speeds
from .posing import PRECISIONS
from .rig import Item, Rig, rehearsing

# Each stage has this many seconds, and whatever the earlier ones left over.
STAGES: dict[str, tuple[Callable[[Rig], Iterator[Item]], float]] = {
    "constants": (preparing.constants, 15),
    "compiling": (preparing.compiling, 110),
    "values": (checks.values, 70),
    "graphs": (checks.graphs, 30),
    "launches": (checks.launches, 25),
    "ladder": (speeds.ladder, 170),
    "sweep": (speeds.sweep, 35),
    "models": (speeds.models, 45),
    "compiled": (checks.compiled, 55),
    "threads": (speeds.threads, 20),
}


class _Late(BaseException):
    """No `except Exception` on the way may swallow this."""


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Late

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def run_stage(name: str, items: Iterator[Item], deadline: float, file: TextIO) -> int:
    """Return how many results were wrong or raised. One of those does not stop the others."""
    lines, start = [], time.monotonic()

    def write(line: dict[str, Any]) -> None:
        lines.append(line)
        print(json.dumps({"stage": name, **line}), file=file, flush=True)

    try:
        with _until(deadline), contextlib.closing(items):
            for key, find in items:
                try:
                    write(key | find())
                except Exception:
                    write(key | {"raised": traceback.format_exc()[-1500:]})
    except _Late:
        write({"late": True})
    faults = sum("raised" in line or line.get("passed") is False for line in lines)
    remark = ", cut off by its deadline" if lines and "late" in lines[-1] else ""
    seconds = time.monotonic() - start
    print(
        f"{name}: {len(lines)} results and {faults} faults in {seconds:.0f} s{remark}", flush=True
    )
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default, all")
    add("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--rehearse", action="store_true", help="run tiny calls on the CPU and in the interpreter")
    add("--patience", type=float, default=1, help="multiply every deadline by this")
    add("--output", type=Path, default="results/gpu.jsonl")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"expected stages among {list(STAGES)}, got {sorted(unknown)}")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU. With --rehearse, the stages run on the CPU")
    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
    options.output.parent.mkdir(parents=True, exist_ok=True)

    rig, faults, deadline = Rig(options.rehearse, tuple(options.precision)), 0, time.monotonic()
    with options.output.open("a") as file, rig.either(contextlib.nullcontext, rehearsing)():
        for name, (stage, seconds) in STAGES.items():
            # Every run begins with the constants, which say what its lines are of.
            if name == "constants" or name in (options.stages or STAGES):
                deadline += seconds * options.patience
                faults += run_stage(name, stage(rig), deadline, file)
    print(f"For a report: python -m benchmarks.gpu.summary {options.output}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
