"""The ways to run an op."""
