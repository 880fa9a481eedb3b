"""The two ways to list steps, `EarlyExit` and `Cascade`, as modules to call on batches."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from occamnets._common.answers import as_thresholds, top_class
from occamnets._common.copying import Tuned
from occamnets._common.inputs import check_batches, check_images, given_images, images_and_labels
from occamnets._common.probe import Shape, placement
from occamnets.backends import BACKENDS
from occamnets.backends.modules import Classifier, StepModules
from occamnets.backends.pytorch import Options, Setup
from occamnets.backends.segments import open_exits, tuned_occamnet
from occamnets.backends.step import ONNX_RUNTIME, TORCH, Step, linked, precision_name
from occamnets.model.hub import HubModel
from occamnets.model.metadata import as_metadata
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.audit import Audit, Drawn
from occamnets.serve.engine import Engine, Prediction, check_device, run_in_turn
from occamnets.serve.folder import CascadeParts, read_cascade, write_cascade
from occamnets.serve.pixels import Pixels
from occamnets.serve.stream import DEFAULT_WAIT, stream

Self = TypeVar("Self", bound="Router")


class Router(nn.Module):
    """Answers each image at the first step whose gate's probability meets its threshold."""

    _thresholds: tuple[float, ...]
    _engine: Engine
    _pixels: Pixels | None = None

    @property
    def thresholds(self) -> tuple[float, ...]:
        return self._thresholds

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps, in the order in which they run."""
        return tuple(loaded.step for loaded in self._engine.steps)

    @property
    def engine(self) -> Engine:
        return self._engine

    def forward(
        self, images: Tensor | None = None, *, pixel_values: Tensor | None = None
    ) -> Prediction:
        """Classify a batch, given as `images` or under Hugging Face's name, `pixel_values`."""
        images = given_images(images, pixel_values)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            self.__prepare_scriptable__()
        return self._engine.route(images)

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"{type(self).__name__} cannot be traced or scripted: every image would take the route "
            "that the example took. occamnets.export_onnx writes an OccamNet or a Cascade with its "
            "routing."
        )

    def stream(
        self, batches: Iterable[Any], *, max_wait: int = DEFAULT_WAIT
    ) -> Iterator[Prediction]:
        """Yield a `Prediction` for each batch, in order, with more throughput than separate calls.

        Images that need a later step wait for others, so that those steps run on full batches.

        Args:
            batches: Batches of images, or of `(images, ...)` as a DataLoader gives them.
            max_wait: The most later batches that may be read before a batch's result is yielded. It
                is not a time, so give 0 if the source can stall.
        """
        check_batches(batches)
        if not isinstance(max_wait, int) or max_wait < 0:
            raise ValueError(f"max_wait is a number of batches, 0 or more, not {max_wait!r}.")
        return stream(self._engine, self._engine.by_thresholds, batches, max_wait)

    def as_classifier(self) -> nn.Module:
        """Return a module that gives only the logits, for code that expects a plain classifier."""
        return Classifier(self)

    def accept_uint8(
        self: Self,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        size: int | Sequence[int] | None = None,
        crop_share: float = 1.0,
        interpolation: str = "bilinear",
    ) -> Self:
        """Also take uint8 images from now on, and preprocess them on the device. Returns `self`.

        Floating-point images are still taken as they are.

        Args:
            mean: Each channel's mean, for pixels from 0 to 1, as in torchvision's `Normalize`.
            std: Each channel's standard deviation, likewise.
            size: A side or `(height, width)`, to which the centre of each image is resized. By
                default a cascade's own size, and otherwise no resizing.
            crop_share: The share of the largest central crop that is kept, such as 0.875.
            interpolation: `"bilinear"` or `"bicubic"`. Both are antialiased.
        """
        if size is None and self._engine.image_shape is not None:
            size = self._engine.image_shape[1:]
        self._pixels = Pixels.of(mean, std, size, crop_share, interpolation)
        self._engine.pixels = self._pixels.to(self._engine.device)
        return self

    def warm_up(self: Self, images: Tensor) -> Self:
        """Compile and record CUDA graphs now, so that no later call has to. Returns `self`.

        Args:
            images: A batch of the largest size that you will serve. Its content does not matter.
        """
        check_images(images, uint8=True)
        if len(images) == 0:
            raise ValueError("warm_up needs images: the largest batch that you will serve.")
        self._engine.warm_up(images)
        return self

    def train(self, mode: bool = True) -> Router:
        """Stays in eval mode, even inside a module that trains."""
        return super().train(False)

    # Compiled code and graphs point at the weights, so a move, a load or a copy starts afresh.

    def _new_engine(self) -> Engine:
        raise NotImplementedError

    def _start_afresh(self) -> None:
        self._engine = self._new_engine()
        self._engine.pixels = self._pixels and self._pixels.to(self._engine.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._start_afresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh()


class EarlyExit(Router):
    """Runs an OccamNet for inference, and skips the later stages for images that leave early.

    Examples:
        >>> import occamnets, timm
        >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
        >>> router = EarlyExit(model, thresholds=0.0)  # every image leaves at its first chance
        >>> router(torch.randn(3, 3, 64, 64)).exit
        tensor([1, 1, 1])

    It holds an optimised copy of the model, and gives the answers of `model.eval()(images)` for the
    weights and thresholds that the model has now. Images are moved to its device and dtype. Threads
    may share it.

    Args:
        model: The OccamNet. It is not changed.
        thresholds: One threshold for each exit, or one for all. By default, `model.thresholds`.
        compile: Compile every stage at the first call, once for all batch sizes.
        dtype: The type to run in, such as `torch.bfloat16`. By default, the model's.
        cuda_graphs: Run each stage as a CUDA graph. A graph is recorded, and checked against the
            eager result, by `warm_up` or at its first use.
        buckets: The batch sizes to which the remaining images are padded. By default a range of
            sizes up to 512 on CUDA, and no padding elsewhere.
    """

    def __init__(
        self,
        model: OccamNet,
        *,
        thresholds: Sequence[float] | Tensor | float | None = None,
        compile: bool = False,
        dtype: torch.dtype | None = None,
        cuda_graphs: bool = False,
        buckets: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        check_occamnet(model, "EarlyExit")
        given = model.thresholds if thresholds is None else thresholds
        self._thresholds = tuple(as_thresholds(given, len(model.exits)).tolist())
        options = Options(compile, cuda_graphs, copy(buckets))
        self._options = options.check(placement(model)[0])
        tuned = tuned_occamnet(model, dtype)
        self._model, self._channels_last = tuned.model, tuned.channels_last
        self._start_afresh()
        self.eval()

    def _new_engine(self) -> Engine:
        tuned = Tuned(self._model, self._channels_last)
        steps = exit_steps(self._model, self._thresholds)
        return exit_engine(tuned, steps, self._options)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._thresholds)

    def set_extra_state(self, state: Tensor) -> None:
        self._thresholds = tuple(as_thresholds(state, len(self._thresholds)).tolist())
        self._start_afresh()


def exit_steps(
    model: OccamNet, thresholds: Sequence[float], exits: Iterable[int] | None = None
) -> dict[int, Step]:
    """A step in torch for each of `exits`, by default the open ones. Each hands on its features."""
    span = Step(None, precision_name(placement(model)[1]), TORCH)
    exits = open_exits(thresholds) if exits is None else list(exits)
    steps = [
        replace(span, exit=j, threshold=thresholds[j], temperature=float(model.temperatures[j]))
        for j in exits
    ]
    return dict(zip(exits, linked(steps), strict=True))


def exit_engine(
    tuned: Tuned[OccamNet],
    steps: Mapping[int, Step],
    options: Options,
    heads: Mapping[int, nn.Module | None] | None = None,
) -> Engine:
    """The engine for `exit_steps` of a tuned model. `heads` stand in for those of its exits."""
    model = tuned.model
    modules = StepModules(model, model.cut.image_shape)
    modules.tuned[precision_name(placement(model)[1])], modules.heads = tuned, heads or {}
    setup = Setup(modules, modules.image_shape, model.num_classes, options)
    return Engine(steps, [None] * len(steps), setup)


class Cascade(Router, HubModel):
    """A sequence of variants of one model, fastest first, as `speed_up` returns it.

    ```python
    logits, step, gate_probability = fast(images)  # `step` is a position in `fast.steps`
    fast.save("fast")
    fast = occamnets.Cascade.load("fast", audit=0.01)
    ```

    Each image is answered by the first step that is confident enough, whatever else is in its
    batch. Give it images of the size and normalisation that `speed_up` had. Threads may share it.

    Attributes:
        report: What `speed_up` measured. It prints, and has a `plot` method.
        audit: Compares the answers in service with those on the calibration set. It prints.
        metadata: A dict for anything that JSON can hold, which is saved and exported with the
            cascade. It starts with the model's `classes` and `preprocessing`, if it has them.
    """

    trained_on: frozenset[int] = frozenset()  # the hashes of its run's training files

    def __init__(self, parts: CascadeParts, options: Options) -> None:
        """Use `speed_up` or `load`."""
        super().__init__()
        self.report, self._built, self._model, self._original, metadata, self.trained_on = parts
        self.metadata, self._options = dict(metadata), options
        self._thresholds = tuple(step.threshold for step in self.report.steps)
        self._start_afresh()
        self.eval()

    @property
    def parts(self) -> CascadeParts:
        return CascadeParts(
            self.report, self._built, self._model, self._original, self.metadata, self.trained_on
        )

    @cached_property
    def audit(self) -> Audit:
        return Audit(self.report)

    @property
    def image_shape(self) -> Shape:
        return self.report.image_shape

    served_shape = image_shape  # as an OccamNet names it

    @property
    def num_classes(self) -> int:
        return self.report.num_classes

    def forward(
        self, images: Tensor | None = None, *, pixel_values: Tensor | None = None
    ) -> Prediction:
        images = given_images(images, pixel_values)
        prediction = super().forward(images)
        if self.audit.share:
            self.audit.record(prediction, self.audit.draw(images), self._last_answers)
        return prediction

    def stream(
        self, batches: Iterable[Any], *, max_wait: int = DEFAULT_WAIT
    ) -> Iterator[Prediction]:
        check_batches(batches)
        drawn: deque[Drawn | None] = deque()

        def source() -> Iterator[Tensor]:
            for batch in batches:
                images, _ = images_and_labels(batch, uint8=True)
                drawn.append(self.audit.draw(images))
                yield images

        def audited(prediction: Prediction) -> Prediction:
            self.audit.record(prediction, drawn.popleft(), self._last_answers)
            return prediction

        return (audited(each) for each in super().stream(source(), max_wait=max_wait))

    def run_every_step(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run all steps on all `images`, for `(B, steps, C)` logits and `(B, steps)` gates."""
        check_images(images, uint8=True)
        return self._engine.run_every_step(images)

    def original(self) -> Cascade | None:
        """Return the original model as a cascade of one step, or None if it was not saved."""
        report, last = self.report, self.steps[-1]
        whole, graph = Step(min(self.image_shape[1:]), "float32", ONNX_RUNTIME), self._original
        if last.exit is None and replace(last.variant, runtime=ONNX_RUNTIME) == whole:
            graph = BACKENDS[last.runtime].onnx_graph(self._built[-1])
        model = self._model if graph is None else None
        if model is not None:
            whole = Step(whole.size, precision_name(placement(model)[1]), TORCH)
        elif graph is None:
            return None
        step = replace(whole, threshold=0.0, share=1.0, seconds=report.original.seconds)
        report = replace(report, steps=(step,), cascade=report.original)
        return Cascade(CascadeParts(report, [graph], model, None, self.metadata), self._options)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        classes: Sequence[str] | None = None,
        preprocessing: Any = None,
    ) -> None:
        """Write the steps and the report to a folder.

        Args:
            folder: Where to write. A cascade that is already there is replaced.
            classes: The class names, in the order of the logits. They go into `metadata`.
            preprocessing: Anything that `Preprocessing.of` takes. It goes into `metadata` too.
        """
        given = as_metadata(self.num_classes, classes, preprocessing)
        size = given.get("preprocessing", {}).get("size")
        if size and (3, size, size) != self.image_shape:
            raise ValueError(
                f"This cascade was made for images of shape {self.image_shape}, and that "
                f"preprocessing gives {size} px. Pass the one that prepared speed_up's images."
            )
        write_cascade(self.parts._replace(metadata=self.metadata | given), Path(folder))
        self.metadata |= given

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        model: nn.Module | None = None,
        device: torch.device | str | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        audit: float = 0.0,
    ) -> Cascade:
        """Open a cascade that `save` or `occamnets speed-up` wrote. Nothing is unpickled.

        Args:
            folder: The folder that holds `cascade.json`.
            model: A model built like the one that `speed_up` had, whose weights are not used. It is
                needed only if steps run in torch and the model is not from timm or torchvision.
            device: By default that of `model`, or else the CPU. Only steps in torch run on a GPU.
            compile: Compile the steps that run in torch, as `EarlyExit` does.
            cuda_graphs: Run those steps as CUDA graphs.
            audit: The share of the early answers to check against the last step.
        """
        parts, options = read_cascade(Path(folder), model), Options(compile, cuda_graphs)
        check_device(parts.report.steps, torch.device(device or "cpu"))
        if parts.model is not None:
            options.check(placement(parts.model.to(device))[0])
        cascade = cls(parts, options)
        cascade.audit.share = audit
        return cascade

    def extra_repr(self) -> str:
        return "\n".join(map(str, self.steps))

    def _card_figures(self) -> str:
        return str(self.report)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        check_device(self.steps, fn(torch.empty(0, device="cpu")).device)
        return super()._apply(fn, recurse)

    def _new_engine(self) -> Engine:
        steps, modules = self.report.steps, None
        if not self.report.device.startswith("CPU") and placement(self)[0].type == "cpu":
            steps = tuple(replace(step, precision="float32") for step in steps)  # a GPU's 16 bits
        if self._model is not None:
            modules = self.parts.modules(self._model)
        setup = Setup(modules, self.image_shape, self.num_classes, self._options)
        return Engine(dict(enumerate(steps)), self._built, setup)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_graphs" in state:  # as version 0.3.0 pickled it
            graphs, taught = state.pop("_graphs"), state.pop("_taught", None) or {}
            state["_built"] = [
                graphs.get(i, taught.get(step.size) if step.taught else None)
                for i, step in enumerate(state["report"].steps)
            ]
            state.setdefault("_original", None)
            state.pop("evidence", None)
        super().__setstate__(state)

    @torch.inference_mode()
    def _last_answers(self, images: Tensor) -> Tensor:
        *_, (_, _, (logits, _)) = run_in_turn(self._engine.last_resort, self._engine.enter(images))
        return top_class(logits)
