"""The stages that time calls: along a ladder of sizes, over other tiles, and in whole models."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from .. import timing
from ..candidate import OURS, Candidate, Shape
from ..extensions import planned_anew
from ..suites import TABLES
from .posing import in_precision
from .rig import Item, Rig, captured

_BACKENDS = ("auto", "aten", "triton")


class Timed(NamedTuple):
    table: str
    shape: Shape
    precision: str
    # Another tile for one of the kernels, as its name and the fields of `Tile`.
    tile: tuple[str, tuple[int, ...]] | None = None


class _Ladder(NamedTuple):
    peers: tuple[str, ...]
    shapes: tuple[Shape, ...]
    rehearsed: Shape


_HEADS = (128, 32, 128, 2000), (128, 32, 128, 37000)
LADDERS = {
    "logsumexp-shared": _Ladder(("eager",), _HEADS, (2, 2, 16, 32)),
    "routed": _Ladder(
        ("original", "grouped_mm"),
        ((512, 2, 16, 256, 256), (256, 4, 64, 64, 64)),
        (2, 2, 2, 16, 16),
    ),
    "rank-1": _Ladder(("TabM",), ((256, 32, 128, 128), (256, 32, 512, 512)), (2, 2, 16, 16)),
    "tabm": _Ladder(("plain",), ((256, 32, 50, 512),), (2, 2, 4, 16)),
    "critics-droq": _Ladder(("baddbmm",), ((256, 10, 23, 256, 256, 1),), (2, 2, 4, 16, 1)),
    "logsumexp-per-stack": _Ladder(("eager",), _HEADS[:1], (2, 2, 16, 32)),
    "dense": _Ladder(("baddbmm",), ((256, 10, 256, 256),), (2, 2, 16, 16)),
}
_MODELS = {
    "drvi": _Ladder(("plain",), ((1024, 128, 128, 2000), (128, 32, 128, 2000)), (2, 2, 16, 32))
}
_OTHER_TILES = {
    "head": [(128, 32, 128, 8, 2), (128, 16, 128, 8, 2), (64, 64, 128, 4, 2), (64, 64, 128, 8, 3)],
    "product": [(64, 64, 32, 4, 3), (128, 128, 32, 8, 3), (128, 128, 64, 8, 3)],
    "outer_product": [(64, 64, 32, 4, 3), (128, 64, 32, 4, 3), (128, 128, 64, 8, 3)],
}


def ladder_calls(rig: Rig) -> list[Timed]:
    """The smallest and the largest rung come first, since a deadline may cut off the rest."""
    precisions = [each for each in rig.precisions if each != "float16"]
    return [
        Timed(table, (rows * times, *rest), precision)
        for times, precision in itertools.product(rig.either((1, 16, 4), (1,)), precisions)
        for table, ladder in LADDERS.items()
        for rows, *rest in rig.either(ladder.shapes, [ladder.rehearsed])
    ]


def sweep_calls(rig: Rig) -> list[Timed]:
    found = []
    for precision in (each for each in rig.precisions if each != "float16"):
        for kernel, tiles in _OTHER_TILES.items():
            table = "logsumexp-shared" if kernel == "head" else "routed"
            rows, *rest = LADDERS[table].shapes[0]
            shape = rig.either((16 * rows, *rest), LADDERS[table].rehearsed)
            chosen = [None, *((kernel, tile) for tile in rig.either(tiles, tiles[:1]))]
            found += [Timed(table, shape, precision, tile) for tile in chosen]
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def with_tile(call: Timed) -> Iterator[None]:
    from linstack._backends.triton import tiles

    others = {}
    if call.tile is not None:
        others = {key: tiles.Tile(*call.tile[1]) for key in tiles.TILES if key[0] == call.tile[0]}
    with mock.patch.dict(tiles.TILES, others), planned_anew():
        yield


def candidates_of(
    call: Timed,
    dtype: torch.dtype,
    device: str,
    backends: tuple[str, ...],
    peers: tuple[str, ...] = (),
) -> tuple[dict[str, Candidate], dict[str, str]]:
    """Those that could be built, and the error of each other one."""
    torch.manual_seed(0)
    case = TABLES[call.table].build(call.shape, {"device": torch.device(device), "dtype": dtype})
    ours = case.candidate(OURS)
    built, errors = {name: dataclasses.replace(ours, backend=name) for name in backends}, {}
    for peer in peers:
        try:
            built[peer] = case.candidate(peer)
            timing.step(built[peer], "train")()
        except (ImportError, RuntimeError) as error:  # It is not installed, or does not fit.
            built.pop(peer, None)
            errors[peer] = repr(error)[:200]
    return built, errors


def _replayed(candidate: Candidate) -> Candidate:
    with candidate.context():
        graph, _ = captured(timing.step(candidate.without_optimizer(), "train"))
    return dataclasses.replace(candidate, train=graph.replay)


def _seconds(rig: Rig, candidates: dict[str, Candidate], mode: str) -> dict[str, float]:
    budget, turns, burst = rig.either((0.03, 5, 0.003), (0, 1, 0))
    return timing.median_seconds(candidates, mode, budget, turns, burst)


def _timed(rig: Rig, call: Timed, ladder: _Ladder, in_graphs: tuple[str, ...]) -> dict[str, Any]:
    with in_precision(call.precision) as dtype:
        candidates, errors = candidates_of(call, dtype, rig.device, _BACKENDS, ladder.peers)
        found = {mode: _seconds(rig, candidates, mode) for mode in timing.MODES}
        if graphs := {name: _replayed(candidates[name]) for name in in_graphs}:
            found["graph"] = _seconds(rig, graphs, "train")
    return {**found, "absent peers": errors}


def ladder(rig: Rig) -> Iterator[Item]:
    for call in ladder_calls(rig):
        yield (
            call._asdict(),
            functools.partial(_timed, rig, call, LADDERS[call.table], _BACKENDS[1:]),
        )


def _swept(rig: Rig, call: Timed) -> dict[str, Any]:
    with with_tile(call), in_precision(call.precision) as dtype:
        candidates, _ = candidates_of(call, dtype, rig.device, ("triton",))
        return {"graph": _seconds(rig, {"triton": _replayed(candidates["triton"])}, "train")}


def sweep(rig: Rig) -> Iterator[Item]:
    for call in sweep_calls(rig):
        yield call._asdict(), functools.partial(_swept, rig, call)


def models(rig: Rig) -> Iterator[Item]:
    """TabM and the critics are on the ladder. DRVI reads values on the host, so it has no graph."""
    for table, model in _MODELS.items():
        for shape in rig.either(model.shapes, [model.rehearsed]):
            call = Timed(table, shape, "tf32")
            yield call._asdict(), functools.partial(_timed, rig, call, model, ())


def _on_threads(rig: Rig, table: str, shape: Shape, count: int) -> dict[str, Any]:
    before, call = torch.get_num_threads(), Timed(table, shape, "float32")
    torch.set_num_threads(count)
    try:
        candidates, _ = candidates_of(
            call, torch.float32, "cpu", ("cpu",), LADDERS[table].peers[:1]
        )
        return {"train": timing.median_seconds(candidates, "train", 0, rig.either(3, 1))}
    finally:
        torch.set_num_threads(before)


def threads(rig: Rig) -> Iterator[Item]:
    """How the CPU kernel scales. Machines with a GPU tend to have many cores."""
    cores = len(os.sched_getaffinity(0))
    for table in ("dense", "logsumexp-shared", "rank-1"):
        shape = rig.either(LADDERS[table].shapes[0], LADDERS[table].rehearsed)
        for count in sorted({cores, *(1 << n for n in range(int(math.log2(cores)) + 1))}):
            key = {"table": table, "shape": shape, "threads": count}
            yield key, functools.partial(_on_threads, rig, table, shape, count)
