"""The experiments that `shift.py` runs."""
