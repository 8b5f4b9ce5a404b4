"""The modules: their parameters, initialisation and `repr`."""
