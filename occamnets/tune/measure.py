"""Measure steps: what they answer on a calibration set, and how long they take."""

import pickle
import statistics
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from tempfile import SpooledTemporaryFile
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Binomial
from torch.utils.data import DataLoader

from occamnets._common.answers import class_count, gate_probability, probabilities, top_class
from occamnets._common.display import with_progress
from occamnets._common.inputs import (
    IGNORED,
    Column,
    check_batches,
    check_in_order,
    check_one_each,
    cloned,
    group_names,
    images_and_labels,
    numbered,
    read_classes,
    repeatable,
)
from occamnets.backends.pytorch import Options
from occamnets.backends.step import Batch, Step, linked
from occamnets.risk.control import SAMPLE_SIZE, RiskController
from occamnets.risk.duplicates import Thumbnails, number_sources
from occamnets.risk.observations import (
    TEMPERATURES,
    GroupLoss,
    Observations,
    effective_size,
    group_losses,
)
from occamnets.risk.thresholds import SHARES, Costs
from occamnets.serve.engine import Engine, LoadedStep, run_in_turn
from occamnets.serve.results import Result

Job = TypeVar("Job")

NO_IMAGES = (
    "The batches hold no image to calibrate on. If they are an iterator that has been used up, "
    "make it again."
)
BYTES_IN_MEMORY = 2**30
_STEP_REPEATS = 4


class Sample(NamedTuple):
    drawn: dict[int, Tensor]  # some images on the CPU, by their checksums
    labels: list[tuple[Any, int]]  # of every batch that has them, with its number of rows
    keys: set[int]  # the checksums of all the images that were read

    @property
    def images(self) -> Tensor:
        return torch.stack(list(self.drawn.values()))


class CalibrationSet:
    """The images that `calibrate` or `speed_up` was given, with the arguments that describe them.

    An image is known by its checksum. The attributes below are set once `reading` has ended.

    Attributes:
        source_of: each different image's source, by its checksum, in the order of the sources.
        thumbnails: of those images.
        first_batch: the images of the first batch.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        groups: Column | None = None,
        sources: Column | None = None,
        classes: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> None:
        check_batches(batches)
        self._columns: dict[str, list[str | None]] = {}
        for name, column in (("groups", groups), ("sources", sources)):
            if column is not None:
                self._columns[name] = group_names(column, name)
                check_in_order(batches, name)
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        # No sample may be drawn twice, since random transforms would make two images of it. A
        # subclass is left as it is, as it may do more than a new loader would.
        self.batches = repeatable(batches) if type(batches) is DataLoader else batches
        self._classes, self._batch_size = classes, batch_size
        self._class_and_group: list[tuple[int, str]] = []

    @property
    def batch_size(self) -> int:
        return self._batch_size or len(self.first_batch)

    @property
    def sources(self) -> Tensor:
        """`(N,)`, ascending: the source of each different image."""
        return torch.tensor(list(self.source_of.values()), device="cpu")

    def check_classes(self, num_logits: int) -> None:
        if self._classes is not None and len(self._classes) != (count := class_count(num_logits)):
            raise ValueError(
                f"classes has {len(self._classes):,} names. Give one for each of the model's "
                f"{count:,} classes."
            )

    def reading(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches, and find their images' sources on the way."""
        keys, small = list[int](), []
        for batch in batches:
            images, labels = images_and_labels(batch)
            if len(images):
                if not keys:
                    self.first_batch = images.detach().clone()
                keys += checksums(images)
                small.append(Thumbnails.of(images, labels))
            yield batch
        if not keys:
            raise ValueError(NO_IMAGES)
        for name, column in self._columns.items():
            check_one_each(column, name, len(keys))
        names = self._columns.get("sources")
        self.source_of, self.thumbnails = number_sources(keys, Thumbnails.joined(small), names)

    def read_sample(self, progress: bool) -> Sample:
        """Read the batches, and draw one image from each of the first sources.

        Afterwards `batches` gives the same images each time. To ensure that, an iterator is
        recorded, and so is a loader whose images change, as with random transforms.
        """
        if isinstance(self.batches, Iterator):
            self.batches = _Recording(self.batches)
        draw_sample(self.reading(with_progress(self.batches, "Reading", show=progress)), size=0)
        key_of_source = {number: key for key, number in self.source_of.items()}
        one_each = {key: number for number, key in key_of_source.items()}
        batches = with_progress(self.batches, "Sampling", show=progress)
        sample = draw_sample(batches, place=one_each.get)
        if sample.keys != self.source_of.keys():
            self.batches = iter(self.batches)
            return self.read_sample(progress)
        if len(sample.keys) < 2:
            raise ValueError("speed_up needs different images, and a few hundred to gain anything.")
        return sample

    def observe(
        self, engine: Engine, batches: Iterable[Any], without: Collection[int] = ()
    ) -> Observations:
        """Run every step on every image, and put the images in the order of their sources.

        Args:
            without: the checksums of images whose whole sources are left out.
        """
        seen = observe(engine, batches)
        left_out = {self.source_of.get(key) for key in without} | {None}
        found = map(self.source_of.get, seen.source_numbers.tolist())
        numbers = torch.tensor([-1 if each in left_out else each for each in found], device="cpu")
        return self.with_groups(seen.by_source(numbers))

    def with_groups(self, seen: Observations) -> Observations:
        """Number each pair of a class and a group apart, as worst-group accuracy does.

        A shortcut helps one class of a group and harms the others, which would cancel.
        """
        if "groups" not in self._columns:
            return seen
        groups = [self._columns["groups"][position] for position in seen.positions.tolist()]
        pairs = zip(seen.classes.tolist(), groups, strict=True)
        numbers, self._class_and_group = numbered([None if p[1] is None else p for p in pairs])
        return seen._replace(groups=numbers) if self._class_and_group else seen

    def result(
        self, controller: RiskController, exits: Tensor, engine: Engine, exact: bool = False
    ) -> Result:
        """Compute the fields that all results share, for images that leave at `exits`.

        Args:
            exact: whether the original alone answers, so that no class is too small to test.
        """

        def named(pairs: Iterable[tuple[int, str]]) -> list[tuple[str, str]]:
            return [(str(c if self._classes is None else self._classes[c]), g) for c, g in pairs]

        seen, small = controller.seen, (controller.too_small() & (not exact)).tolist()
        classes = named((label, "") for label in seen.classes.unique().tolist())
        groups: tuple[GroupLoss, ...] = ()
        if seen.groups is not None:
            groups = group_losses(seen, exits, named(self._class_and_group), small)
            small = [False] * len(classes)
        return Result(
            confidence=controller.target.confidence,
            batch_size=self.batch_size,
            device=describe_device(engine.device, engine.options),
            max_group_drop=controller.target.max_group_drop,
            classes=group_losses(seen._replace(groups=None), exits, classes, small),
            groups=groups,
            copies=len(exits) - len(seen.source_numbers.unique()),
            effective_images=effective_size(seen.source_numbers),
            missing_classes=class_count(engine.num_classes) - len(classes),
        )


class _Recording:
    """Stores batches so that they can be read again, in a temporary file if they are many."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._file, self._length = SpooledTemporaryFile(BYTES_IN_MEMORY), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for batch in batches:
            pickle.dump(cloned(images_and_labels(batch)), self._file)
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._length))


def draw_sample(
    batches: Iterable[Any], size: int = SAMPLE_SIZE, place: Callable[[int], int | None] = int
) -> Sample:
    """Draw the `size` distinct images that come first when `place` ranks their checksums.

    An image whose `place` is None is left out. Every batch is read, since an unshuffled loader
    starts with one class.
    """
    kept: dict[tuple[int, int], Tensor] = {}
    all_labels, keys, first = [], set(), None
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        first = first or images.shape
        if images.shape[1:] != first[1:]:
            raise ValueError(
                f"The images must all have one shape, and there are both {tuple(first[1:])} and "
                f"{tuple(images.shape[1:])}. Resize them to the size that you serve."
            )
        if labels is not None:
            all_labels.append((cloned(labels), len(images)))
        keys.update(new := checksums(images))
        for key, image in zip(new, images.detach(), strict=True):
            if (position := place(key)) is not None:
                kept[position, key] = image.to("cpu", copy=True)
        kept = {key: kept[key] for key in sorted(kept)[:size]}
    if first is None:
        raise ValueError(NO_IMAGES)
    return Sample({key: image for (_, key), image in kept.items()}, all_labels, keys)


def observe(engine: Engine, batches: Iterable[Any]) -> Observations:
    """Run every step on each distinct image that is not ignored. Its checksum is its source."""
    parts, truths, keys = [], [], []
    for images, labels in map(images_and_labels, batches):
        if len(images) == 0:
            continue
        keys += checksums(images)
        logits, probability = engine.run_every_step(images)
        check_finite(logits[:, -1])
        parts.append([each.cpu() for each in (probability, *_summary(logits.float()))])
        if labels is not None:
            truths.append(read_classes(labels, len(images), engine.num_classes))
    if not parts:
        raise ValueError(NO_IMAGES)
    if 0 < len(truths) < len(parts):
        raise ValueError("Only some batches have labels. Give them with all, or with none.")
    probability, answers, confidences, backing = map(torch.cat, zip(*parts, strict=True))
    positions = torch.arange(len(answers), device="cpu")
    truth = torch.cat(truths) if truths else None
    seen = Observations(probability, answers, truth, positions, None, confidences, backing)
    if truth is not None and (truth == IGNORED).all():
        raise ValueError(f"Every label is {IGNORED}, which means ignored. Give the images alone.")
    counted = positions if truth is None else positions[truth != IGNORED]
    first_copies = {keys[position]: position for position in reversed(counted.tolist())}
    seen = seen.take(positions[list(first_copies.values())])
    return seen.by_source(positions.new_tensor(list(first_copies)))


def _summary(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `answers`, `confidences` and `backing` of `(B, E, C)` logits."""
    answers = top_class(logits)
    confidences = [probabilities(logits / each).amax(dim=2) for each in TEMPERATURES]
    return answers, torch.stack(confidences, dim=2), probabilities(logits[:, -1]).gather(1, answers)


def checksums(images: Tensor) -> list[int]:
    pixels = images.detach().cpu().contiguous().view(torch.uint8).numpy()
    return [zlib.crc32(image.data) for image in pixels]


def check_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            "The model gave NaN or infinite logits. Check the images, and in float16 try bfloat16."
        )


class Clock:
    """Tells the time for every measurement and time budget. Set `CLOCK` to use another."""

    def now(self) -> float:
        return perf_counter()

    def seconds(self, job: Any, run: Callable[[], object], device: torch.device) -> float:
        """How long `run` takes, with what it queues on the device. `job` names what it does."""
        _wait_for(device)
        start = self.now()
        run()
        _wait_for(device)
        return self.now() - start


CLOCK = ContextVar("clock", default=Clock())  # noqa: B039, since a clock has no state


def time_in_turn(
    functions: Mapping[Job, Callable[[], object]],
    device: torch.device,
    *,
    warmup: int,
    repeats: int,
    progress: bool,
    summary: Callable[[Sequence[float]], float] = statistics.median,
) -> dict[Job, float]:
    """The seconds that each takes. Taking turns spreads any drift of the machine over them all."""
    samples: dict[Job, list[float]] = {job: [] for job in functions}
    for _ in with_progress(range(warmup + repeats), "Timing", show=progress):
        for job, function in functions.items():
            samples[job].append(CLOCK.get().seconds(job, function, device))
    return {job: summary(seconds[warmup:]) for job, seconds in samples.items()}


def describe_device(device: torch.device, options: Options) -> str:
    threads = torch.get_num_threads()
    name = f"CPU, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else name
    return name + ", compiled" * options.compile + ", with CUDA graphs" * options.cuda_graphs


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@torch.inference_mode()
def step_times(engines: Sequence[Engine], images: Tensor, progress: bool) -> dict[Step, Tensor]:
    """For each of their steps, the mean seconds of a batch at each of SHARES."""
    counts, runs = row_counts(len(images)), {}
    for engine in engines:
        for each, batch, _ in run_in_turn(engine.steps, engine.enter(images)):
            for count in counts:
                rows = torch.arange(count, device="cpu") if count < batch.rows else None
                runs[each.step, count] = partial(_run_rows, each, batch, rows)
    # The least, since other work only ever adds time, and one slowed run would change the choice.
    seconds = time_in_turn(
        runs, engines[0].device, warmup=0, repeats=_STEP_REPEATS, progress=progress, summary=min
    )
    return {step: mean_seconds(counts, [seconds[step, n] for n in counts]) for step, _ in runs}


def step_costs(steps: Sequence[Step], times: Mapping[Step, Tensor]) -> Costs:
    """Split each step's time into a stage and a head, given its times both alone and `linked`.

    A head costs the extra time that it takes to stop at its exit and then continue.
    """
    spans, whole = linked(steps), torch.stack([times[step] for step in steps])
    restarts = tuple(j for j, span in enumerate(spans) if span.after is None)
    continuing = [j for j in range(len(steps)) if j not in restarts]
    heads = torch.zeros_like(whole)
    for j in continuing:
        detour = whole[j - 1] + times[spans[j]] - whole[j]
        heads[j - 1] = detour.clamp(min=0).minimum(whole[j - 1] / 2)
    stages = whole - heads
    stages[continuing] -= stages[[j - 1 for j in continuing]]
    return Costs(stages.clamp(min=0), heads, float(whole[-1, -1]), restarts)


def _run_rows(step: LoadedStep, batch: Batch, rows: Tensor | None) -> None:
    (_, gate_logit), _ = step(batch, rows)
    gate_probability(gate_logit).cpu()


def row_counts(batch_size: int) -> list[int]:
    """The numbers of rows to time: a few survivors take longer for each row than many."""
    return sorted({1, max(1, batch_size // 4), batch_size})


def mean_seconds(counts: Sequence[int], seconds: Sequence[float]) -> Tensor:
    """For each of SHARES, a step's expected time if each row reaches it with that probability."""
    arrivals = torch.arange(counts[-1] + 1, dtype=torch.float64, device="cpu")
    chances = Binomial(counts[-1], SHARES[:, None]).log_prob(arrivals).exp()
    rising = np.maximum.accumulate([0, *seconds])
    return chances @ torch.from_numpy(np.interp(arrivals, [0, *counts], rising))
