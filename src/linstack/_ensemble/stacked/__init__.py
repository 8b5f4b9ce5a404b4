"""`Ensemble(models, stacked=True)`."""
