"""Turn a trained classifier into the fastest cascade that keeps its accuracy."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import NEVER
from occamnets._common.display import with_progress
from occamnets._common.inputs import Column, check_batches, read_classes
from occamnets._common.probe import check_single_label, placement
from occamnets.backends.batch import Batch
from occamnets.backends.runner import Options
from occamnets.model.net import OccamNet
from occamnets.risk.control import DEFAULT_CONFIDENCE, RiskController, RiskTarget, sources_to_fit
from occamnets.serve.audit import check_share
from occamnets.serve.passes import Pass, unwrapped
from occamnets.serve.results import Report
from occamnets.serve.routers import Cascade, Router
from occamnets.tune.candidates import Candidates
from occamnets.tune.evidence import Evidence, with_step_prices
from occamnets.tune.groups import Grouping, coverage, too_small_note
from occamnets.tune.observations import checksums, observe
from occamnets.tune.sample import read_sample, teaching_images
from occamnets.tune.sources import Sources, drawn_once
from occamnets.tune.space import Space
from occamnets.tune.teacher import Teacher
from occamnets.tune.timing import describe_device, pass_costs
from occamnets.tune.unknown_classes import without_untested_exits


def speed_up(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    max_accuracy_drop: float | None = None,
    min_agreement: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    groups: Column | None = None,
    max_group_drop: float | None = None,
    sources: Column | None = None,
    classes: Sequence[str] | None = None,
    batch_size: int | None = None,
    sizes: Sequence[int] | None = None,
    precisions: Sequence[str | torch.dtype] | None = None,
    runtimes: Sequence[str] | None = None,
    crop: bool = True,
    teach_minutes: float = 0.0,
    teach_on: Iterable[Any] | None = None,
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
    row of such passes that is shown to keep the targets. With too few images for that, it warns and
    returns the original. Run it on the machine that will serve, while idle.

    Args:
        model: any trained image classifier, or an `OccamNet`, whose exits are then tried too. It is
            left as it is.
        batches: of images or of `(images, labels)`, prepared as the model takes them. Give a
            thousand or more like those that you will serve, and that the model was not trained on.
            They are read three times. One pass of an iterator, or of a loader with random
            transforms, is kept in memory or in a temporary file.
        max_accuracy_drop: the most accuracy that may be lost on unseen images like these; 0.01 is
            one point, and is the default. Without labels, every changed answer counts as lost.
        min_agreement: such as 0.99: the share of the model's answers that must stay as they are.
        confidence: the probability that the targets hold.
        groups: each image's group, as a name or a number, or `None` where it is unknown. The
            batches must then be unshuffled. The result tells what each class loses in each group.
        max_group_drop: the accuracy that any one of those may lose or, without `groups`, any one
            class. Alone, it is also the `max_accuracy_drop`. A warning names any that has too
            few images for that to hold.
        sources: each image's source, such as its video or its patient, or `None` where it is
            unknown. The batches must then be unshuffled. The targets hold for independent
            images, so those of one source count once, as do near copies.
        classes: the name of each column of the logits, for printing.
        batch_size: that you will serve. By default, the first batch's.
        sizes: the shorter sides to try, beside the images' own. By default four, from 2/7 to 5/7.
        precisions: to try: of `int8`, `float32`, `bfloat16` and `float16`. By default the first two
            on a CPU, and 16 bits on a GPU. The original model is always the last resort.
        runtimes: to try: of `onnxruntime` and `torch`. By default ONNX Runtime on a CPU, if it is
            installed and can run the model, and otherwise torch.
        crop: let a small pass see only the centre of the image, if it then answers better.
        teach_minutes: the most time to spend on training the small passes to answer as the model
            does. It needs no labels.
        teach_on: batches of other images to teach on, such as the training images. Without them,
            30% of `batches` teach, and so test nothing.
        compile, cuda_graphs: for steps in torch, as in `EarlyExit`.
        audit: in service, check this share of the early answers against the last step.
        progress: show progress bars.
    """
    promise = RiskTarget(max_accuracy_drop, min_agreement, max_group_drop, confidence)
    space = Space(sizes, precisions, runtimes, crop)
    check_batches(batches)
    grouping, by_source = Grouping(groups, classes, batches), Sources(sources, batches)
    check_share(audit)
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if isinstance(model, Router):
        raise TypeError(f"speed_up takes the model itself, not its {type(model).__name__}.")
    model = unwrapped(model)
    check_single_label(model)
    _check_teaching(model, teach_minutes, teach_on)
    options = Options(compile, cuda_graphs).check(placement(model)[0])

    batches, sample = read_sample(drawn_once(batches), by_source, progress)
    grouping.check_images(by_source.images)
    batch_size = batch_size or sample.first_rows
    fitting = sample.images[: max(1, sources_to_fit(promise, by_source.of_images))]
    candidates = Candidates(model, fitting, batch_size)
    for labels, rows in sample.labels:  # now, and not after minutes of work
        read_classes(labels, rows, candidates.num_classes)
    grouping.check_classes(candidates.num_classes)
    too_few = promise.too_few_sources(by_source.of_images)
    notes = _warned(too_few)

    teacher = None
    if teach_minutes and not too_few:
        images = teaching_images(sample, batches, teach_on, by_source, promise)
        teacher = Teacher(candidates.modules.model, images, 60 * teach_minutes, progress)
    passes = candidates.shortlist(space, teacher, progress)
    engine = candidates.engine(passes, options)
    taught = set(checksums(teacher.used) if teacher else ())
    seen = by_source.assign(observe(engine, with_progress(batches, "Running", progress))[0], taught)
    (served,) = Batch.of(sample.images).resized(batch_size).carried
    costs = pass_costs(engine, served, progress)
    device = describe_device(engine.device, engine.options)
    del engine

    seen, untested = without_untested_exits(seen, model, [each.exit for each in passes])
    evidence = Evidence(passes, grouping.assign(seen), costs, batch_size)
    controller = RiskController(
        evidence.seen, with_step_prices(costs), promise, _floors(model, passes), len(fitting)
    )
    plain_int8 = next((j for j, each in enumerate(passes) if candidates.is_plain_int8(each)), None)
    chosen, fields = evidence.findings(controller, grouping, plain_int8)
    report = Report(
        **fields,
        left_out=candidates.left_out,
        notes=(),
        image_shape=candidates.image_shape,
        num_classes=candidates.num_classes,
        pixel_range=(float(sample.images.min()), float(sample.images.max())),
        teaching_images=len(taught),
        teaching_seconds=teacher.spent if teacher else 0.0,
        batch_size=batch_size,
        device=device,
        **coverage(seen, candidates.num_classes),
    )
    small = too_small_note(report.groups or report.classes, controller.images_for_a_part)
    notes = notes or _warned(controller.too_few)  # some may be labelled as ignored
    notes += _warned(_doubtful_labels(report), untested, controller.floors_note(), small)
    if placement(model)[0].type not in ("cpu", "cuda"):  # as on a Mac, whose CPU may well win
        notes += _warned(_beaten_by_cpu(report, candidates.cpu_int8_seconds()))
    report = replace(report, notes=tuple(notes))

    graphs = candidates.graphs(chosen)
    in_torch = [step for i, step in enumerate(chosen) if i not in graphs]
    original = None if passes[-1] in chosen else candidates.graphs(passes[-1:]).get(0)
    return Cascade(
        report,
        graphs,
        candidates.modules.model if in_torch else None,
        options,
        audit=audit,
        evidence=evidence,
        original=original,
        taught={s.size: candidates.modules.taught[s.size] for s in in_torch if s.taught},
    )


def _check_teaching(model: nn.Module, minutes: float, teach_on: Iterable[Any] | None) -> None:
    if not (isinstance(minutes, int | float) and 0 <= minutes < math.inf):
        raise ValueError(f"teach_minutes is a number of minutes, 0 or more, not {minutes!r}.")
    if teach_on is not None:
        check_batches(teach_on)
        if not minutes:
            raise ValueError("teach_on needs a time to teach for. Add teach_minutes=10, say.")
    if minutes and isinstance(model, OccamNet):
        raise ValueError(
            "An OccamNet is not taught at other sizes, which could undo what it learned to ignore. "
            "Leave out teach_minutes; occamnets.distill teaches its exits."
        )


def _warned(*notes: str | None) -> list[str]:
    for note in filter(None, notes):
        warnings.warn(note, stacklevel=3)
    return list(filter(None, notes))


def _floors(model: nn.Module, passes: Sequence[Pass]) -> Tensor:
    """A pass is shut if it ends at an exit that `refit` held back."""
    floors = model.threshold_floors.tolist() if isinstance(model, OccamNet) else []
    shut = [each.exit is not None and floors[each.exit] > 0 for each in passes]
    return NEVER * torch.tensor(shut, dtype=torch.float32, device="cpu")


def _beaten_by_cpu(report: Report, int8_seconds: float | None) -> str | None:
    if int8_seconds is None or int8_seconds >= report.cascade.seconds:
        return None
    return (
        f"Plain int8 on the CPU takes {1e3 * int8_seconds:.2f} ms for an image, and this cascade "
        f"{1e3 * report.cascade.seconds:.2f}. Run speed_up on model.cpu(), or with --device cpu."
    )


def _doubtful_labels(report: Report) -> str | None:
    accuracy = report.original.accuracy
    if accuracy is None or report.max_accuracy_drop is None:
        return None
    if accuracy >= min(0.5, 0.2 + 1 / report.num_classes):
        return None
    return (
        f"The model is right on only {accuracy:.1%} of the images, so there is little accuracy to "
        "keep. Check that they are resized and normalised as in training. If the labels are not "
        "numbered as its classes are, give the images alone."
    )
