"""Turn a trained classifier into the fastest cascade that keeps its accuracy."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from occamnets._common.batches import check_batches, cloned
from occamnets._common.labels import read_classes
from occamnets._common.progress import with_progress
from occamnets.backbone.probe import placement
from occamnets.inference.audit import check_share
from occamnets.inference.batch import Batch
from occamnets.inference.cascade import Cascade
from occamnets.inference.passes import bare_copy
from occamnets.inference.report import Report
from occamnets.inference.router import Router
from occamnets.inference.runtimes.runner import Options
from occamnets.inference.search.candidates import Candidates, Space
from occamnets.inference.search.costs import pass_costs
from occamnets.inference.search.evidence import Evidence
from occamnets.inference.search.groups import Column, Grouping, too_small_note
from occamnets.inference.search.observations import observe
from occamnets.inference.search.promise import Promise
from occamnets.inference.search.sample import (
    HELD_OUT_SHARE,
    draw_sample,
    is_held_out,
    noting_checksums,
)
from occamnets.inference.search.timing import describe_device


def speed_up(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_accuracy_drop: float | None = None,
    min_agreement: float | None = None,
    confidence: float | None = None,
    groups: Column | None = None,
    max_group_drop: float | None = None,
    classes: Sequence[str] | None = None,
    batch_size: int | None = None,
    sizes: Sequence[int] | None = None,
    precisions: Sequence[str | torch.dtype] | None = None,
    runtimes: Sequence[str] | None = None,
    crop: bool = True,
    compile: bool = False,
    cuda_graphs: bool = False,
    audit: float = 0.0,
    progress: bool = False,
) -> Cascade:
    """Let each image use only the resolution and the precision that it needs.

    ```python
    fast = occamnets.speed_up(model, loader, max_accuracy_drop=0.01)
    print(fast.report)
    logits = fast(images).logits
    ```

    It runs the model at several sizes and precisions on the model's device, and returns the fastest
    row of such passes that keeps the target. A fifth of the images is held out, to report what was
    lost. No weight is trained. Run it on the machine that will serve, while that is idle.

    Args:
        model: any trained image classifier, or an `OccamNet`, whose exits are then tried too. It is
            left as it is.
        batches: of images or of `(images, labels)`, prepared as the model takes them. Give a
            thousand or more like those that you will serve, and that the model was not trained on.
            They are read twice; an iterator is first put into a list.
        max_accuracy_drop: the accuracy that may be lost on unseen images, on average; 0.01 is one
            point, and is the default. Without labels, every changed answer counts as lost.
        min_agreement: such as 0.99: the share of the model's answers that must stay as they are.
        confidence: such as 0.95. Makes the targets hold with this probability, and not only on
            average. It costs speed, and needs more images.
        groups: each image's group, as a name or a number, or `None` where it is unknown. The
            batches must then be unshuffled. The result tells what each class loses in each group.
        max_group_drop: the accuracy that any one of those may lose. Alone, it is also the
            `max_accuracy_drop`. A warning names any that has too few images for that to hold.
        classes: the name of each column of the logits, for the table of groups.
        batch_size: that you will serve. By default, the first batch's.
        sizes: the shorter sides to try, beside the images' own. By default four, from 2/7 to 5/7.
        precisions: to try: of `int8`, `float32`, `bfloat16` and `float16`. By default the first two
            on a CPU, and 16 bits on a GPU. The original model is always the last resort.
        runtimes: to try: of `onnxruntime` and `torch`. By default ONNX Runtime on a CPU, if it is
            installed and can run the model, and otherwise torch.
        crop: let a small pass see only the centre of the image, if it then answers better.
        compile, cuda_graphs: for steps in torch, as in `EarlyExit`.
        audit: in service, check this share of the early answers against the last step.
        progress: show progress bars.
    """
    promise = Promise(max_accuracy_drop, min_agreement, confidence, max_group_drop)
    space = Space(sizes, precisions, runtimes, crop)
    check_batches(batches)
    grouping = Grouping(groups, classes, batches, max_group_drop)
    check_share(audit)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if isinstance(model, Router):
        raise TypeError(f"speed_up takes the model itself, not its {type(model).__name__}.")
    model = bare_copy(model)
    options = Options(compile, cuda_graphs).check(placement(model)[0])
    if isinstance(batches, Iterator):
        batches = list(map(cloned, batches))

    sample = draw_sample(grouping.checking(with_progress(batches, "Reading", show=progress)))
    batch_size = batch_size or sample.first_rows
    candidates = Candidates(model, sample.images, batch_size)
    for labels, rows in sample.labels:  # now, and not after minutes of work
        read_classes(labels, rows, candidates.num_classes)
    grouping.check_classes(candidates.num_classes)
    notes = _warned(_too_few_images(promise, sample.total))

    passes = candidates.shortlist(space, progress)
    engine = candidates.engine(passes, options)
    keys: list[int] = []
    seen, _ = observe(engine, noting_checksums(with_progress(batches, "Running", progress), keys))
    (served,) = Batch.of(sample.images).resized(batch_size).carried
    costs = pass_costs(engine, served, progress)
    device = describe_device(engine.device, engine.options)
    del engine

    held_out = is_held_out([keys[position] for position in seen.positions.tolist()])
    evidence = Evidence(passes, grouping.assign(seen), held_out, costs, batch_size)
    plain_int8 = next((j for j, each in enumerate(passes) if candidates.is_plain_int8(each)), None)
    chosen, fields = evidence.findings(promise, grouping, plain_int8)
    report = Report(
        **fields,
        left_out=candidates.left_out,
        notes=(),
        image_shape=candidates.image_shape,
        num_classes=candidates.num_classes,
        batch_size=batch_size,
        device=device,
    )
    small = too_small_note(report.groups, promise.images_for_a_group / (1 - HELD_OUT_SHARE))
    notes += _warned(_doubtful_labels(report), small, _broken_promise(report))
    report = replace(report, notes=(*notes, *_unconfirmed(report)))

    graphs = candidates.graphs(chosen)
    in_torch = len(graphs) < len(chosen)
    return Cascade(
        report, graphs, model if in_torch else None, options, audit=audit, evidence=evidence
    )


def _warned(*notes: str | None) -> list[str]:
    for note in filter(None, notes):
        warnings.warn(note, stacklevel=3)
    return list(filter(None, notes))


def _too_few_images(promise: Promise, images: int) -> str | None:
    if promise.budget == 0:
        return "No number of images can show that nothing is lost, so the model stays as it is."
    needed = math.ceil(promise.images_needed / (1 - HELD_OUT_SHARE))
    if images - max(1, int(HELD_OUT_SHARE * images)) >= promise.images_needed:
        return None
    return (
        f"{images:,} images are too few to keep this promise with anything but the original model. "
        f"Give at least {needed:,}, and several times that to gain much, or allow a larger loss."
    )


def _doubtful_labels(report: Report) -> str | None:
    accuracy = report.original.accuracy
    if accuracy is None or report.max_accuracy_drop is None:
        return None
    if accuracy >= min(0.5, 0.2 + 1 / report.num_classes):
        return None
    return (
        f"The model is right on only {accuracy:.1%} of the images, so there is little accuracy to "
        "keep. If the labels are not numbered as its classes are, give the images alone."
    )


def _broken_promise(report: Report) -> str | None:
    if _keeps(report, hopeful=True):
        return None
    return (
        "The held-out images lost more than was promised, beyond chance. Give more images, or "
        "pass confidence=0.95."
    )


def _unconfirmed(report: Report) -> list[str]:
    if _keeps(report, hopeful=False) or _broken_promise(report):
        return []
    return [
        "The held-out images are too few to confirm the promise: their interval reaches past it. "
        "More images narrow it, and confidence=0.95 chooses with a margin."
    ]


def _keeps(report: Report, hopeful: bool) -> bool:
    """Whether the promise is kept at the better end of every interval, or else at the worse."""
    end = 0 if hopeful else 1
    drop = 1.0 if report.max_accuracy_drop is None else report.max_accuracy_drop
    group_drop = 1.0 if report.max_group_drop is None else report.max_group_drop
    intervals = [each.loss_interval for each in report.groups if not each.too_small]
    return (
        report.loss_interval[end] <= drop
        and report.agreement_interval[1 - end] >= (report.min_agreement or 0.0)
        and all(interval[end] <= group_drop for interval in intervals if interval)
    )
