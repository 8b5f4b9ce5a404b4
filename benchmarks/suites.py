"""Every table and every suite of tables, by name."""

from .tables import (
    any_model,
    compiled,
    convolution,
    critics,
    dense,
    ensembles,
    experts,
    mixed,
    models,
    rank_one,
    reduction,
    routed,
    small,
    steps,
    subsets,
    sweeps,
)

MAIN = [dense.DENSE, rank_one.RANK_ONE, routed.ROUTED, reduction.SHARED, reduction.PER_STACK]
LAYERS = [
    *MAIN,
    routed.SKEWED,
    *subsets.TABLES,
    reduction.MEAN_SHARED,
    reduction.SUM_PER_STACK,
    reduction.SUM_OF_ONE_INPUT,
    *small.TABLES,
    steps.LAYER_NORM,
    ensembles.ENSEMBLES,
    *compiled.TABLES,
    *convolution.TABLES,
    dense.ODD_WIDTHS,
    dense.DENSE_OTHER,
    rank_one.RANK_ONE_OTHER,
    dense.DENSE_SCALING,
    rank_one.RANK_ONE_SCALING,
]
# Each suite has its tables, and the seconds that they take for each candidate, shape and mode.
SUITES = {
    "layers": (LAYERS, 0.3),
    "steps": ([*steps.TABM, *critics.TABLES, *steps.SINGLE], 0.3),
    "any": ([*any_model.TABLES, sweeps.SWEEP], 2),
    "models": (models.TABLES, 2),
    "autocast": (mixed.TABLES, 1),
    "transformers": (experts.TABLES, 1),
}
TABLES = {table.name: table for tables, _ in SUITES.values() for table in tables}
SECONDS = {table.name: seconds for tables, seconds in SUITES.values() for table in tables}
