"""Time the steps, and choose among them and their thresholds."""
