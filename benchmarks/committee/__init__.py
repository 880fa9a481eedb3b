"""The experiments that `lwbc.py` runs."""
