"""The one op behind layers and chains: its description, definition and `autograd.Function`."""
