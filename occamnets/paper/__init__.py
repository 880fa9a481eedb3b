"""What the papers' experiments need: BYOL, the demo, and writing Biased MNISTv2."""
