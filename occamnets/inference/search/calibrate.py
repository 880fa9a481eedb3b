"""Set a model's thresholds for a target in accuracy or in speed."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from occamnets._common.batches import check_batches
from occamnets._common.progress import with_progress
from occamnets.backbone.probe import placement
from occamnets.inference.batch import Batch
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.runtimes.tuning import tuned_copy
from occamnets.inference.search.choice import Target, choose, with_exit_0
from occamnets.inference.search.costs import stage_costs
from occamnets.inference.search.groups import Column, Grouping, too_small_note
from occamnets.inference.search.observations import observe
from occamnets.inference.search.operating_point import OperatingPoint
from occamnets.inference.search.timing import describe_device
from occamnets.inference.stages import routed_engine
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.model.routing import first_met


def calibrate(
    model: OccamNet,
    batches: Iterable[Any],
    *,
    max_accuracy_drop: float | None = None,
    speedup: float | None = None,
    confidence: float | None = None,
    shallowest: bool = False,
    groups: Column | None = None,
    max_group_drop: float | None = None,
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

    Exits that cost more time than they save are closed. A target that cannot be met raises
    ValueError, and leaves the thresholds as they were.

    Args:
        model: its weights do not change. It notes the images' size, for `export_onnx`.
        batches: of `(images, labels)`, or of images alone, whose labels are then the last exit's
            answers. Use images that the model was not trained on.
        max_accuracy_drop: choose the fastest thresholds that lose at most this much of the last
            exit's accuracy; 0.01 is one point. With no target at all, 0.
        speedup: or else the most accurate that are this many times faster than the equally
            optimised plain model.
        confidence: such as 0.95. Makes `max_accuracy_drop` hold with this probability on unseen
            images, provided that they are drawn as these were. It costs speed.
        shallowest: within `max_accuracy_drop`, choose the least mean depth and not the least time.
            In a model trained from scratch, shallow exits tend to be the least biased.
        groups: each image's group, as a name or a number, or `None` where it is unknown. The
            batches must then be unshuffled. The result tells what each class loses in each group.
        max_group_drop: the accuracy that any one of those may lose. Alone, it is also the
            `max_accuracy_drop`. A warning names any that has too few images for that to hold.
        classes: the name of each column of the logits, for the table of groups.
        batch_size: that you will serve. By default, the first batch's.
        compile, dtype, cuda_graphs: as you will give them to `EarlyExit`.
        progress: show progress bars.
    """
    check_occamnet(model, "calibrate")
    check_batches(batches)
    target = Target(max_accuracy_drop, speedup, confidence, shallowest, max_group_drop)
    grouping = Grouping(groups, classes, batches, max_group_drop)
    grouping.check_classes(model.num_classes)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    options = Options(compile, cuda_graphs).check(placement(model)[0])
    tuned = tuned_copy(model, dtype)
    engine = routed_engine(tuned, range(1, len(model.exits)), options)
    batches = grouping.checking(with_progress(batches, "Calibrating", show=progress))
    seen, first_batch = observe(engine, batches)
    seen = grouping.assign(seen)
    batch_size = batch_size or len(first_batch)
    (served,) = Batch.of(first_batch.to(engine.device, engine.dtype)).resized(batch_size).carried
    costs = stage_costs(tuned, options, served, progress)
    chosen, curve = choose(*with_exit_0(seen), costs, target, seen.groups)
    exits = first_met(seen.probability, torch.tensor(chosen.thresholds[1:], device="cpu"))
    group_losses = grouping.losses(seen, seen, exits, target.images_for_a_group)

    with torch.inference_mode(model.thresholds.is_inference()):
        model.thresholds.copy_(torch.tensor(chosen.thresholds))
    model.served_shape = tuple(first_batch.shape[1:])
    if chosen.speedup < 1:
        warnings.warn(
            f"At these thresholds the model is slower than the plain one: {chosen.speedup:.3f}x. "
            "Allow a larger drop, serve larger batches, or train with a lower max head width.",
            stacklevel=2,
        )
    if note := too_small_note(group_losses, target.images_for_a_group):
        warnings.warn(note, stacklevel=2)
    return OperatingPoint(
        **vars(chosen),
        curve=tuple(curve),
        last_exit_accuracy=int(seen.right[:, -1].sum()) / len(seen.right),
        labelled=seen.labels is not None,
        images=len(seen.right),
        drop_bound=None if confidence is None else target.max_accuracy_drop,
        confidence=confidence,
        batch_size=batch_size,
        dtype=str(engine.dtype).removeprefix("torch."),
        device=describe_device(engine.device, options),
        groups=group_losses,
        max_group_drop=max_group_drop,
    )
