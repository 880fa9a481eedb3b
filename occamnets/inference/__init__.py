"""Routed inference that skips work, and timing it."""
