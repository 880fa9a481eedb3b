"""Choose steps and thresholds, and measure them.

To follow one speed_up.py: sources.py finds which images are not independent, sample.py sets some
aside for fitting and teaching, candidates.py builds passes of the model (serve/passes.py),
observations.py runs them on the images, costs.py times them, controller.py chooses thresholds, and
evidence.py fills in the report.py. calibrate.py does the same for an OccamNet's exits.
"""
