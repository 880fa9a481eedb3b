"""Try a model at several sizes, precisions and runtimes, and keep the passes worth a search."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.progress import with_progress
from occamnets.backbone.probe import agree, model_name, placement, probing
from occamnets.model.net import OccamNet
from occamnets.serve.cascade import pass_engine
from occamnets.serve.engine import Engine
from occamnets.serve.passes import ONNX_RUNTIME, TORCH, Classifier, Pass, PassModules
from occamnets.serve.runtimes import ONNX_REMEDY, has_onnx, require_onnx
from occamnets.serve.runtimes.runner import Options
from occamnets.tune.observations import check_finite
from occamnets.tune.timer import time_in_turn

_SCALES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # 64, 96, 128 and 160 px, of 224
# A model has learned its objects at one scale, which a small image comes nearer to when cropped.
_CROPS = (1.0, 0.85, 0.7)
_PRECISIONS = {ONNX_RUNTIME: ("float32", "int8"), TORCH: ("float32", "bfloat16", "float16")}
_LEAST_GAIN = 1.1  # in speed, over every pass that is closer to the original


@dataclass(frozen=True)
class Space:
    """`speed_up`'s arguments of these names."""

    sizes: Sequence[int] | None = None
    precisions: Sequence[str | torch.dtype] | None = None
    runtimes: Sequence[str] | None = None
    crop: bool = True

    def __post_init__(self) -> None:
        if self.sizes is not None and not _all_in(self.sizes, range(1, 2**16)):
            raise ValueError(f"sizes is a list of sides such as [96, 160], not {self.sizes!r}.")
        if isinstance(self.precisions, list | tuple):
            object.__setattr__(self, "precisions", [_name(each) for each in self.precisions])
        known = {"precisions": ("int8", *_PRECISIONS[TORCH]), "runtimes": tuple(_PRECISIONS)}
        for name, choices in known.items():
            given = getattr(self, name)
            if given is not None and not (_all_in(given, choices) and given):
                raise ValueError(f"{name} is a list of some of {list(choices)}, not {given!r}.")


def _all_in(values: Any, choices: Sequence[Any]) -> bool:
    return isinstance(values, list | tuple | range) and all(value in choices for value in values)


def _name(precision: str | torch.dtype) -> str:
    name = str(precision).removeprefix("torch.")
    return {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(
        name, name
    )


class _Trial(NamedTuple):
    seconds: float
    distance: float  # from the original's probabilities: the mean total variation


class Candidates:
    """Builds passes of `model`, and runs them on `images`, a sample of those to be served.

    Attributes:
        left_out: what failed, with the reason.
    """

    def __init__(self, model: nn.Module, images: Tensor, batch_size: int) -> None:
        self.image_shape = tuple(images.shape[1:])
        self.left_out: dict[str, str] = {}
        self._model = model
        self._device, self._dtype = placement(model)
        self._images = images[torch.arange(max(len(images), 3)) % len(images)]
        self._batch_size = batch_size
        self.num_classes = _count_classes(model, self._images[:2].to(self._device, self._dtype))
        self._modules = PassModules(model, self.image_shape)
        self._graphs: Any = None
        self._side = min(self.image_shape[1:])

    def shortlist(self, space: Space, progress: bool) -> list[Pass]:
        """From the fastest to the slowest, and then the original."""
        runtimes = self._runtimes(space)
        own = "float32" if runtimes[0] == ONNX_RUNTIME else _name(self._dtype)
        original = Pass(self._side, own, runtimes[0])
        self._reference, seconds = self._run(original)
        trials = {original: _Trial(seconds, -1.0)}
        # On a GPU a pass is cheap to observe, and only graphs or compiling show its real speed.
        prune = _worthwhile if self._device.type == "cpu" else list

        for size in with_progress(self._sizes(space), "Trying sizes", show=progress):
            with self._leaving_out(f"{size} px"):
                crop = self._best_crop(size) if space.crop else 1.0
                for exit in self._exits():
                    step = replace(original, size=size, crop=crop, exit=exit)
                    trials[step] = trials.get(step) or self._try(step)

        whole = replace(original, exit=self._exits()[-1])
        shapes = dict.fromkeys([*prune(trials), whole])
        kinds = self._kinds(space, runtimes)
        variants = [
            replace(step, runtime=runtime, precision=precision)
            for step, (runtime, precision) in product(shapes, kinds)
            if step.exit in self._exits()
        ]
        for step in with_progress(variants, "Trying precisions", show=progress):
            with self._leaving_out(str(step)):
                trials[step] = trials.get(step) or self._try(step)

        trials = {step: trials[step] for step in [original, *variants] if step in trials}
        kept = {*prune(trials), *filter(self.is_plain_int8, trials)} - {original}
        return [*sorted(kept, key=lambda step: trials[step].seconds), original]

    def is_plain_int8(self, step: Pass) -> bool:
        return (step.size, step.precision, step.exit) == (self._side, "int8", self._exits()[-1])

    def graphs(self, passes: Sequence[Pass]) -> dict[int, bytes]:
        """Of the passes for ONNX Runtime, by position."""
        return {i: self._graphs.graph(s) for i, s in enumerate(passes) if s.runtime == ONNX_RUNTIME}

    def engine(self, passes: Sequence[Pass], options: Options) -> Engine:
        return pass_engine(
            passes, self.graphs(passes), self._modules, self.image_shape, self.num_classes, options
        )

    def _runtimes(self, space: Space) -> list[str]:
        """The original's comes first. A torch step makes a saved cascade need its model's class."""
        asked = space.runtimes or [ONNX_RUNTIME]
        if self._device.type != "cpu" and ONNX_RUNTIME in (space.runtimes or ()):
            raise ValueError("Steps in ONNX Runtime run on the CPU. Pass model.cpu() for those.")
        if self._device.type != "cpu" or ONNX_RUNTIME not in asked:
            return [TORCH]
        if space.runtimes:
            require_onnx("ONNX Runtime")
        if not has_onnx():
            self.left_out["ONNX Runtime"] = f"It is not installed: {ONNX_REMEDY}"
            return [TORCH]
        from occamnets.serve.export.pass_graphs import PassGraphs

        with self._leaving_out("ONNX Runtime"):
            self._graphs = PassGraphs(self._modules, self._images, self.num_classes)
            self._graphs.graph(Pass(self._side, "float32", ONNX_RUNTIME))
            return sorted(set(asked))
        return [TORCH]

    def _kinds(self, space: Space, runtimes: Sequence[str]) -> list[tuple[str, str]]:
        """Pairs of a runtime and a precision."""
        wanted = space.precisions
        if wanted is None and self._device.type == "cpu":
            wanted = ["float32", "int8"]
        elif wanted is None:
            cuda = self._device.type == "cuda"
            has_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
            wanted = ["bfloat16" if has_bf16 else "float16"]
        kinds = [(r, p) for r in runtimes for p in _PRECISIONS[r] if p in wanted]
        for missing in sorted(set(map(str, wanted)) - {precision for _, precision in kinds}):
            where = "ONNX Runtime, on a CPU" if missing == "int8" else 'runtimes=["torch"]'
            self.left_out[missing] = f"It needs {where}."
        return kinds

    def _sizes(self, space: Space) -> list[int]:
        """The full size is always tried."""
        sizes = space.sizes
        if sizes is None:
            unit = _patch_size(self._model) or next(
                unit for unit in (32, 16, 8, 4, 2, 1) if 6 * unit <= max(self._side, 6)
            )
            sizes = [unit * max(1, round(scale * self._side / unit)) for scale in _SCALES]
        for size in sizes:
            if size > self._side:
                self.left_out[f"{size} px"] = f"The images have only {self._side} px."
        return sorted({self._side, *(int(size) for size in sizes if size < self._side)})[::-1]

    def _exits(self) -> Sequence[int | None]:
        return range(1, len(self._model.exits)) if isinstance(self._model, OccamNet) else [None]

    def _best_crop(self, size: int) -> float:
        """Tightens the crop while that brings the answers nearer to the original's."""
        best, least = 1.0, torch.inf
        if size < self._side:
            for crop in (crop for crop in _CROPS if crop * self._side >= size - 4):
                distance = self._try(Pass(size, _name(self._dtype), TORCH, crop)).distance
                if distance >= least:
                    break
                best, least = crop, distance
        return best

    def _try(self, step: Pass) -> _Trial:
        probabilities, seconds = self._run(step)
        return _Trial(seconds, float((probabilities - self._reference).abs().sum(dim=1).mean() / 2))

    def _run(self, step: Pass) -> tuple[Tensor, float]:
        """The probabilities on the sample, and the least seconds for an image in any batch."""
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
        return joined.softmax(dim=1), min(seconds[i] / len(batches[i]) for i in runs)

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


def _patch_size(model: nn.Module) -> int | None:
    """Of a transformer whose image must be a whole number of large patches."""
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    if first is not None and first.stride == first.kernel_size and first.stride[0] >= 8:
        return first.stride[0]
    return None


def _count_classes(model: nn.Module, pair: Tensor) -> int:
    """Also checks that the model is a classifier which treats images separately."""
    classifier = Classifier(model)
    with probing(model):
        try:
            together, alone = classifier(pair.clone()), classifier(pair[1:].clone())
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(
                f"{model_name(model)} does not run on images of shape {tuple(pair.shape[1:])}: "
                f"{error}\nPrepare the batches as the model takes them."
            ) from error
        check_finite(together)
        if not agree(alone, together[1:]):
            raise ValueError(
                f"In eval mode, {model_name(model)}'s answer for an image is random or depends on "
                "the rest of its batch, as with BatchNorm that tracks no running statistics. A "
                "cascade regroups images, so give it a model that treats them separately."
            )
    return together.shape[1]
