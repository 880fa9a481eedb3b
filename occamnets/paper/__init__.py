"""What the papers' experiments need: their data sets, BYOL and the demo."""
