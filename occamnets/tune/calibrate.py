"""Set a model's thresholds for a target in accuracy or in speed."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from occamnets._common.answers import first_met
from occamnets._common.display import with_progress
from occamnets._common.inputs import Column
from occamnets._common.probe import placement
from occamnets.backends.pytorch import Options
from occamnets.backends.segments import tuned_occamnet
from occamnets.backends.step import Batch, precision_name
from occamnets.model.metadata import remember
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.model.policy import named_classes
from occamnets.risk.control import DEFAULT_CONFIDENCE, RiskController, RiskTarget
from occamnets.risk.observations import Observations, fit_temperatures
from occamnets.risk.thresholds import Costs, Search
from occamnets.serve.results import CurvePoint, OperatingPoint, points
from occamnets.serve.routers import exit_engine, exit_steps
from occamnets.tune.measure import CalibrationSet
from occamnets.tune.stage_costs import stage_costs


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
    """Set an OccamNet's exit thresholds for a target in accuracy or speed.

    ```python
    point = occamnets.calibrate(model, validation_loader, max_accuracy_drop=0.01)
    router = occamnets.EarlyExit(model)
    ```

    It runs every exit on the calibration set, and times the stages on the model's device. Risk
    control (Learn-then-Test) then picks the fastest thresholds that meet the target. An exit stays
    shut if it costs more time than it saves, or if `refit` shut it. With too few images to verify
    the target, this warns and shuts every early exit.

    Args:
        model: Its `thresholds`, `temperatures` and `served_shape` are set. Its weights do not
            change.
        batches: The calibration set, as batches of `(images, labels)` that the model was not
            trained on. With images alone, the last exit's answers are used as labels.
        max_accuracy_drop: The most of the last exit's accuracy that may be lost on unseen images.
            The default, 0.01, is one point.
        speedup: A target in speed instead: take the most accurate thresholds that are this many
            times as fast as the equally optimised plain model. This guarantees no accuracy. If it
            is out of reach, a ValueError is raised and the thresholds do not change.
        confidence: The probability that the accuracy targets hold.
        shallowest: Minimise the mean exit depth instead of the time. In a model trained from
            scratch, shallow exits tend to be the least biased.
        groups: Each image's group, as a name, a number or `None`. The result then shows what each
            class loses in each group. The batches must be unshuffled.
        max_group_drop: The most accuracy that any class may lose or, with `groups`, any class
            within any group. It is also the default for `max_accuracy_drop`. A warning names those
            that have too few images to verify it.
        sources: Each image's source, such as its video or its patient, or `None`. Risk control
            needs independent images, so those from one source count once, as near copies always do.
            The batches must be unshuffled.
        classes: The class names, for printing.
        batch_size: The batch size that you will serve. By default, the first batch's.
        compile: Time the model compiled. Give this and the next two as you will to `EarlyExit`.
        dtype: The floating-point type to run in. By default, the model's.
        cuda_graphs: Time the model as CUDA graphs.
        progress: Show progress bars.
    """
    check_occamnet(model, "calibrate")
    calibration = CalibrationSet(batches, groups, sources, classes, batch_size)
    calibration.check_classes(model.num_classes)
    target = RiskTarget(max_accuracy_drop, None, max_group_drop, confidence)
    _check_speedup(speedup, max_accuracy_drop, shallowest)
    options = Options(compile, cuda_graphs).check(placement(model)[0])

    tuned, all_exits = tuned_occamnet(model, dtype), range(len(model.exits))
    tuned.model.temperatures.fill_(1)  # so that an earlier calibration has no say in this one
    steps = exit_steps(tuned.model, model.thresholds.tolist(), all_exits[1:])
    engine = exit_engine(tuned, steps, options)
    batches = with_progress(calibration.batches, "Calibrating", show=progress)
    by_step = calibration.observe(engine, calibration.reading(batches))
    seen, untested = shut_untested_exits(with_exit_0(by_step), model, all_exits)
    first_batch = Batch.of(calibration.first_batch.to(engine.device, engine.dtype))
    (served,) = first_batch.resized(calibration.batch_size).carried
    costs = stage_costs(tuned, options, served, progress)

    ranking = Costs.by_depth(len(model.exits)) if shallowest else costs
    controller = RiskController(seen, ranking, target, model.threshold_floors.float().cpu())
    search = Search(seen.probability, seen.right, costs)
    if speedup is None:
        (chosen,) = points(search, controller.kept()[-1:])
    else:
        chosen = _most_accurate(points(search, controller.kept_for_groups()), speedup, controller)
    exits = first_met(seen.probability, torch.tensor(chosen.thresholds, device="cpu"))
    result = calibration.result(controller, exits, engine)

    too_few = controller.too_few if speedup is None else None
    if too_few and (model.thresholds[1:-1] <= 1).any():
        earlier = [round(each, 4) for each in model.thresholds.tolist()]
        too_few += f" Its thresholds were {earlier}, with no accuracy guarantee."
    temperatures = fit_temperatures(by_step, exits - 1)
    with torch.inference_mode(model.thresholds.is_inference()):
        model.temperatures[1:] = model.temperatures.new_tensor(temperatures)
        model.thresholds.copy_(torch.tensor(chosen.thresholds))
    model.served_shape = tuple(served.shape[1:])
    floors = untested or controller.floors_note()
    small = controller.too_small_note(result.groups or result.classes)
    for note in filter(None, (too_few or (None if floors else _slower(chosen)), floors, small)):
        warnings.warn(note, stacklevel=2)
    point = OperatingPoint(
        **vars(result),
        **vars(chosen),
        curve=tuple(points(search, search.best_of(controller.path))),
        last_exit_accuracy=int(seen.right[:, -1].sum()) / len(seen.right),
        labelled=seen.labels is not None,
        images=len(seen.source_numbers.unique()),
        drop_bound=target.max_accuracy_drop if speedup is None else None,
        dtype=precision_name(engine.dtype),
        exit_names=tuple(model.exit_names),
    )
    remember(model, {"calibration": {k: v for k, v in point.to_dict().items() if k != "curve"}})
    return point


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
    """Add a column for exit 0, at which no image leaves, so that column j is exit j."""
    probability = F.pad(seen.probability, (1, 0), value=torch.nan)
    return seen._replace(probability=probability, answers=F.pad(seen.answers, (1, 0)))


def shut_untested_exits(
    seen: Observations, model: OccamNet, exits: Sequence[int | None]
) -> tuple[Observations, str | None]:
    """Keep an exit shut if neither training nor the calibration images show it some class.

    Returns `seen` with NaN for the gates of such exits, and what to tell the user.

    Args:
        exits: the model's exit at which each of `seen`'s steps ends.
    """
    unknown = model.exit_policy.unknown_classes().cpu()
    unknown[:, seen.classes] = unknown[0] = unknown[-1] = False
    if not unknown.any():
        return seen, None
    is_shut = torch.tensor([j is not None and bool(unknown[j].any()) for j in exits], device="cpu")
    return seen._replace(probability=seen.probability.masked_fill(is_shut, torch.nan)), (
        f"Training seldom showed {named_classes(unknown.any(dim=0))}, and these images never do, "
        "so the exits that may not know them stay shut. Give images of every class that the model "
        "can answer, or build it with only the classes that you need."
    )


def _most_accurate(
    allowed: list[CurvePoint], speedup: float, controller: RiskController
) -> CurvePoint:
    if fast_enough := [point for point in allowed if point.speedup >= speedup]:
        return max(fast_enough, key=lambda point: (point.accuracy, point.speedup))
    fastest = max(allowed, key=lambda point: point.speedup)
    within = " within max_group_drop" * (controller.target.max_group_drop is not None)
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
