"""Turn a trained classifier into the fastest cascade that meets an accuracy target."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import NEVER, first_met
from occamnets._common.copying import unwrapped
from occamnets._common.display import with_progress
from occamnets._common.inputs import ONE_CLASS, Column, check_batches, read_classes
from occamnets._common.probe import check_single_label, placement
from occamnets.backends import BACKENDS
from occamnets.backends.pytorch import Options
from occamnets.backends.step import Batch, Step, linked
from occamnets.model.metadata import as_metadata, metadata_of
from occamnets.model.net import OccamNet
from occamnets.risk.control import DEFAULT_CONFIDENCE, RiskController, RiskTarget, sources_to_fit
from occamnets.risk.observations import (
    Tally,
    at_exits,
    difference_interval,
    fit_temperatures,
    harmed_and_helped,
    share_interval,
)
from occamnets.risk.thresholds import Costs, Search, alone
from occamnets.serve.audit import check_share
from occamnets.serve.engine import Engine, needs_model
from occamnets.serve.folder import CascadeParts
from occamnets.serve.results import Report, Score
from occamnets.serve.routers import Cascade, Router
from occamnets.tune.calibrate import shut_untested_exits
from occamnets.tune.candidates import Candidates, Space
from occamnets.tune.measure import CalibrationSet, step_costs, step_times
from occamnets.tune.teacher import Teacher, teaching_images

_CURVE_POINTS = 60
_INSTANT = 1e-9  # seconds, for a step that noise made look free
# Each variant holds a copy of the weights, so it must save this share of the original's time.
_WORTH_A_STEP = 0.005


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
    """Make a trained classifier faster, with a cascade of its smaller and quantised variants.

    ```python
    fast = occamnets.speed_up(model, loader, max_accuracy_drop=0.01)
    print(fast.report)
    logits = fast(images).logits
    ```

    It builds variants of the model at several image sizes and precisions, and times them on the
    model's device. Risk control (Learn-then-Test) then picks the fastest cascade of them that meets
    the targets on the calibration set. With too few images to verify the targets, it warns and
    returns a cascade of the original model alone. Run it on the machine that will serve, while that
    is idle.

    Args:
        model: A trained image classifier, or an `OccamNet`, whose exits are then tried too. It is
            not changed.
        batches: The calibration set, as batches of images or of `(images, labels)`, prepared as the
            model takes them. Give a thousand or more images like those that you will serve, which
            the model was not trained on. They are read three times, so an iterator, or a loader
            with random transforms, is first copied to memory or to a temporary file.
        max_accuracy_drop: The most accuracy that may be lost on unseen images. The default, 0.01,
            is one point. Without labels, each changed answer counts as an error.
        min_agreement: The share of the model's answers that must not change, such as 0.99. Given
            alone, it replaces the default `max_accuracy_drop`.
        confidence: The probability that the targets hold.
        groups: Each image's group, as a name, a number or `None`. The report then shows what each
            class loses in each group. The batches must be unshuffled.
        max_group_drop: The most accuracy that any class may lose or, with `groups`, any class
            within any group. It is also the default for `max_accuracy_drop`. A warning names those
            that have too few images to verify it.
        sources: Each image's source, such as its video or its patient, or `None`. Risk control
            needs independent images, so those from one source count once, as near copies always do.
            The batches must be unshuffled.
        classes: The class names, if the model has none.
        batch_size: The batch size that you will serve. By default, the first batch's.
        sizes: The smaller image sizes to try, as shorter sides in pixels. By default four, from 2/7
            to 5/7 of the images' own.
        precisions: Which of `"int8"`, `"float32"`, `"bfloat16"` and `"float16"` to try. By default
            the first two on a CPU, and 16 bits on a GPU. The original is always a candidate too.
        runtimes: Which of `"onnxruntime"`, `"openvino"` and `"torch"` to try. By default ONNX
            Runtime on a CPU, if it is installed and can run the model, and otherwise torch.
        crop: Whether a small variant may crop to the centre of the image, if that is more accurate.
        teach_minutes: The most minutes to spend on knowledge distillation, in which a student
            learns to answer on small images as the model does on full ones. It needs no labels.
        teach_on: Batches of other images for distillation, such as the training set. Without them,
            30% of `batches` are used, and are left out of the calibration set.
        compile: Compile the steps that run in torch, as `EarlyExit` does.
        cuda_graphs: Run those steps as CUDA graphs.
        audit: The share of the early answers to check against the last step while serving.
        progress: Show progress bars.
    """
    target = RiskTarget(max_accuracy_drop, min_agreement, max_group_drop, confidence)
    space = Space(sizes, precisions, runtimes, crop)
    calibration = CalibrationSet(batches, groups, sources, classes, batch_size)
    if audit != 0:
        check_share(audit)
    if isinstance(model, Router):
        raise TypeError(f"speed_up takes the model itself, not its {type(model).__name__}.")
    check_single_label(model := unwrapped(model))
    _check_teaching(teach_minutes, teach_on)
    options = Options(compile, cuda_graphs).check(placement(model)[0])

    # Build the candidates, on images that are left out of the test.
    sample = calibration.read_sample(progress)
    fitting = sample.images[: max(1, sources_to_fit(target, calibration.sources))]
    candidates = Candidates(model, fitting, calibration.batch_size)
    wrapped = candidates.modules.occamnet
    for labels, rows in sample.labels:  # now, and not after minutes of work
        read_classes(labels, rows, candidates.num_classes)
    calibration.check_classes(candidates.num_classes)
    if teach_minutes and wrapped is not None:
        _check_can_be_taught(wrapped)
    notes, teacher = _warned(target.too_few_sources(calibration.sources)), None
    if teach_minutes and not notes:
        images = teaching_images(sample, teach_on, calibration, target)
        teacher = Teacher(candidates.modules, images, 60 * teach_minutes, progress)
    steps = candidates.shortlist(space, teacher, progress)

    # Measure them.
    (served,) = Batch.of(sample.images).resized(calibration.batch_size).carried
    engine, steps, costs = _timed(candidates, steps, options, served, progress)
    taught_on = teacher.used if teacher else ()
    batches = with_progress(calibration.batches, "Running", progress)
    seen = calibration.observe(engine, batches, without=taught_on)

    # Choose among them.
    untested, floors = None, None
    if wrapped is not None:
        seen, untested = shut_untested_exits(seen, wrapped, [step.exit for step in steps])
        floors = _floors(wrapped.threshold_floors.tolist(), steps)
    controller = RiskController(seen, with_step_prices(costs), target, floors, len(fitting))
    choice = _Choice(steps, controller, costs, calibration.batch_size)
    result = calibration.result(controller, choice.exits, engine, choice.is_original)
    del engine  # which holds every candidate in memory
    report = Report(
        **vars(result) | vars(controller.target),
        **choice.scores(candidates.is_plain_int8),
        **choice.losses(),
        steps=choice.steps(),
        left_out=candidates.left_out,
        notes=(),
        image_shape=candidates.image_shape,
        num_classes=candidates.num_classes,
        pixel_range=(float(sample.images.min()), float(sample.images.max())),
        teaching_images=len(taught_on),
        teaching_seconds=teacher.spent if teacher else 0.0,
    )
    small = controller.too_small_note(report.groups or report.classes)
    notes = notes or _warned(controller.too_few)  # some may be labelled as ignored
    notes += _warned(_doubtful_labels(report), untested, controller.floors_note(), small)
    if placement(model)[0].type not in ("cpu", "cuda"):  # as on a Mac, whose CPU may well win
        notes += _warned(_beaten_by_cpu(report, candidates.cpu_int8_seconds()))

    *built, original = candidates.build([*linked([steps[j] for j in choice.used]), steps[-1]])
    ends_in_original = choice.used[-1] == len(steps) - 1
    spare = None if ends_in_original else BACKENDS[steps[-1].runtime].onnx_graph(original)
    kept = candidates.modules.model if needs_model(report.steps) else None
    report = replace(report, notes=tuple(notes))
    metadata = metadata_of(model, report.num_classes, report.image_shape)
    metadata |= as_metadata(report.num_classes, None if classes is None else [*classes], None)
    cascade = Cascade(CascadeParts(report, built, kept, spare, metadata), options)
    if audit:
        cascade.audit.share = audit
    return cascade


def _timed(
    candidates: Candidates, steps: list[Step], options: Options, images: Tensor, progress: bool
) -> tuple[Engine, list[Step], Costs]:
    """Time the steps. Returns their engine, the steps with the fastest variant first, and costs."""
    engines = [candidates.engine(linked(steps), options)]
    if from_image := [a for a, b in zip(steps, linked(steps), strict=True) if a != b]:
        engines.append(candidates.engine(from_image, options))
    times = step_times(engines, images, progress)
    # Compiled or replayed, they may not be in the order in which they were tried.
    whole = {step.variant: float(times[step][-1]) for step in steps[:-1]}
    order = [*sorted(range(len(steps) - 1), key=lambda j: whole[steps[j].variant]), -1]
    engines[0].steps, steps = [engines[0].steps[j] for j in order], [steps[j] for j in order]
    return engines[0], steps, step_costs(steps, times)


def with_step_prices(costs: Costs) -> Costs:
    """Add a fixed cost to each variant, so that the search skips one that saves almost no time."""
    prices = torch.zeros_like(costs.stages)
    prices[list(costs.restarts)] = _WORTH_A_STEP * costs.plain
    prices[-1, 0] = 0  # the original is there for free if nobody reaches it
    return replace(costs, stages=costs.stages + prices)


class _Choice:
    """The fastest thresholds that pass the test, with their figures for the report.

    Attributes:
        used: the positions of the open candidates, up to the first that takes every image.
        exits: `(N,)`, the candidate that answers each image.
        is_original: whether the last candidate, which is the model as it was, answers them all.
    """

    def __init__(
        self, candidates: Sequence[Step], controller: RiskController, costs: Costs, batch_size: int
    ) -> None:
        self._candidates, self._controller, self._batch_size = candidates, controller, batch_size
        self._seen = seen = controller.seen
        self._search = Search(seen.probability, seen.right, costs)
        self._thresholds = thresholds = controller.kept()[-1]
        opened = [j for j, each in enumerate(thresholds[:-1].tolist()) if each < NEVER]
        last = next((j for j in opened if thresholds[j] == 0), len(candidates) - 1)
        self.used = [*(j for j in opened if j < last), last]
        self.exits = first_met(seen.probability, thresholds).clamp(max=last)
        self.is_original = self.used == [len(candidates) - 1]
        self._alone = alone(len(candidates))
        self._tried = list(map(self._score, map(str, candidates), self._alone))

    def steps(self) -> tuple[Step, ...]:
        temperatures = fit_temperatures(self._seen, self.exits)
        spans, costs = linked([self._candidates[j] for j in self.used]), self._search.costs
        # The time up to each exit that a step goes on from, without that exit's head.
        before = [
            self._tried[j].seconds - float(costs.heads[j, -1]) / self._batch_size for j in self.used
        ]
        return tuple(
            replace(
                span,
                threshold=0.0 if j == self.used[-1] else float(self._thresholds[j]),
                share=float((self.exits == j).double().mean()),
                seconds=max(self._tried[j].seconds - (span.after is not None) * done, _INSTANT),
                temperature=temperatures[j],
            )
            for j, span, done in zip(self.used, spans, [0.0, *before], strict=False)
        )

    def scores(self, is_plain_int8: Callable[[Step], bool]) -> dict[str, Any]:
        tried, path, count = self._tried, self._controller.path, len(self.used)
        safe = compress(tried, map(self._controller.keeps, self._alone))
        spread = torch.linspace(0, len(path) - 1, _CURVE_POINTS).round().long().unique()
        return {
            "cascade": self._score(f"{count} step{'s' * (count > 1)}", self._thresholds),
            "original": tried[-1],
            "plain_int8": next(compress(tried, map(is_plain_int8, self._candidates)), None),
            "best_single": min([*safe, tried[-1]], key=lambda each: each.seconds),
            "tried": tuple(tried),
            "with_twice_the_images": self._seconds_if(times_the_images=2),
            "with_one_more_point": self._seconds_if(more_loss=0.01),
            "curve": tuple(self._score("", each) for each in path[spread]),
        }

    def losses(self) -> dict[str, Any]:
        seen, tested, last = self._seen, self._controller.tested, self.used[-1]
        early = self.exits < last
        as_last = at_exits(seen.answers, self.exits) == seen.answers[:, last]
        held, exits = seen.take(tested), self.exits[tested]
        tally = Tally(held.source_numbers)
        kinds = (*harmed_and_helped(held.right, exits), at_exits(held.agrees, exits))
        harmed, helped, agreeing = (float(tally(each)) for each in kinds)
        total = float(tally.sizes)
        loss = difference_interval(harmed, helped, total)
        agreement = share_interval(agreeing, total)
        if self.is_original:  # which loses nothing against itself, on any number of images
            loss, agreement = (0.0, 0.0), (1.0, 1.0)
        elif held.labels is None:
            loss = share_interval(harmed, total)
        return {
            "loss": (harmed - helped) / total,
            "loss_interval": loss,
            "agreement_interval": agreement,
            "search_images": len(seen.source_numbers[: tested.start].unique()),
            "held_out_images": len(held.source_numbers.unique()),
            "early_answers": int(early.sum()),
            "early_agreeing": int((early & as_last).sum()),
        }

    def _seconds_if(self, **relaxed: float) -> float | None:
        if self._controller.too_few:
            return None
        return self._score("", self._controller.kept(**relaxed)[-1]).seconds

    def _score(self, name: str, thresholds: Tensor) -> Score:
        """Accuracy is on the held-out images. Time needs no label, so it is over all of them."""
        seen = self._seen
        exits = first_met(seen.probability, thresholds)
        accuracy, agreement = (
            float(at_exits(each, exits)[self._controller.tested].double().mean())
            for each in (seen.right, seen.agrees)
        )
        seconds = float(self._search.tallies(thresholds[None]).seconds) / self._batch_size
        return Score(name, seconds, None if seen.labels is None else accuracy, agreement)


def _check_teaching(minutes: float, teach_on: Iterable[Any] | None) -> None:
    if not (isinstance(minutes, int | float) and 0 <= minutes < math.inf):
        raise ValueError(f"teach_minutes is a number of minutes, 0 or more, not {minutes!r}.")
    if teach_on is not None:
        check_batches(teach_on)
        if not minutes:
            raise ValueError(
                "teach_on needs a time limit for distillation, such as teach_minutes=10."
            )


def _check_can_be_taught(model: OccamNet) -> None:
    if not model.cut.keeps_classifier or model.threshold_floors.any():
        raise ValueError(
            "This OccamNet has a new last head or was refitted against a shortcut, and a distilled "
            "student could learn the cues that it ignores. Leave out teach_minutes. "
            "occamnets.distill trains only the exits."
        )


def _warned(*notes: str | None) -> list[str]:
    for note in filter(None, notes):
        warnings.warn(note, stacklevel=3)
    return list(filter(None, notes))


def _floors(exit_floors: Sequence[float], steps: Sequence[Step]) -> Tensor:
    """A step is shut if it ends at an exit that `refit` held back."""
    shut = [step.exit is not None and exit_floors[step.exit] > 0 for step in steps]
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
    if accuracy is None and report.num_classes == 1 and report.missing_classes:
        return (
            "The model's one output has the same sign on every image, and only its sign is kept. "
            f"Give images of both classes. {ONE_CLASS}"
        )
    if accuracy is None or report.max_accuracy_drop is None:
        return None
    if accuracy >= min(0.5, 0.2 + 1 / report.num_classes):
        return None
    return (
        f"The model is right on only {accuracy:.1%} of the images, so there is little accuracy to "
        "keep. Check that they are resized and normalised as in training. If the labels are not "
        "numbered as its classes are, give the images alone."
    )
