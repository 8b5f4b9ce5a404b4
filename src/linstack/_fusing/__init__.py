"""From a run of torch's layers to one chain."""
