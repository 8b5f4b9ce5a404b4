"""Prints what linstack and its peers would ask of a GPU. It needs none."""

import argparse
import dataclasses
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import report, timing
from ..candidate import OURS, Shape
from ..suites import TABLES
from . import jobs, resources
from .counting import Counts, counting_on
from .posing import CARDS, PRECISIONS, in_precision

# Each table, and its hand-written peer.
PEERS = {
    "dense": "baddbmm",
    "rank-1": "TabM",
    "routed": "original",
    "logsumexp-shared": "eager",
    "logsumexp-per-stack": "eager",
    "sum-per-stack": "eager",
    "mean-shared": "eager",
    "some-stacks": "by hand",
    "some-outputs": "by hand",
    "stack-a-sequence": "by hand",
    "member-a-sequence": "by hand",
    "tabm": "plain",
    "critics-droq": "baddbmm",
}
_MORE_PEERS = {"drvi": "plain", "drvi-per-split": "plain"}  # These need scvi-tools.
TRITON = f"{OURS} triton"


class Line(NamedTuple):
    shape: Shape
    counts: dict[tuple[str, str], Counts]  # The key is the candidate and the mode.


def of_table(
    name: str, architecture: int, precision: str, times: int = 1, with_triton: bool = True
) -> Iterator[Line]:
    table, peer = TABLES[name], (PEERS | _MORE_PEERS)[name]
    with counting_on(architecture) as counter, in_precision(precision) as dtype:
        for rows, *rest in table.shapes:
            shape = rows * times, *rest
            case = table.build(shape, {"device": torch.device("meta"), "dtype": dtype})
            candidates = {who: case.candidate(who) for who in (OURS, peer)}
            if with_triton and architecture >= 80:
                candidates[TRITON] = dataclasses.replace(candidates[OURS], backend="triton")
            pairs = [(who, mode) for who in candidates for mode in timing.MODES]
            yield Line(
                shape, {(who, mode): counter.of(candidates[who], mode) for who, mode in pairs}
            )


def _cells(line: Line, who: str) -> list[str]:
    both = [line.counts[who, mode] for mode in timing.MODES]
    figures = [(c.launches, c.host_reads, c.python_calls, round(c.bytes / 1e6, 1)) for c in both]
    return [
        ", ".join(map(str, line.shape)),
        who,
        *(f"{a} / {b}" for a, b in zip(*figures, strict=True)),
    ]


def _print_counts(options: argparse.Namespace, precision: str) -> None:
    for name in options.tables or PEERS:
        lines = list(of_table(name, options.card, precision, options.rows))
        header = [TABLES[name].axes, "", "launches", "host reads", "Python calls", "MB"]
        cells = [
            _cells(line, who) for line in lines for who, mode in line.counts if mode == "train"
        ]
        print(f"### {name}, {precision}\n\n{report.markdown(header, cells)}\n", flush=True)
        for line in lines if options.operators else ():
            for (who, mode), counts in line.counts.items():
                print(line.shape, who, mode, *counts.names)


def _print_resources(architecture: int, precision: str) -> None:
    header = ["call", "kernel", "registers", "spilled bytes", "shared KiB", "tensor cores"]
    cells = []
    for name in jobs.JOBS:
        for found in resources.of_job(architecture, precision, name):
            figures = found.registers, found.spilled_bytes, found.shared_bytes >> 10
            cells.append([name, found.kernel, *map(str, figures), "yes" * found.uses_tensor_cores])
    print(f"### sm_{architecture}, {precision}\n\n{report.markdown(header, cells)}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu-counts", description=__doc__)
    add, with_kernels = parser.add_argument, [each for each in CARDS if each >= 80]
    add("tables", nargs="*", help=f"any of {', '.join(PEERS | _MORE_PEERS)}")
    add("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    add("--rows", type=int, default=1, help="multiply the rows of every shape by this")
    add("--card", type=int, choices=CARDS, default=90, help="the architecture to count on")
    add("--compile-for", type=int, nargs="*", choices=with_kernels, default=with_kernels)
    add("--operators", action="store_true", help="also list what each step launches")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(PEERS | _MORE_PEERS):
        parser.error(f"expected tables among {list(PEERS | _MORE_PEERS)}, got {sorted(unknown)}")
    os.environ.pop("TRITON_INTERPRET", None)
    print("Pairs are forward / train.\n")
    for precision in options.precision:
        _print_counts(options, precision)
    for architecture in options.compile_for:
        for precision in options.precision:
            _print_resources(architecture, precision)
