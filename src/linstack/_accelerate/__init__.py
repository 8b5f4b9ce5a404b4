"""`accelerate`, `auto_accelerate` and `explain`."""
