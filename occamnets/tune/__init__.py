"""Choose a router's steps and thresholds, and measure what they gain.

`calibrate` chooses among an OccamNet's exits, and `speed_up` among the variants of a model that
candidates.py builds. Both measure the steps on a calibration set (measure.py), and let risk/ pick
the thresholds.
"""
