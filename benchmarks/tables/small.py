"""Calls of some microseconds, and calls with very many groups that have little work each."""

import functools

from ..candidate import Table, Target
from ..timing import MODES
from . import dense, rank_one, routed


def _targets(*peers: str) -> list[Target]:
    return [
        Target(peer, mode, goal, every_shape=goal < 1)
        for peer in peers
        for goal in (1.3, 0.95)
        for mode in MODES
    ]


TABLES = [
    Table(
        "small-dense",
        "rows, S, I, O",
        [
            (1, 2, 8, 8),
            (1, 2, 256, 256),
            (1, 10, 23, 256),
            (8, 4, 32, 32),
            (32, 4, 64, 128),
            (64, 2, 23, 1),
            (96, 48, 1, 64),
            (1, 2000, 3, 2),
            (1, 2000, 1, 1),
            (1, 1000, 16, 1),
            (3, 400, 5, 1),
            (8, 100, 8, 8),
        ],
        dense.build,
        ["original", "TabM"],
        targets=_targets("original", "TabM"),
        backends=False,
    ),
    Table(
        "small-rank-1",
        "rows a member, M, I, O",
        [
            (1, 4, 8, 8),
            (2, 4, 20, 30),
            (1, 4, 256, 256),
            (8, 4, 64, 64),
            (32, 4, 128, 10),
            (4, 32, 64, 1),
            (3, 500, 12, 12),
            (1, 2000, 3, 2),
        ],
        rank_one.build,
        ["original", "TabM"],
        targets=_targets("original", "TabM"),
        backends=False,
    ),
    Table(
        "small-routed",
        "rows, K, S, I, O",
        [
            (4, 2, 8, 16, 16),
            (1, 2, 8, 64, 64),
            (1, 1, 10, 256, 256),
            (32, 2, 16, 32, 32),
            (64, 2, 1000, 3, 2),
            (2, 2, 2000, 9, 65),
        ],
        functools.partial(routed.build, skewed=False),
        ["original"],
        targets=_targets("original"),
        backends=False,
    ),
]
