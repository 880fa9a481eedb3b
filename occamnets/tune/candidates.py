"""Try a model at several sizes, precisions and runtimes, and keep the passes worth a search."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.display import with_progress
from occamnets._common.probe import placement
from occamnets.backends.extras import ONNX_REMEDY, has_onnx, require_onnx
from occamnets.backends.runner import Options
from occamnets.model.net import OccamNet
from occamnets.serve.engine import Engine
from occamnets.serve.passes import (
    ONNX_RUNTIME,
    TORCH,
    Pass,
    PassModules,
    Resize,
    bare_copy,
    resized_shape,
)
from occamnets.serve.routers import pass_engine
from occamnets.serve.tokens import central_positions, patch_size
from occamnets.tune.observations import check_finite
from occamnets.tune.reference import Reference
from occamnets.tune.space import PRECISIONS, Space, precision_name
from occamnets.tune.teacher import Teacher
from occamnets.tune.timing import time_in_turn

_SCALES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # 64, 96, 128 and 160 px, of 224
# A model has learned its objects at one scale, which a small image comes nearer to when cropped.
_CROPS = (0.85, 0.7)
_LESSON = 0.4  # the least share of the remaining time that a size is taught for
_LEAST_LEARNED = 0.95  # teaching must cut the distance from the original to this share
_LEAST_GAIN = 1.1  # in speed, over every pass that is closer to the original


class _Trial(NamedTuple):
    seconds: float
    distance: float  # from the original's probabilities: the mean total variation


class Candidates:
    """Builds passes of a copy of `model`, and runs them on a sample of the `images`.

    Attributes:
        modules: holds the copy, and the weights that it was taught.
        left_out: what failed, with the reason.
    """

    def __init__(self, model: nn.Module, images: Tensor, batch_size: int) -> None:
        self.image_shape = tuple(images.shape[1:])
        self.left_out: dict[str, str] = {}
        self._model = bare_copy(model)
        self._device, self._dtype = placement(model)
        self._images = images[torch.arange(max(len(images), 3)) % len(images)]
        self._batch_size = batch_size
        self._reference = Reference(model, self._images)
        self.num_classes = self._reference.num_classes
        self.modules = PassModules(self._model, self.image_shape)
        self._graphs: Any = None
        self._side = min(self.image_shape[1:])

    def shortlist(self, space: Space, teacher: Teacher | None, progress: bool) -> list[Pass]:
        """From the fastest to the slowest, and then the original."""
        runtimes, original, seconds = self._original(space)
        trials = {original: _Trial(seconds, -1.0)}
        # On a GPU a pass is cheap to observe, and only graphs or compiling show its real speed.
        prune = _worthwhile if self._device.type == "cpu" else list

        sizes = self._sizes(space)
        for i, size in enumerate(with_progress(sizes, "Trying sizes", show=progress)):
            with self._leaving_out(f"{size} px"):
                view = self._best_view(size, space.crop)
                if teacher is not None and size < self._side:
                    view = self._taught(view, teacher, share=max(_LESSON, 1 / (len(sizes) - 1 - i)))
                    teacher = teacher if view.taught else None  # larger sizes have less to gain
                view = replace(view, precision=original.precision, runtime=original.runtime)
                for step in (replace(view, exit=exit) for exit in self._exits()):
                    trials[step] = trials.get(step) or self._try(step)

        if teacher is not None and not teacher.spent:
            self.left_out["teaching"] = "There is no smaller size to teach."

        whole = replace(original, exit=self._exits()[-1])
        shapes = dict.fromkeys([whole, *(prune(trials) if whole.exit else trials)])
        kinds = self._kinds(space, runtimes, whole)
        variants = [
            replace(step, runtime=runtime, precision=precision, float_layers=float_layers)
            for step, (runtime, precision, float_layers) in product(shapes, kinds)
            if step.exit in self._exits()
        ]
        for step in with_progress(variants, "Trying precisions", show=progress):
            with self._leaving_out(str(step)):
                trials[step] = trials.get(step) or self._try(step)

        trials = {step: trials[step] for step in [original, *variants] if step in trials}
        kept = {*prune(trials), *filter(self.is_plain_int8, trials)} - {original}
        return [*sorted(kept, key=lambda step: trials[step].seconds), original]

    def is_plain_int8(self, step: Pass) -> bool:
        return step == Pass(self._side, "int8", ONNX_RUNTIME, exit=self._exits()[-1])

    def cpu_int8_seconds(self) -> float | None:
        """For an image, if the model ran in plain int8 on the CPU. None if it cannot."""
        with self._leaving_out("int8 on the CPU"):
            model = bare_copy(self._model).to("cpu", torch.float32)
            on_cpu = Candidates(model, self._images, self._batch_size)
            on_cpu._original(Space(runtimes=[ONNX_RUNTIME]))
            return on_cpu._run(Pass(self._side, "int8", ONNX_RUNTIME))[1]
        return None

    def graphs(self, passes: Sequence[Pass]) -> dict[int, bytes]:
        """Of the passes for ONNX Runtime, by position."""
        return {i: self._graphs.graph(s) for i, s in enumerate(passes) if s.runtime == ONNX_RUNTIME}

    def engine(self, passes: Sequence[Pass], options: Options) -> Engine:
        return pass_engine(
            passes, self.graphs(passes), self.modules, self.image_shape, self.num_classes, options
        )

    def _original(self, space: Space) -> tuple[list[str], Pass, float]:
        """The runtimes to try, the pass that answers as the model does, and its seconds.

        That is in ONNX Runtime if it can be: a torch step makes a saved cascade need its model.
        """
        if self._may_use_onnx(space):
            from occamnets.backends.pass_graphs import PassGraphs

            self._graphs = PassGraphs(self.modules, self._images, self.num_classes)
            with self._leaving_out("ONNX Runtime"):
                original = Pass(self._side, "float32", ONNX_RUNTIME)
                return sorted({ONNX_RUNTIME, *(space.runtimes or ())}), *self._proved(original)
        return [TORCH], *self._proved(Pass(self._side, precision_name(self._dtype), TORCH))

    def _proved(self, original: Pass) -> tuple[Pass, float]:
        logits, seconds = self._run(original)
        self._reference.check(logits)
        return original, seconds

    def _may_use_onnx(self, space: Space) -> bool:
        if space.runtimes and ONNX_RUNTIME in space.runtimes:
            if self._device.type != "cpu":
                raise ValueError(
                    "Steps in ONNX Runtime run on the CPU. Pass model.cpu() for those."
                )
            require_onnx("ONNX Runtime")
            return True
        if space.runtimes or self._device.type != "cpu":
            return False
        if not has_onnx():
            self.left_out["ONNX Runtime"] = f"It is not installed: {ONNX_REMEDY}"
        return has_onnx()

    def _kinds(
        self, space: Space, runtimes: Sequence[str], whole: Pass
    ) -> list[tuple[str, str, int]]:
        """Each a runtime, a precision and a number of float layers."""
        wanted = space.precisions
        if wanted is None and self._device.type == "cpu":
            wanted = ["float32", "int8"]
        elif wanted is None:
            cuda = self._device.type == "cuda"
            has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            wanted = ["bfloat16" if has_bf16 else "float16"]
        kinds = [(r, p, 0) for r in runtimes for p in PRECISIONS[r] if p in wanted]
        for missing in sorted(set(map(str, wanted)) - {precision for _, precision, _ in kinds}):
            where = "ONNX Runtime, on a CPU" if missing == "int8" else 'runtimes=["torch"]'
            self.left_out[missing] = f"It needs {where}."
        if (ONNX_RUNTIME, "int8", 0) in kinds:
            with self._leaving_out("int8 with layers in float"):
                if count := self._graphs.count_sensitive_layers(whole):
                    kinds.append((ONNX_RUNTIME, "int8", count))
        return kinds

    def _sizes(self, space: Space) -> list[int]:
        """Ascending, to the full size."""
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
        return range(1, len(self._model.exits)) if isinstance(self._model, OccamNet) else [None]

    def _best_view(self, size: int, crops: bool) -> Pass:
        """The pass in torch whose positions and crop bring its answers nearest the original's."""
        distance = cache(lambda step: self._try(step).distance)
        best = Pass(size, precision_name(self._dtype), TORCH)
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

    def _taught(self, step: Pass, teacher: Teacher, share: float) -> Pass:
        """Or else `step`, if that is about as near the original on the sample, which is not taught.

        Halfway to the taught weights is often best: a few images make a model forget the others.
        """
        best, least, kept = step, self._try(step).distance, {}
        with self._leaving_out(f"teaching at {step.size} px"):
            student, resize = self.modules.student(step), Resize.of(self.image_shape, step)
            assert resize is not None
            start = copy.deepcopy(student).cpu().state_dict()
            steps = teacher.teach(student, resize, share)
            end = student.to("cpu", self._dtype).state_dict()
            halfway = {k: v if v.equal(end[k]) else (v + end[k]) / 2 for k, v in start.items()}
            for weights in (halfway, end):
                self.modules.taught[step.size] = weights
                distance = self._try(taught := replace(step, taught=True)).distance
                if distance < _LEAST_LEARNED * least:
                    best, least, kept = taught, distance, weights
            if not kept:
                raise ValueError(
                    f"{steps} step(s) brought the answers no nearer to the original's, so it "
                    "stopped. More minutes or more images may help."
                )
        self.modules.taught[step.size] = kept
        return best

    def _try(self, step: Pass) -> _Trial:
        logits, seconds = self._run(step)
        return _Trial(seconds, self._reference.distance(logits))

    def _run(self, step: Pass) -> tuple[Tensor, float]:
        """The logits on the sample, and the least seconds for an image in any batch."""
        engine, logits = self.engine([step], Options()), []

        def run(images: Tensor) -> None:
            logits.append(engine.run_every_step(images)[0][:, 0].float())

        # In two batches at least, since the first also pays for its memory.
        batches = self._images.split(min(self._batch_size, (len(self._images) + 1) // 2))
        runs = {i: partial(run, images) for i, images in enumerate(batches)}
        seconds = time_in_turn(runs, engine.device, warmup=0, repeats=1, progress=False)
        check_finite(joined := torch.cat(logits))
        if joined.shape[1] != self.num_classes:
            raise ValueError(f"It gives {joined.shape[1]} logits, not {self.num_classes}.")
        return joined, min(seconds[i] / len(batches[i]) for i in runs)

    @contextmanager
    def _leaving_out(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model can refuse a size or a precision in any way
            self.left_out[what] = str(error).strip().partition("\n")[0] or type(error).__name__


def _worthwhile(trials: dict[Pass, _Trial]) -> list[Pass]:
    kept: list[Pass] = []
    for step in sorted(trials, key=lambda step: (trials[step].distance, -trials[step].seconds)):
        if not kept or _LEAST_GAIN * trials[step].seconds <= trials[kept[-1]].seconds:
            kept.append(step)
    return kept
