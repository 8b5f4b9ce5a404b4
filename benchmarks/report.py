"""Results as Markdown."""

from collections.abc import Iterable, Sequence

from .candidate import COMPILED, FASTEST, OURS, Table, Target
from .results import Row, geometric_mean, reached
from .timing import MODES


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    cells = [header, *lines]
    widths = [max(len(line[at]) for line in cells) for at in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _pair(values: Iterable[float | None]) -> str:
    return " / ".join(map(_figure, values))


def _shape(row: Row) -> str:
    return ", ".join(map(str, row.shape))


def _speeds(table: Table, rows: list[Row]) -> str:
    original = table.columns[0]
    variants = [name for name in rows[0].figures["forward"] if name.startswith(f"{OURS} ")]
    columns = [(peer, peer, OURS) for peer in (*table.columns, FASTEST)]
    columns += [
        ("eager over compiled", OURS, name)
        if name == COMPILED
        else (f"{name.removeprefix(OURS + ' ')} vs {original}", original, name)
        for name in variants
    ]
    weighed = [OURS, COMPILED] if COMPILED in rows[0].figures["memory"] else [OURS]
    header = [
        table.axes,
        "ms",
        "GFLOP/s",
        *(title for title, _, _ in columns),
        f"MiB, {' / '.join(['ours', 'compiled'][: len(weighed)])} / {original}",
    ]
    lines = [
        [
            _shape(row),
            " / ".join(f"{row.figures[mode][OURS] * 1e3:.3g}" for mode in MODES),
            " / ".join(f"{row.gigaflops(mode):.0f}" if row.flops else "-" for mode in MODES),
            *(_pair(row.ratio(peer, mode, ours) for mode in MODES) for _, peer, ours in columns),
            _pair(row.figures["memory"].get(name) for name in (*weighed, original)),
        ]
        for row in rows
    ]
    means = [
        _pair(geometric_mean([row.ratio(peer, mode, ours) for row in rows]) for mode in MODES)
        for _, peer, ours in columns
    ]
    return markdown(header, [*lines, ["geometric mean", "", "", *means, ""]])


def _growth(table: Table, rows: list[Row]) -> str:
    def grown(row: Row, mode: str) -> str:
        now, first = (each.figures[mode].get(OURS) for each in (row, rows[0]))
        return _figure(now / first if now and first else None)

    modes = [*MODES, "memory"]
    header = [table.axes, *(f"{mode}, times the first" for mode in modes)]
    return markdown(header, ([_shape(row), *(grown(row, mode) for mode in modes)] for row in rows))


def _targets(targets: Sequence[Target], rows: list[Row]) -> str:
    lines = []
    for target in targets:
        value = reached(target, rows)
        verdict = "not measured" if value is None else "met" if value >= target.goal else "MISSED"
        scope = "worst shape" if target.every_shape else "geometric mean"
        against = target.peer + (f" ({target.remark})" if target.remark else "")
        lines.append([against, target.mode, scope, _figure(target.goal), _figure(value), verdict])
    return markdown(["against", "mode", "as", "target", "measured", ""], lines)


def section(table: Table, rows: list[Row], targets: Sequence[Target]) -> str:
    parts = [f"### {table.name}", (_growth if table.scaling else _speeds)(table, rows)]
    if targets:
        parts.append(_targets(targets, rows))
    return "\n\n".join(parts) + "\n"
