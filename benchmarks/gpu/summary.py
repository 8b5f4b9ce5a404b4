"""Turns the lines of GPU runs into the manual's tables, and into the table that "auto" goes by."""

import argparse
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from linstack._backends.gpu import measured
from linstack._backends.gpu.measured import Region

from ..report import markdown
from .preparing import fingerprint
from .speeds import LADDERS

Line = dict[str, Any]
RUNS = Path(__file__).with_name("runs")
_LEAST_GAIN = 1.05  # Anything less may be noise.
_OURS = ("auto", "aten", "triton")


def read(paths: Iterable[Path]) -> list[Line]:
    """Each line, with the constants of its run as "run"."""
    lines, run = [], {}
    for path in paths:
        for line in map(json.loads, path.read_text().splitlines()):
            run = line if line["stage"] == "constants" else run
            lines.append(line | {"run": run})
    return lines


def _size(table: str, shape: list[int]) -> tuple[str, int, int, int]:
    """The kind of call, its multiply-adds, its inputs and its outputs, as `wins.py` counts them."""
    rows, groups, *widths = shape
    if table in ("tabm", "critics-droq"):
        return "run", rows * groups * max(widths) ** 2, max(widths), max(widths)
    return table, rows * groups * math.prod(widths[-2:]), *widths[-2:]


def wins(lines: list[Line]) -> dict[tuple[tuple[int, int], str, str], Region]:
    """For each kind of call, the sizes from which Triton won every time.

    A rehearsal does not count, nor does a run of other code. A precision counts only if the
    kernels' values were checked in it, and none was wrong.
    """
    lines = [
        x for x in lines if x["run"].get("code") == fingerprint() and not x["run"]["is rehearsal"]
    ]
    verdicts, outcomes = defaultdict(set), defaultdict(list)
    for line in lines:
        key = tuple(line["run"]["capability"]), line.get("precision")
        if line["stage"] in ("values", "graphs") and line.get("path") == "triton":
            verdicts[key].add(line.get("passed", False))
        elif line["stage"] == "ladder" and "train" in line and line["table"] != "dense":
            kind, *size = _size(line["table"], line["shape"])
            gain = min(line[mode]["aten"] / line[mode]["triton"] for mode in ("forward", "train"))
            outcomes[(*key, kind)].append((*size, gain >= _LEAST_GAIN))
    found = {}
    for key, sizes in sorted(outcomes.items()):
        last_loss = max((work for work, _, _, won in sizes if not won), default=0)
        if verdicts[key[:2]] == {True} and (won := [size for size in sizes if size[0] > last_loss]):
            works, inputs, outputs, _ = zip(*won, strict=True)
            found[key] = Region(min(works), min(inputs + outputs), max(inputs))
    return found


def with_wins(source: str, found: dict[Any, Region]) -> str:
    """The text of measured.py, with this table."""
    rows = "".join(f"    {key}: Region{tuple(region)},\n" for key, region in found.items())
    table = "{\n" + rows.replace("'", '"') + "}\n" if rows else "{}\n"
    return re.sub(r"(?ms)^(WINS: .*? = ).*", lambda match: match[1] + table, source)


class _Goal(NamedTuple):
    text: str
    least: float
    peer: str | None  # None stands for the fastest.
    applies: Callable[[Line], bool]


def _is_large(line: Line, table: str, *precisions: str) -> bool:
    if not line["table"].startswith(table) or line["precision"] not in precisions:
        return False
    rows, *rest = line["shape"]
    return 37000 in rest or (rows / 16, *rest) in LADDERS[line["table"]].shapes


_ALL = "float32", "tf32", "bfloat16"
_GOALS = [
    _Goal("Every shape, over the fastest peer", 0.95, None, lambda x: True),
    _Goal(
        "Large logsumexp, float32 and TF32", 2, "eager", lambda x: _is_large(x, "log", *_ALL[:2])
    ),
    _Goal("Large logsumexp, bfloat16", 3, "eager", lambda x: _is_large(x, "log", "bfloat16")),
    _Goal(
        "Large routed, over the original", 5, "original", lambda x: _is_large(x, "routed", *_ALL)
    ),
    _Goal(
        "Large routed, bfloat16", 1.1, "grouped_mm", lambda x: _is_large(x, "routed", "bfloat16")
    ),
    _Goal(
        "DRVI at 1,024 cells",
        1.8,
        "plain",
        lambda x: x["table"] == "drvi" and x["shape"][0] == 1024,
    ),
    _Goal("TabM", 1.3, "plain", lambda x: x["table"] == "tabm"),
]


def _gain(line: Line, mode: str, ours: str, peer: str | None = None) -> float | None:
    peers = [t for name, t in line[mode].items() if name == peer or not (peer or name in _OURS)]
    return min(peers) / line[mode][ours] if peers else None


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _shape(line: Line) -> str:
    return ", ".join(map(str, line["shape"]))


def _speeds(timed: list[Line]) -> str:
    header = ["table", "shape", "precision", "auto", "triton", "triton over aten, in a graph"]
    cells = [
        [
            *(line["table"], _shape(line), line["precision"]),
            *(
                " / ".join(_figure(_gain(line, mode, ours)) for mode in ("forward", "train"))
                for ours in ("auto", "triton")
            ),
            _figure(_gain(line, "graph", "triton", "aten") if "graph" in line else None),
        ]
        for line in sorted(timed, key=lambda x: (x["table"], x["precision"], x["shape"][::-1]))
    ]
    return markdown(header, cells)


def _goals(timed: list[Line]) -> str:
    def worst(goal: _Goal, ours: str) -> str:
        gains = (_gain(line, "train", ours, goal.peer) for line in timed if goal.applies(line))
        return _figure(min((gain for gain in gains if gain), default=None))

    cells = [[g.text, _figure(g.least), worst(g, "auto"), worst(g, "triton")] for g in _GOALS]
    return markdown(["training, worst shape", "target", "auto", "triton"], cells)


def _others(lines: list[Line]) -> list[str]:
    tiles = [
        [
            x["table"],
            x["precision"],
            str(x["tile"] or "the table's"),
            f"{x['graph']['triton'] * 1e6:.0f}",
        ]
        for x in lines
        if x["stage"] == "sweep" and "graph" in x
    ]
    launches = [
        [x["job"], x["path"], str(x["launches"]), str(x["counted"])]
        for x in lines
        if "counted" in x
    ]
    threads = [
        [
            x["table"],
            str(x["threads"]),
            _figure(x["train"]["cpu"] * 1e3),
            _figure(
                max(
                    (t / x["train"]["cpu"] for name, t in x["train"].items() if name != "cpu"),
                    default=None,
                )
            ),
        ]
        for x in lines
        if x["stage"] == "threads" and "train" in x
    ]
    return [
        markdown(["table", "precision", "tile", "µs in a graph"], tiles),
        markdown(["call", "path", "launches", "counted without a GPU"], launches),
        markdown(["table", "threads", "ms on the CPU kernel", "peer"], threads),
    ]


def report(lines: list[Line]) -> str:
    runs = defaultdict(list)
    for line in lines:
        run = line["run"]
        remark = " A rehearsal: its times mean nothing." if run.get("is rehearsal") else ""
        remark += " The code has changed since." * (run.get("code") != fingerprint())
        runs[f"## {run.get('card')}\n\n{run.get('versions')}.{remark}"].append(line)
    parts = []
    for title, own in runs.items():
        timed = [line for line in own if line["stage"] in ("ladder", "models") and "train" in line]
        faults = [
            line for line in own if {"raised", "late"} & set(line) or line.get("passed") is False
        ]
        parts += [title, _speeds(timed), _goals(timed), *_others(own)]
        parts += [
            f"Fault: { {name: x for name, x in line.items() if name != 'run'} }" for line in faults
        ]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.summary", description=__doc__)
    parser.add_argument(
        "files", nargs="*", type=Path, help="by default, those in benchmarks/gpu/runs"
    )
    parser.add_argument("--select", action="store_true", help='make "auto" go by these runs')
    options = parser.parse_args()
    lines = read(options.files or sorted(RUNS.glob("*.jsonl")))
    print(report(lines) or "There are no runs.")
    if options.select:
        path = Path(measured.__file__)
        path.write_text(with_wins(path.read_text(), wins(lines)))


if __name__ == "__main__":
    main()
