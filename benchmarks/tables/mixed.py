"""Other tables again, with every candidate under autocast to bfloat16."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ..candidate import Candidate, Case, Shape, Table, Target
from . import dense, models, rank_one, steps


def _case(table: Table, shape: Shape, like: dict[str, Any]) -> Case:
    case = table.build(shape, like)

    def candidate(name: str) -> Candidate:
        return case.builders[name]().under_autocast()

    builders = {name: functools.partial(candidate, name) for name in case.builders}
    # Rounding flips ReLUs, which moves the gradients of a whole model, the plain one's too.
    tolerance = 0.1 if "plain" in builders else 0.03
    return dataclasses.replace(case, builders=builders, tolerance=tolerance)


def _under_autocast(table: Table, targets: list[Target], more: Sequence[Shape] = ()) -> Table:
    return dataclasses.replace(
        table,
        name=f"{table.name}-autocast",
        shapes=[*table.shapes, *more],
        build=functools.partial(_case, table),
        compiled=(),
        targets=targets,
    )


_OF_A_LAYER = [
    Target("original", mode, goal, every_shape=goal < 1)
    for goal in (1.3, 0.95)
    for mode in ("forward", "train")
]
TABLES = [
    _under_autocast(dense.DENSE, _OF_A_LAYER, [(4097, 5, 33, 5), (1, 2000, 3, 2)]),
    _under_autocast(rank_one.RANK_ONE, _OF_A_LAYER),
    _under_autocast(steps.TABM[0], []),
    _under_autocast(models.TABLES[0], [Target("plain", "train", 2)]),
]
