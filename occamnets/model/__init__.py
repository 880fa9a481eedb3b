"""The OccamNet: its exits, its routing rule, its outputs, and saving it."""
