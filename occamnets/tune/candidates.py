"""Build variants of a model at several sizes and precisions, and keep those worth a search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.answers import probabilities
from occamnets._common.display import with_progress
from occamnets._common.probe import agree, check_one_logit, model_name, placement, probing
from occamnets.backends import BACKENDS, Backend
from occamnets.backends.modules import Classifier, StepModules, bare_copy
from occamnets.backends.pytorch import Options, Setup
from occamnets.backends.step import ONNX_RUNTIME, TORCH, Step, linked, precision_name
from occamnets.backends.views import central_positions, patch_size, resized_shape
from occamnets.serve.engine import Engine
from occamnets.tune.measure import check_finite, time_in_turn
from occamnets.tune.teacher import Teacher

_SCALES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # 64, 96, 128 and 160 px, of 224
# A model has learned its objects at one scale, which a small image comes nearer to when cropped.
_CROPS = (0.85, 0.7)
_TAUGHT_SCALE = 3 / 7  # a smaller student answers too few, and a larger one trains too slowly
_CLOSER = 0.85  # a slower step must cut the distance from the original to this share
_REFERENCE_ROWS = 8


@dataclass
class Space:
    """What `speed_up` may try: its arguments of these names."""

    sizes: Sequence[int] | None = None
    precisions: Sequence[str | torch.dtype] | None = None
    runtimes: Sequence[str] | None = None
    crop: bool = True

    def __post_init__(self) -> None:
        if self.sizes is not None and not _all_in(self.sizes, range(1, 2**16)):
            raise ValueError(f"sizes is a list of sides such as [96, 160], not {self.sizes!r}.")
        if isinstance(self.precisions, list | tuple):
            self.precisions = list(map(precision_name, self.precisions))
        precisions = list(dict.fromkeys(p for each in BACKENDS.values() for p in each.precisions))
        for name, choices in (("precisions", precisions), ("runtimes", list(BACKENDS))):
            given = getattr(self, name)
            if given is not None and not (_all_in(given, choices) and given):
                raise ValueError(f"{name} is a list of some of {choices}, not {given!r}.")


def _all_in(values: Any, choices: Sequence[Any]) -> bool:
    return isinstance(values, list | tuple | range) and all(value in choices for value in values)


class _Trial(NamedTuple):
    seconds: float
    distance: float  # from the original's probabilities: the mean total variation


class Candidates:
    """Builds steps of a copy of `model`, and runs them on a sample of the `images`.

    Attributes:
        modules: holds the copy, and any distilled student's weights.
        left_out: what failed, with the reason.
    """

    def __init__(self, model: nn.Module, images: Tensor, batch_size: int) -> None:
        self.image_shape = tuple(images.shape[1:])
        self.left_out: dict[str, str] = {}
        self._model = bare_copy(model)
        self._device, self._dtype = placement(model)
        self._images = images[torch.arange(max(len(images), 3)) % len(images)]
        self._batch_size = batch_size
        self._reference = _Reference(model, self._images)
        self.num_classes = self._reference.num_classes
        self.modules = StepModules(self._model, self.image_shape)
        self._setup = Setup(self.modules, self.image_shape, self.num_classes)
        self._backends: dict[str, Backend] = {}
        self._side = min(self.image_shape[1:])

    def shortlist(self, space: Space, teacher: Teacher | None, progress: bool) -> list[Step]:
        """The steps worth a search, from the fastest to the slowest, and then the original.

        All start from the image. Those of one variant of an OccamNet stand together, by exit.
        """
        runtimes, original, seconds = self._original(space)
        trials = {original: _Trial(seconds, -1.0)}
        # On a GPU a step is cheap to observe, and only graphs or compiling show its real speed.
        prune = _worthwhile if self._device.type == "cpu" else list

        last = self._exits()[-1]
        for size in with_progress(self._sizes(space), "Trying sizes", show=progress):
            with self._leaving_out(f"{size} px"):
                view = self._best_view(size, space.crop)
                step = replace(view, precision=original.precision, runtime=original.runtime)
                trials[step] = trials.get(step) or self._try(step)
        if teacher is not None:
            with self._leaving_out("distillation"):
                step = self._taught(teacher, [step for step in trials if step.size != self._side])
                trials[step] = self._try(step)

        whole = replace(original, exit=last)
        views = [step for step in trials if step.exit == last]
        kinds = self._kinds(space, runtimes, whole)
        variants = [
            replace(step, runtime=runtime, precision=precision, float_layers=float_layers)
            for step, (runtime, precision, float_layers) in product(views, kinds)
        ]
        for step in with_progress(variants, "Trying precisions", show=progress):
            with self._leaving_out(str(step)):
                trials[step] = trials.get(step) or self._try(step)

        trials = {step: trials[step] for step in [original, *variants] if step in trials}
        kept = {*prune(trials), *filter(self.is_plain_int8, trials)} - {original}
        by_time = sorted(kept, key=lambda step: trials[step].seconds)
        return [*(each for step in by_time for each in self._to_each_exit(step)), original]

    def is_plain_int8(self, step: Step) -> bool:
        return step == Step(self._side, "int8", step.runtime, exit=self._exits()[-1])

    def cpu_int8_seconds(self) -> float | None:
        """The time for an image in plain int8 on the CPU, or None if it cannot run so."""
        with self._leaving_out("int8 on the CPU"):
            model = bare_copy(self._model).to("cpu", torch.float32)
            on_cpu = Candidates(model, self._images, self._batch_size)
            on_cpu._original(Space(runtimes=[ONNX_RUNTIME]))
            return on_cpu._run(Step(self._side, "int8", ONNX_RUNTIME))[1]
        return None

    def build(self, steps: Sequence[Step]) -> list[Any]:
        return [self._backend(step.runtime).build(step, self._images) for step in steps]

    def engine(self, steps: Sequence[Step], options: Options) -> Engine:
        setup = self._setup._replace(options=options)
        return Engine(dict(enumerate(steps)), self.build(steps), setup)

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:  # kept, since it keeps what it has built
            self._backends[name] = BACKENDS[name](self._setup)
        return self._backends[name]

    def _original(self, space: Space) -> tuple[list[str], Step, float]:
        """Return the runtimes to try, the step that runs the unchanged model, and its seconds.

        That step runs in torch only if nothing else works, since the cascade then needs the model.
        """
        for name in [name for name in BACKENDS if name != TORCH and self._may_use(name, space)]:
            with self._leaving_out(BACKENDS[name].title):
                original = Step(self._side, "float32", name)
                return sorted({name, *(space.runtimes or ())}), *self._proved(original)
        return [TORCH], *self._proved(Step(self._side, precision_name(self._dtype), TORCH))

    def _proved(self, original: Step) -> tuple[Step, float]:
        logits, seconds = self._run(original)
        self._reference.check(logits)
        return original, seconds

    def _may_use(self, name: str, space: Space) -> bool:
        """Whether to try this backend. One that was asked for and cannot run is an error."""
        backend = BACKENDS[name]
        if not (name in space.runtimes if space.runtimes else backend.by_default):
            return False
        if backend.devices is not None and self._device.type not in backend.devices:
            if space.runtimes:
                own = backend.devices[0]
                raise ValueError(
                    f"Steps in {backend.title} run on the {own.upper()}. Pass model.{own}() for "
                    "those."
                )
            return False
        if command := backend.how_to_install():
            if space.runtimes:
                raise ImportError(f"{backend.title} is not installed: {command}")
            self.left_out[backend.title] = f"It is not installed: {command}"
        return command is None

    def _kinds(
        self, space: Space, runtimes: Sequence[str], whole: Step
    ) -> list[tuple[str, str, int]]:
        """What to try each view in: a runtime, a precision and a number of float layers."""
        wanted = space.precisions
        if wanted is None and self._device.type == "cpu":
            wanted = ["float32", "int8"]
        elif wanted is None:
            cuda = self._device.type == "cuda"
            has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            wanted = ["bfloat16" if has_bf16 else "float16"]
        kinds = [(r, p, 0) for r in runtimes for p in BACKENDS[r].precisions if p in wanted]
        for missing in sorted(set(map(str, wanted)) - {precision for _, precision, _ in kinds}):
            name, has = next((n, b) for n, b in BACKENDS.items() if missing in b.precisions)
            where = f'runtimes=["{name}"]'
            if has.devices is not None:
                where = f"{has.title}, on a {has.devices[0].upper()}"
            self.left_out[missing] = f"It needs {where}."
        for runtime in [runtime for runtime in runtimes if (runtime, "int8", 0) in kinds]:
            with self._leaving_out("int8 with layers in float"):
                if count := self._backend(runtime).count_sensitive_layers(whole, self._images):
                    kinds.append((runtime, "int8", count))
        return kinds

    def _sizes(self, space: Space) -> list[int]:
        """The shorter sides to try, ascending to the full size."""
        sizes = space.sizes
        if sizes is None:
            unit = patch_size(self._model) or next(
                unit for unit in (32, 16, 8, 4, 2, 1) if 6 * unit <= max(self._side, 6)
            )
            sizes = [unit * max(1, round(scale * self._side / unit)) for scale in _SCALES]
        for size in sizes:
            if size > self._side:
                self.left_out[f"{size} px"] = f"The images have only {self._side} px."
        return sorted({self._side, *(int(size) for size in sizes if size < self._side)})

    def _exits(self) -> Sequence[int | None]:
        wrapped = self.modules.occamnet
        return [None] if wrapped is None else range(1, len(wrapped.exits))

    def _to_each_exit(self, step: Step) -> list[Step]:
        """The step's variant up to each exit, or `step` alone if that cannot be cut into spans."""
        if step.exit is not None:
            with self._leaving_out(f"the exits of {step.variant}"):
                steps = [replace(step, exit=exit) for exit in self._exits()]
                self.engine(linked(steps), Options()).run_every_step(self._images[:3])
                return steps
        return [step]

    def _taught(self, teacher: Teacher, small: Sequence[Step]) -> Step:
        """Distil a student at one of these sizes. Raises unless it is closer to the original."""
        if not small:
            raise ValueError("There is no smaller size to train a student at.")
        step = min(small, key=lambda each: abs((each.size or 0) - _TAUGHT_SCALE * self._side))
        # A tighter crop than the largest size's only restores a scale, which a student can learn.
        taught = teacher.teach(replace(step, crop=small[-1].crop))
        if self._distance(taught) >= self._distance(step):
            raise ValueError(
                f"At {step.size} px the student was no closer to the original than the model "
                "itself is at that size. More minutes or more images may help."
            )
        return taught

    def _best_view(self, size: int, crops: bool) -> Step:
        """The step in torch whose positions and crop bring its answers nearest the original's."""
        distance = cache(self._distance)
        best = Step(size, precision_name(self._dtype), TORCH, exit=self._exits()[-1])
        if size == self._side:
            return best
        best = replace(best, patch=min(size, patch_size(self._model) or 1))
        if central_positions(self._model, self.image_shape, resized_shape(self.image_shape, best)):
            with self._leaving_out(f"central positions at {size} px"):
                best = min(best, replace(best, central_positions=True), key=distance)
        for crop in (crop for crop in _CROPS if crops and crop * self._side >= size - 4):
            if distance(tighter := replace(best, crop=crop)) >= distance(best):
                break
            best = tighter
        return best

    def _distance(self, step: Step) -> float:
        return self._try(step).distance

    def _try(self, step: Step) -> _Trial:
        logits, seconds = self._run(step)
        return _Trial(seconds, self._reference.distance(logits))

    def _run(self, step: Step) -> tuple[Tensor, float]:
        """The logits on the sample, and the least seconds for an image in any batch."""
        engine, logits = self.engine([step], Options()), []

        def run(images: Tensor) -> None:
            logits.append(engine.run_every_step(images)[0][:, 0].float())

        # In two batches at least, since the first also pays for its memory.
        batches = self._images.split(min(self._batch_size, (len(self._images) + 1) // 2))
        runs = {(step, len(rows), i): partial(run, rows) for i, rows in enumerate(batches)}
        seconds = time_in_turn(runs, engine.device, warmup=0, repeats=1, progress=False)
        check_finite(joined := torch.cat(logits))
        if joined.shape[1] != self.num_classes:
            raise ValueError(f"It gives {joined.shape[1]} logits, not {self.num_classes}.")
        return joined, min(time / rows for (_, rows, _), time in seconds.items())

    @contextmanager
    def _leaving_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model can refuse a size or a precision in any way
            self.left_out[what] = str(error).strip().partition("\n")[0] or type(error).__name__


class _Reference:
    """The logits of the user's own model object, against which every step is compared."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self._name = model_name(model)

        def call(rows: Tensor) -> Tensor:
            return Classifier(model)(rows.to(*placement(model), copy=True))

        with probing(model), torch.compiler.set_stance("force_eager"):
            try:
                logits = torch.cat([*map(call, images.split(_REFERENCE_ROWS))])
                alone = call(images[1:2])
            except (RuntimeError, AssertionError, TypeError) as error:
                raise ValueError(
                    f"{self._name} does not run on images of shape {tuple(images.shape[1:])}: "
                    f"{error}\nPrepare the batches as the model takes them."
                ) from error
        check_finite(logits)
        if logits.shape[1] == 1:
            check_one_logit(model, images)
        self._logits, self.num_classes = logits.float(), logits.shape[1]
        # Accelerate's mixed precision rounds to 16 bits within, and returns float32.
        self._rounding = torch.bfloat16 if hasattr(model, "_original_forward") else logits.dtype
        if not agree(alone, logits[1:2].to(self._rounding)):
            raise ValueError(
                f"In eval mode, {self._name}'s answer for an image is random or depends on "
                "the rest of its batch, as with BatchNorm that tracks no running statistics. A "
                "cascade regroups images, so give it a model that treats them separately."
            )

    def distance(self, logits: Tensor) -> float:
        """The mean total variation between these probabilities and the model's."""
        return float((probabilities(logits) - probabilities(self._logits)).abs().sum(1).mean() / 2)

    def check(self, logits: Tensor) -> None:
        """Raise unless these are the model's logits. One image, at a threshold, may differ."""
        rows = (logits - self._logits).norm(dim=1).argsort()[:-1]
        if not agree(logits[rows], self._logits[rows].to(self._rounding)):
            raise ValueError(
                f"On your images, a copy of {self._name} does not give the model's own logits. "
                "Make its forward depend only on its input and its own modules, and not on hooks "
                "or state that are kept elsewhere."
            )


def _worthwhile(trials: dict[Step, _Trial]) -> list[Step]:
    """The steps that are clearly closer to the original than every faster one."""
    kept: list[Step] = []
    for step in sorted(trials, key=trials.__getitem__):
        if not kept or trials[step].distance < _CLOSER * trials[kept[-1]].distance:
            kept.append(step)
    return kept
