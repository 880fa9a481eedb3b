"""The parts of speed_up.py."""
