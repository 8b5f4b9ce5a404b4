"""Times linstack against its peers, and writes a report and a plot."""

import argparse
import dataclasses
import importlib
import math
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import machine, memory, plot, report, timing
from .candidate import COMPILED, OPERANDS, OURS, Shape, Table
from .results import Row
from .suites import LAYERS, MAIN, SECONDS, SUITES, TABLES

# The tables of these have methods and options of their own.
_PROGRAMS = {
    "fits": ".fits",
    "first-calls": ".first_calls",
    "gpu-counts": ".gpu.counts",
    "builds": ".builds",
    "random": ".worst_cases",
    "trained": ".trained",
}
_LEGEND = (
    "Pairs are forward / train. A peer's column is its time over linstack's: above 1, linstack "
    "is faster. MiB is what a training step adds to the peak."
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        help=f"suites ({', '.join(SUITES)}; by default, layers), tables ({', '.join(TABLES)}), or "
        f"one of {', '.join(_PROGRAMS)}, each with a --help of its own",
    )
    add(
        "--quick",
        action="store_true",
        help="the main tables less their largest shapes; nothing compiled, no memory",
    )
    add("--shape", action="append", help="such as 256,10,256,256, in place of a table's own")
    add("--rows", type=int, default=1, help="multiply the rows of every shape by this")
    add("--seconds", type=float, help="for each candidate, shape and mode")
    add("--no-compile", action="store_true", help="leave out all that runs under torch.compile")
    add("--no-memory", action="store_true", help="leave out the figures of memory")
    add(
        "--intel-paths",
        action="store_true",
        help="make MKL take its paths for Intel processors, as a stand-in for one (Linux only)",
    )
    add("--device", type=torch.device, default="cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--output", type=Path, help="by default in results/; the plot goes beside it")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in (*SUITES, *TABLES):
            parser.error(f"expected names among {[*SUITES, *TABLES]}, got {name!r}")
    stem = (arguments.names or ["layers"])[0] + "-intel-paths" * arguments.intel_paths
    arguments.output = arguments.output or Path("results", f"{stem}-{arguments.dtype}.md")
    return arguments


def _measure(table: Table, shape: Shape, like: dict[str, Any], options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    case = table.build(shape, like)
    candidates = {name: build() for name, build in case.builders.items()}
    if table.backends:
        for backend in ["aten", "triton"] if like["device"].type == "cuda" else ["aten"]:
            candidates[f"{OURS} {backend}"] = dataclasses.replace(candidates[OURS], backend=backend)
    if not (options.quick or options.no_compile):
        torch.compiler.reset()  # past a few shapes, Dynamo would silently stop compiling
        candidates |= {
            name: case.candidate(name) for name in (f"{each} compiled" for each in table.compiled)
        }
    for name, candidate in candidates.items():
        timing.check(name, candidate, case)

    seconds, turns = (0.1, 5) if options.quick else (SECONDS[table.name], 9)
    figures = {
        mode: timing.median_seconds(
            candidates, mode, options.seconds or seconds, turns, table.burst
        )
        for mode in timing.MODES
    }
    weighed = [] if options.quick or options.no_memory else [OURS, table.columns[0]]
    weighed += [COMPILED] if table.weighs_compiled and COMPILED in candidates else []
    figures["memory"] = {name: memory.peak_mib(table, shape, name, like) for name in weighed}
    figures["memory"][OPERANDS] = case.operand_mib
    peers = [name for name, c in candidates.items() if not (name.startswith(OURS) or c.is_floor)]
    return Row(shape, case.flops, peers, figures)


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in _PROGRAMS:
        return importlib.import_module(_PROGRAMS[sys.argv.pop(1)], __package__).main()
    options = _arguments()
    machine.rerun_if_asked(options.intel_paths)
    like = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    tables = [t for n in options.names for t in (SUITES[n][0] if n in SUITES else [TABLES[n]])]
    hardware, software = machine.describe(**like)
    parts = [f"{hardware}\n\n{software}\n\n{_LEGEND}\n"]
    print(parts[0])
    options.output.parent.mkdir(parents=True, exist_ok=True)

    results = []
    for table in tables or (MAIN if options.quick else LAYERS):
        shapes = [tuple(map(int, text.split(","))) for text in options.shape or ()] or table.shapes
        if options.quick and not options.shape:
            shapes = [shape for shape in shapes if math.prod(shape[:5]) < 3e9]
        shapes = [(rows * options.rows, *rest) for rows, *rest in shapes]
        progress = tqdm(shapes, table.name, leave=False, disable=None)
        rows = [_measure(table, shape, like, options) for shape in progress]
        targets = table.targets if options.device.type == "cpu" else ()
        targets = [target for target in targets if target.dtype in (None, like["dtype"])]
        parts.append(report.section(table, rows, targets))
        print(parts[-1], flush=True)
        options.output.write_text("\n".join(parts))
        results.append((table, rows))

    picture = options.output.with_suffix(".png")
    plot.save([each for each in results if each[0] in MAIN] or results, hardware, picture)
    print(f"Saved {options.output} and {picture}")


if __name__ == "__main__":
    main()
