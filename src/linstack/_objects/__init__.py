"""Walks, copies, watches and restores the Python objects that a model holds."""
