"""Risk control: the statistics that choose thresholds. They take arrays, and import no model."""
