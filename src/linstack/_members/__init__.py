"""The functions that work on the members of any ensemble."""
