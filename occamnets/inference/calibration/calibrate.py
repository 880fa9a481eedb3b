"""Set a model's thresholds for a target in accuracy or in speed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from occamnets.backbone.probe import placement
from occamnets.inference.batch import Batch
from occamnets.inference.calibration.costs import measure_costs
from occamnets.inference.calibration.guarantee import certified
from occamnets.inference.calibration.observations import observe
from occamnets.inference.calibration.result import CurvePoint, OperatingPoint
from occamnets.inference.calibration.search import Search
from occamnets.inference.engine import Options, routed_engine
from occamnets.inference.inputs import check_batches
from occamnets.inference.timing import describe_device
from occamnets.inference.tuning import tuned_copy
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.progress import with_progress


def calibrate(
    model: OccamNet,
    batches: Iterable[Any],
    *,
    max_accuracy_drop: float | None = None,
    speedup: float | None = None,
    confidence: float | None = None,
    batch_size: int | None = None,
    compile: bool = False,
    dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    progress: bool = False,
) -> OperatingPoint:
    """Set `model.thresholds` from one pass over validation data, and times on the model's device.

    ```python
    point = occamnets.calibrate(model, validation_loader, max_accuracy_drop=0.01)
    router = occamnets.EarlyExit(model)
    ```

    Exits that cost more time than they save are closed. A target that cannot be met raises
    ValueError, and leaves the thresholds as they were.

    Args:
        model: only its thresholds change.
        batches: of `(images, labels)`, or of images alone, whose labels are then the last exit's
            answers. Use images that the model was not trained on.
        max_accuracy_drop: choose the fastest thresholds that lose at most this much of the last
            exit's accuracy; 0.01 is one point. With no target at all, 0.
        speedup: or else the most accurate that are this many times faster than the equally
            optimised plain model.
        confidence: such as 0.95. Makes `max_accuracy_drop` hold with this probability on unseen
            images, provided that they are drawn as these were. It costs speed.
        batch_size: that you will serve. By default, the first batch's.
        compile, dtype, cuda_graphs: as you will give them to `EarlyExit`.
        progress: show progress bars.
    """
    check_occamnet(model, "calibrate")
    check_batches(batches)
    _check_targets(max_accuracy_drop, speedup, confidence)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    options = Options(compile, cuda_graphs).check(placement(model)[0])
    tuned = tuned_copy(model, dtype)
    engine = routed_engine(tuned, range(1, len(model.exits)), options)
    seen = observe(engine, with_progress(batches, "Calibrating", show=progress))
    batch_size = batch_size or len(seen.first_batch)
    (served,) = Batch.of(seen.first_batch).resized(batch_size).carried
    costs = measure_costs(tuned, options, served, progress)

    search, images = Search(seen.probability, seen.right, costs), len(seen.right)

    def points(thresholds: Tensor) -> list[CurvePoint]:
        columns = (column.tolist() for column in (thresholds, *search.outcomes(thresholds)))
        return [
            CurvePoint(
                tuple(each), right / images, tuple(n / images for n in left), costs.plain / seconds
            )
            for each, right, left, seconds in zip(*columns, strict=True)
        ]

    curve, drop = points(search.frontier()), max_accuracy_drop or 0.0
    last_exit_accuracy = int(seen.right[:, -1].sum()) / images
    if speedup is not None:
        chosen = _most_accurate(curve, speedup)
    elif confidence is not None:
        allowed = points(certified(seen.probability, seen.right, costs, drop, confidence))
        chosen = max(allowed, key=lambda point: point.speedup)
    else:
        chosen = [point for point in curve if point.accuracy >= last_exit_accuracy - drop - 1e-9][
            -1
        ]

    with torch.inference_mode(model.thresholds.is_inference()):
        model.thresholds.copy_(torch.tensor(chosen.thresholds))
    if chosen.speedup < 1:
        warnings.warn(
            f"At these thresholds the model is slower than the plain one: {chosen.speedup:.3f}x. "
            "Allow a larger drop, serve larger batches, or train with a lower max head width.",
            stacklevel=2,
        )
    return OperatingPoint(
        **vars(chosen),
        curve=tuple(curve),
        last_exit_accuracy=last_exit_accuracy,
        labelled=seen.labelled,
        images=images,
        drop_bound=None if confidence is None else drop,
        confidence=confidence,
        batch_size=batch_size,
        dtype=str(engine.dtype).removeprefix("torch."),
        device=describe_device(engine.device, options),
    )


def _most_accurate(curve: list[CurvePoint], speedup: float) -> CurvePoint:
    if (fastest := curve[-1]).speedup < speedup:
        raise ValueError(
            f"A speed-up of {speedup:g}x is out of reach. The best on this device is "
            f"{math.floor(100 * fastest.speedup) / 100:.2f}x, at an accuracy of "
            f"{fastest.accuracy:.1%}. Ask for less, or train with earlier exits or cheaper heads."
        )
    return next(point for point in curve if point.speedup >= speedup)


def _check_targets(drop: float | None, speedup: float | None, confidence: float | None) -> None:
    if drop is not None and speedup is not None:
        raise ValueError("Give max_accuracy_drop or speedup, not both: each decides the other.")
    if drop is not None and not 0 <= drop < 1:
        raise ValueError(
            f"max_accuracy_drop is a fraction from 0 to below 1, not {drop}: 0.01 is one point."
        )
    if speedup is not None and not speedup > 0:
        raise ValueError(f"speedup is a ratio such as 1.5, not {speedup}.")
    if confidence is not None and not (0 < confidence < 1 and drop):
        raise ValueError(
            "confidence is a probability such as 0.95, and needs a max_accuracy_drop above 0."
        )
