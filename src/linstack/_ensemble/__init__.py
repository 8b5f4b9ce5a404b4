"""`Ensemble`, which runs independent models in one call."""
