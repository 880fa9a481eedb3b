"""The OccamNet: its exits, its loss, and the rule that opens the exits."""
