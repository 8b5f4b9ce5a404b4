"""`BatchEnsemble`, which runs a model whose members share their weights."""
