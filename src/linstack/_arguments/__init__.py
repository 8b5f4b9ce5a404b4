"""From the arguments of a layer's call to an op."""
