"""Routed inference that skips work.

To follow a batch: a router (router.py) hands it to the engine (engine.py), which takes the rows
without an answer from step to step. `EarlyExit`'s steps are a model's stages (stages.py), and a
`Cascade`'s are passes over the image (passes.py). pixels.py prepares uint8 images, and
stream.py pools the rows of many batches. runtimes/ runs a step, and export/ writes steps as ONNX.
"""
