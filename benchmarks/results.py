"""The figures of one shape, and the ratios and targets that follow from them."""

import statistics
from dataclasses import dataclass

from .candidate import FASTEST, FASTEST_OTHER, OURS, Shape, Target


@dataclass
class Row:
    shape: Shape
    flops: float
    peers: list[str]
    figures: dict[str, dict[str, float]]  # mode -> candidate -> seconds, or MiB for "memory"

    def resolve(self, peer: str, mode: str) -> str:
        if peer not in (FASTEST, FASTEST_OTHER):
            return peer
        among = [name for name in self.peers if peer == FASTEST or name != "original"]
        return min(among, key=self.figures[mode].__getitem__)

    def ratio(self, peer: str, mode: str, ours: str = OURS) -> float | None:
        """The peer's figure over ours: above 1, linstack is ahead. None if it was not measured."""
        figures = self.figures[mode]
        theirs = figures.get(self.resolve(peer, mode))
        return theirs / figures[ours] if theirs and figures.get(ours) else None

    def gigaflops(self, mode: str) -> float:
        return self.flops * (3 if mode == "train" else 1) / self.figures[mode][OURS] / 1e9


def geometric_mean(ratios: list[float | None]) -> float | None:
    measured = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(measured) if measured else None


def reached(target: Target, rows: list[Row]) -> float | None:
    ratios = [
        row.ratio(target.peer, target.mode, target.ours)
        for row in rows
        if target.applies(row.shape)
    ]
    if target.every_shape:
        return min((ratio for ratio in ratios if ratio), default=None)
    return geometric_mean(ratios)
