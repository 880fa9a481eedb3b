"""The training loops, with their options and recipes, on Accelerate."""
