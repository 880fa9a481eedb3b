"""Image files, the lists that name them, and the benchmark data sets."""

from occamnets.data.biased_digits import BiasedDigits, biased_mnist

__all__ = ["BiasedDigits", "biased_mnist"]
