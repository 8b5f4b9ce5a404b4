"""`convert` and `load_ensemble`, which give a model's layers rank-1 members."""
