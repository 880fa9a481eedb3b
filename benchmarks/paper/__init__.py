"""The OccamNets paper's experiments, which `reproduce.py` runs."""
