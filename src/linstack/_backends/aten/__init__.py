"""Torch's own operators, for any device and dtype."""
