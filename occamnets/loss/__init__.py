"""`OccamLoss` and its three terms."""
