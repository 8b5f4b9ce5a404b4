"""Every table, by name."""

from . import (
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
STEPS = [*steps.TABM, *critics.TABLES, *steps.SINGLE]
TABLES = {
    table.name: table
    for table in LAYERS + STEPS + any_model.TABLES + models.TABLES + mixed.TABLES + experts.TABLES
}
