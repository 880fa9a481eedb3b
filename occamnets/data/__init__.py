"""Image files, the lists that name them, and generated benchmark data."""
