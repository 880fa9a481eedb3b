"""Routed inference, which skips the work that an image does not need.

A router (routers.py) lists steps, and hands each batch to the engine (engine.py), which takes the
rows without an answer from step to step. A backend runs each step.
"""
