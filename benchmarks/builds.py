"""Times builds of the CPU kernel against the first one, on the shapes of the main tables."""

import argparse
import contextlib
import dataclasses
import math
import shlex
import statistics
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from linstack._backends import cpu

from . import timing
from .candidate import OURS, Candidate
from .extensions import load_extension, on_extension
from .suites import MAIN

_SOURCES = sorted((Path(__file__).parent.parent / "csrc").glob("*.cpp"))
_FLAGS = ["-std=c++17", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-fPIC", "-shared"]


@dataclasses.dataclass
class _OnBuild(Candidate):
    extension: cpu.Extension | None = None

    def context(self) -> contextlib.AbstractContextManager[None]:
        return on_extension(self.extension)


def _built(compiler: str, library: Path) -> cpu.Extension:
    headers = "-I" + sysconfig.get_path("include")
    subprocess.run([*shlex.split(compiler), *_FLAGS, headers, *_SOURCES, "-o", library], check=True)
    return cpu.Extension(load_extension(library), cpu.runs_on())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks builds", description=__doc__)
    parser.add_argument("compilers", nargs="+", help="commands, such as 'g++ -O3' 'clang++ -O2'")
    compilers = parser.parse_args().compilers
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        libraries = [Path(folder, f"build{at}.so") for at in range(len(compilers))]
        builds = dict(zip(compilers, pool.map(_built, compilers, libraries), strict=True))

    print("Time over the first build's: the geometric mean, and the worst shape.\n")
    print("| Table | Mode |", " | ".join(compilers[1:]), "|")
    print("|---" * (len(compilers) + 1) + "|")
    like = {"device": torch.device("cpu"), "dtype": torch.float32}
    for table in MAIN:
        times = {mode: [] for mode in timing.MODES}
        for shape in (shape for shape in table.shapes if math.prod(shape[:5]) < 3e9):
            case = table.build(shape, like)
            ours = vars(case.candidate(OURS))
            candidates = {name: _OnBuild(**ours, extension=build) for name, build in builds.items()}
            for name, candidate in candidates.items():
                timing.check(name, candidate, case)
            for mode, rows in times.items():
                rows.append(timing.median_seconds(candidates, mode, 0.1, 7))
        for mode, rows in times.items():
            ratios = [[row[name] / row[compilers[0]] for row in rows] for name in compilers[1:]]
            cells = [f"{statistics.geometric_mean(each):.2f}, {max(each):.2f}" for each in ratios]
            print(f"| {table.name} | {mode} |", " | ".join(cells), "|", flush=True)
