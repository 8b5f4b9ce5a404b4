"""What an `Ensemble` does in place of vmap's own rules."""
