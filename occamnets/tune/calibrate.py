"""Set a model's thresholds for a target in accuracy or in speed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from occamnets._common.answers import first_met
from occamnets._common.display import with_progress
from occamnets._common.inputs import Column, check_batches
from occamnets._common.probe import placement
from occamnets.backends.batch import Batch
from occamnets.backends.pytorch import tuned_copy
from occamnets.backends.runner import Options
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.risk.control import DEFAULT_CONFIDENCE, RiskController, RiskTarget
from occamnets.risk.observations import Observations, fit_temperatures
from occamnets.risk.thresholds import Costs, Search
from occamnets.serve.results import CurvePoint, OperatingPoint, points
from occamnets.serve.stages import routed_engine
from occamnets.tune.groups import Grouping, coverage, too_small_note
from occamnets.tune.observations import observe
from occamnets.tune.sources import Sources, drawn_once
from occamnets.tune.timing import describe_device, stage_costs
from occamnets.tune.unknown_classes import without_untested_exits


def calibrate(
    model: OccamNet,
    batches: Iterable[Any],
    *,
    max_accuracy_drop: float | None = None,
    speedup: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    shallowest: bool = False,
    groups: Column | None = None,
    max_group_drop: float | None = None,
    sources: Column | None = None,
    classes: Sequence[str] | None = None,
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

    Exits that cost more time than they save are closed, and those that `refit` shut stay so. With
    too few images for the promise, it warns and shuts them all. A `speedup` that cannot be met
    raises ValueError, and leaves the thresholds as they were.

    Args:
        model: its weights do not change. It gets `temperatures` that calibrate the early exits'
            softmax, and notes the images' size, for `export_onnx`.
        batches: of `(images, labels)`, or of images alone, whose labels are then the last exit's
            answers. Use images that the model was not trained on.
        max_accuracy_drop: the most of the last exit's accuracy that may be lost on unseen images
            like these; 0.01 is one point, and is the default.
        speedup: or else choose the most accurate thresholds that are this many times faster than
            the equally optimised plain model. That promises no accuracy.
        confidence: the probability that the drops hold.
        shallowest: within `max_accuracy_drop`, choose the least mean depth and not the least time.
            In a model trained from scratch, shallow exits tend to be the least biased.
        groups: each image's group, as a name or a number, or `None` where it is unknown. The
            batches must then be unshuffled. The result tells what each class loses in each group.
        max_group_drop: the accuracy that any one of those may lose or, without `groups`, any one
            class. Alone, it is also the `max_accuracy_drop`. A warning names any that has too
            few images for that to hold.
        sources: each image's source, such as its video or its patient, or `None` where it is
            unknown. The batches must then be unshuffled. The drops hold for independent
            images, so those of one source count once, as do near copies.
        classes: the name of each column of the logits, for printing.
        batch_size: that you will serve. By default, the first batch's.
        compile, dtype, cuda_graphs: as you will give them to `EarlyExit`.
        progress: show progress bars.
    """
    check_occamnet(model, "calibrate")
    check_batches(batches)
    promise = RiskTarget(max_accuracy_drop, None, max_group_drop, confidence)
    _check_speedup(speedup, max_accuracy_drop, shallowest)
    grouping, by_source = Grouping(groups, classes, batches), Sources(sources, batches)
    grouping.check_classes(model.num_classes)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    options = Options(compile, cuda_graphs).check(placement(model)[0])
    tuned = tuned_copy(model, dtype)
    tuned.model.temperatures.fill_(1)  # so that an earlier calibration has no say in this one
    engine = routed_engine(tuned, range(1, len(model.exits)), options)
    batches = by_source.reading(with_progress(drawn_once(batches), "Calibrating", show=progress))
    by_step, first_batch = observe(engine, batches)
    grouping.check_images(by_source.images)
    by_step = by_source.assign(by_step)
    seen = with_exit_0(grouping.assign(by_step))
    seen, untested = without_untested_exits(seen, model, range(len(model.exits)))
    batch_size = batch_size or len(first_batch)
    (served,) = Batch.of(first_batch.to(engine.device, engine.dtype)).resized(batch_size).carried
    costs = stage_costs(tuned, options, served, progress)
    ranking = Costs.by_depth(len(model.exits)) if shallowest else costs
    controller = RiskController(seen, ranking, promise, model.threshold_floors.float().cpu())
    search = Search(seen.probability, seen.right, costs)
    if speedup is None:
        (chosen,) = points(search, controller.kept()[-1:])
    else:
        chosen = _most_accurate(points(search, controller.kept_for_groups()), speedup, controller)
    exits = first_met(seen.probability, torch.tensor(chosen.thresholds, device="cpu"))
    losses = grouping.losses(seen, exits, controller.too_small())

    too_few = controller.too_few if speedup is None else None
    if too_few and (model.thresholds[1:-1] <= 1).any():
        earlier = [round(each, 4) for each in model.thresholds.tolist()]
        too_few += f" Its thresholds were {earlier}, with no promise."
    temperatures = fit_temperatures(by_step, exits - 1)
    with torch.inference_mode(model.thresholds.is_inference()):
        model.temperatures[1:] = model.temperatures.new_tensor(temperatures)
        model.thresholds.copy_(torch.tensor(chosen.thresholds))
    model.served_shape = tuple(first_batch.shape[1:])
    floors = untested or controller.floors_note()
    small = too_small_note(losses["groups"] or losses["classes"], controller.images_for_a_part)
    for note in filter(None, (too_few or (None if floors else _slower(chosen)), floors, small)):
        warnings.warn(note, stacklevel=2)
    return OperatingPoint(
        **vars(chosen),
        curve=tuple(points(search, search.best_of(controller.path))),
        last_exit_accuracy=int(seen.right[:, -1].sum()) / len(seen.right),
        labelled=seen.labels is not None,
        images=len(seen.source_numbers.unique()),
        drop_bound=promise.max_accuracy_drop if speedup is None else None,
        confidence=confidence,
        batch_size=batch_size,
        dtype=str(engine.dtype).removeprefix("torch."),
        device=describe_device(engine.device, options),
        max_group_drop=controller.promise.max_group_drop,
        **losses,
        **coverage(seen, model.num_classes),
    )


def _check_speedup(speedup: float | None, drop: float | None, shallowest: bool) -> None:
    if speedup is None:
        return
    if drop is not None:
        raise ValueError("Give max_accuracy_drop or speedup, not both: each decides the other.")
    if shallowest:
        raise ValueError("shallowest goes with max_accuracy_drop. Leave out speedup.")
    if not speedup > 0:
        raise ValueError(f"speedup is a ratio such as 1.5, not {speedup}.")


def with_exit_0(seen: Observations) -> Observations:
    """With a column for the exit that nobody takes."""
    probability = F.pad(seen.probability, (1, 0), value=torch.nan)
    return seen._replace(probability=probability, answers=F.pad(seen.answers, (1, 0)))


def _most_accurate(
    allowed: list[CurvePoint], speedup: float, controller: RiskController
) -> CurvePoint:
    if fast_enough := [point for point in allowed if point.speedup >= speedup]:
        return max(fast_enough, key=lambda point: (point.accuracy, point.speedup))
    fastest = max(allowed, key=lambda point: point.speedup)
    within = " within max_group_drop" * (controller.promise.max_group_drop is not None)
    remedy = (
        controller.floors_note() or "Ask for less, or train with earlier exits or cheaper heads."
    )
    raise ValueError(
        f"A speed-up of {speedup:g}x is out of reach{within}. The best on this device is "
        f"{math.floor(100 * fastest.speedup) / 100:.2f}x, at an accuracy of "
        f"{fastest.accuracy:.1%}. {remedy}"
    )


def _slower(chosen: CurvePoint) -> str | None:
    if chosen.speedup >= 1:
        return None
    return (
        f"At these thresholds the model is slower than the plain one: {chosen.speedup:.3f}x. "
        "Allow a larger drop, serve larger batches, or train with a lower max head width."
    )
