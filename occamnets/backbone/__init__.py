"""Find where a model can be cut, and cut it into stages. Knows nothing of exits."""
