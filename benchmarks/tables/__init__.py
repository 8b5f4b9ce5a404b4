"""What each table compares, and on which shapes. `suites.py` lists them all."""
