"""Every table, by name."""

from . import dense, rank_one

MAIN = [dense.DENSE, rank_one.RANK_ONE]
_MORE = [
    dense.ODD_WIDTHS,
    dense.DENSE_OTHER,
    rank_one.RANK_ONE_OTHER,
    dense.DENSE_SCALING,
    rank_one.RANK_ONE_SCALING,
]
TABLES = {table.name: table for table in MAIN + _MORE}
