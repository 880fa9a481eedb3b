"""What `EarlyExit` and `Cascade` share: an engine behind the interface of a module."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from occamnets._common.answers import as_thresholds
from occamnets._common.inputs import check_batches, check_images, given_images, images_and_labels
from occamnets._common.probe import Shape, noise, placement, probing
from occamnets.backends.batch import Batch
from occamnets.backends.extras import require_onnx
from occamnets.backends.pytorch import Tuned, tuned_copy
from occamnets.backends.runner import Options, Runner, Runtime
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.audit import Audit, Drawn
from occamnets.serve.engine import Engine, Prediction, Step, by_thresholds
from occamnets.serve.passes import (
    ONNX_RUNTIME,
    TORCH,
    CascadeStep,
    Classifier,
    Pass,
    PassModules,
    Taught,
)
from occamnets.serve.pixels import Pixels
from occamnets.serve.stages import open_exits, routed_engine
from occamnets.serve.stream import DEFAULT_WAIT, stream

if TYPE_CHECKING:
    from occamnets.serve.results import Report


Self = TypeVar("Self", bound="Router")

# The largest activation of a typical classifier, for each pixel that it is given. ONNX Runtime does
# not tell, and keeps the memory of the largest chunk that it has run.
_BYTES_PER_PIXEL = 32


class Router(nn.Module):
    """Answers each image at the first step whose gate's probability meets its threshold."""

    _thresholds: tuple[float, ...]
    _engine: Engine
    _pixels: Pixels | None = None

    @property
    def thresholds(self) -> tuple[float, ...]:
        return self._thresholds

    @property
    def engine(self) -> Engine:
        return self._engine

    def forward(
        self, images: Tensor | None = None, *, pixel_values: Tensor | None = None
    ) -> Prediction:
        images = given_images(images, pixel_values)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            self.__prepare_scriptable__()
        return self._engine.route(images, by_thresholds(self._thresholds))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"{type(self).__name__} cannot be traced or scripted: every image would take the route "
            "that the example took. occamnets.export_onnx writes an OccamNet or a Cascade with its "
            "routing."
        )

    def stream(
        self, batches: Iterable[Any], *, max_wait: int = DEFAULT_WAIT
    ) -> Iterator[Prediction]:
        """One `Prediction` for each batch, in order. Survivors wait to fill the deep stages.

        Args:
            batches: of images, or of `(images, ...)` as a DataLoader gives them.
            max_wait: a batch's result comes before more than this many later batches have been
                read. It counts batches, not seconds, so give 0 where the source can stall.
        """
        check_batches(batches)
        if not isinstance(max_wait, int) or max_wait < 0:
            raise ValueError(f"max_wait is a number of batches, 0 or more, not {max_wait!r}.")
        return stream(self._engine, by_thresholds(self._thresholds), batches, max_wait)

    def as_classifier(self) -> nn.Module:
        """This router as a module that returns logits alone, for code such as `.argmax(1)`."""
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
        """From now on also take uint8 images, and prepare them on the device. Returns this router.

        Floating-point images are still taken as they are.

        Args:
            mean, std: for each channel, of pixels from 0 to 1, as in torchvision's `Normalize`.
            size: a side or `(height, width)`. The centre of each image is cropped to this shape
                and resized to it. By default a cascade's own size, and else there is no resizing.
            crop_share: the crop's sides, as a share of the largest that fit, such as 0.875.
            interpolation: `bilinear` or `bicubic`, antialiased.
        """
        if size is None and self._engine.image_shape is not None:
            size = self._engine.image_shape[1:]
        self._pixels = Pixels.of(mean, std, size, crop_share, interpolation)
        self._engine.pixels = self._pixels.to(self._engine.device)
        return self

    def warm_up(self: Self, images: Tensor) -> Self:
        """Compile and record now what batches like `images` will need. Returns this router.

        Every step runs on all of the rows, and on each smaller bucket, so give the largest batch
        that you will serve. What the images show does not matter.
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
    """A tuned inference copy of an OccamNet, in which later stages see only the surviving rows.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6))
    >>> router = EarlyExit(model, thresholds=0.0)  # every row leaves at its first chance
    >>> router(torch.randn(3, 3, 64, 64)).exit
    tensor([1, 1, 1])

    It answers as `model.eval()(images)` does, with the weights and thresholds that the model has
    now. Images are moved to its device and dtype. Threads may share it, and each result is the
    caller's own.

    Args:
        model: left as it is.
        thresholds: one for each exit, or one for all, in place of `model.thresholds`.
        compile: compile every stage at the first call, once for all row counts.
        dtype: to run in, such as `torch.bfloat16`. By default, the model's.
        cuda_graphs: replay a CUDA graph for each stage and bucket. Each is checked against the
            eager result when it is recorded: by `warm_up`, or else at its first use.
        buckets: the row counts that survivors are padded to. By default a ladder up to 512 on
            CUDA, and no padding elsewhere.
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
        tuned = tuned_copy(model, dtype)
        self._model, self._channels_last = tuned.model, tuned.channels_last
        self._start_afresh()
        self.eval()

    def _new_engine(self) -> Engine:
        tuned = Tuned(self._model, self._channels_last)
        return routed_engine(tuned, open_exits(self._thresholds), self._options)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._thresholds)

    def set_extra_state(self, state: Tensor) -> None:
        self._thresholds = tuple(as_thresholds(state, len(self._thresholds)).tolist())
        self._start_afresh()


class Cascade(Router):
    """What `speed_up` returns: cheap passes answer the easy images, and dearer ones the rest.

    ```python
    logits, exit, gate_probability = fast(images)  # `exit` is a position in `fast.steps`
    fast.save("fast")
    fast = occamnets.Cascade.load("fast", audit=0.01)
    ```

    Give it images of the size, and with the normalisation, that `speed_up` had. An image's answer
    does not depend on the rest of its batch. Threads may share a cascade.

    Attributes:
        report: what `speed_up` measured. It prints and plots.
        audit: what has been seen in service, beside what was calibrated. It prints.
        metadata: anything that JSON can hold. It is saved and exported with the cascade.
        evidence: what each pass that `speed_up` tried made of each image, for studying the search.
            It is not saved, and its layout may change.
    """

    trained_on: frozenset[int] = frozenset()  # the hashes of its run's training files
    # For pickles that lack them.
    _original: bytes | None = None
    _taught: Taught | None = None

    def __init__(
        self,
        report: Report,
        graphs: Mapping[int, bytes],
        model: nn.Module | None,
        options: Options,
        metadata: Mapping[str, Any] | None = None,
        audit: float = 0.0,
        evidence: Any = None,
        original: bytes | None = None,
        taught: Taught | None = None,
    ) -> None:
        """Use `speed_up` or `load`. `graphs` has the steps for ONNX Runtime, `model` the rest.

        `original` is the graph of the model as it was, where that is no step. `taught` has the
        weights of the taught steps in torch.
        """
        super().__init__()
        self.report = report
        self.metadata = dict(metadata or {})
        self.audit = Audit(report, audit)
        self.evidence = evidence
        self._thresholds = tuple(step.threshold for step in report.steps)
        self._graphs, self._model, self._options = dict(graphs), model, options
        self._original, self._taught = original, taught
        self._start_afresh()
        self.eval()

    @property
    def steps(self) -> tuple[CascadeStep, ...]:
        """In the order in which they run. On a CPU, those chosen on a GPU are in float32."""
        if self.report.device.startswith("CPU") or placement(self)[0].type != "cpu":
            return self.report.steps
        return tuple(replace(step, precision="float32") for step in self.report.steps)

    @property
    def image_shape(self) -> Shape:
        return self.report.image_shape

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
        """With no routing: `(B, steps, C)` logits, and `(B, steps)` gate probabilities."""
        check_images(images, uint8=True)
        return self._engine.run_every_step(images)

    def original(self) -> Cascade | None:
        """The model that it was made from, as a cascade of one step. None if that was not kept."""
        side, report = min(self.image_shape[1:]), self.report
        whole, graph = Pass(side, "float32", ONNX_RUNTIME), self._original
        if str(self.steps[-1]) == str(whole):
            graph = self._graphs[len(self.steps) - 1]
        if graph is None:
            if self._model is None:
                return None
            whole = Pass(side, str(placement(self._model)[1]).removeprefix("torch."), TORCH)
        step = CascadeStep(**vars(whole), threshold=0.0, share=1.0, seconds=report.original.seconds)
        report = replace(report, steps=(step,), cascade=report.original)
        graphs, model = ({}, self._model) if graph is None else ({0: graph}, None)
        return Cascade(report, graphs, model, self._options, self.metadata)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the steps and the report to `folder`, in place of any cascade that is there."""
        from occamnets.serve.folder import write

        write(contents_of(self), Path(folder))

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
        """Open what `save` or `occamnets speed-up` wrote. Nothing is unpickled.

        Args:
            folder: holds `cascade.json`.
            model: needed only for steps in torch of a model that is not a stock timm or torchvision
                one: a model built as the one that `speed_up` had. Its weights are not used.
            device: by default that of `model`, or else the CPU. Only steps in torch can leave it.
            compile, cuda_graphs: for steps in torch, as in `EarlyExit`.
            audit: the share of early answers to check against the last step.
        """
        from occamnets.serve.folder import read

        report, graphs, model, metadata, original, taught, trained_on = read(Path(folder), model)
        options = Options(compile, cuda_graphs)
        _check_device(graphs, torch.device(device or "cpu"))
        if model is not None:
            options.check(placement(model.to(device))[0])
        cascade = cls(
            report, graphs, model, options, metadata, audit, original=original, taught=taught
        )
        cascade.trained_on = trained_on
        return cascade

    def extra_repr(self) -> str:
        return "\n".join(map(str, self.steps))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _check_device(self._graphs, fn(torch.empty(0, device="cpu")).device)
        return super()._apply(fn, recurse)

    def _new_engine(self) -> Engine:
        modules = (
            None
            if self._model is None
            else PassModules(self._model, self.image_shape, self._taught)
        )
        return pass_engine(
            self.steps, self._graphs, modules, self.image_shape, self.num_classes, self._options
        )

    @torch.inference_mode()
    def _last_answers(self, images: Tensor) -> Tensor:
        (logits, _), _ = self._engine.steps[-1](self._engine.enter(images))
        return logits.argmax(dim=1)


class Contents(NamedTuple):
    """All that saving or exporting a cascade needs."""

    report: Report
    graphs: dict[int, bytes]
    model: nn.Module | None
    metadata: dict[str, Any]
    original: bytes | None
    taught: Taught
    trained_on: frozenset[int]


def contents_of(cascade: Cascade) -> Contents:
    return Contents(
        cascade.report,
        cascade._graphs,
        cascade._model,
        cascade.metadata,
        cascade._original,
        cascade._taught or {},
        cascade.trained_on,
    )


def pass_engine(
    passes: Sequence[Pass],
    graphs: Mapping[int, bytes],
    modules: PassModules | None,
    image_shape: Shape,
    num_classes: int,
    options: Options,
) -> Engine:
    """The passes at the positions in `graphs` run in ONNX Runtime, and the others in torch."""
    device, dtype = torch.device("cpu"), torch.float32
    if modules is not None and len(graphs) < len(passes):
        device, dtype = placement(modules.model)
    else:
        options = Options()
    _check_device(graphs, device)
    runtime, steps = Runtime(device, options), []
    for position, each in enumerate(passes):
        if position in graphs:
            runner = _onnx_runner(graphs[position], each.size, image_shape, num_classes)
        else:
            assert modules is not None
            with probing(modules.model):
                row = Batch.of(noise(modules.model, image_shape, rows=1))
                runner, _ = runtime.runner(modules.torch_pass(each), row, first=position == 0)
        temperature = each.temperature if isinstance(each, CascadeStep) else 1.0
        steps.append(Step(position, [runner], hands_on_images=True, temperature=temperature))
    return Engine(steps, runtime, dtype, num_classes, image_shape)


def _check_device(graphs: Mapping[int, bytes], device: torch.device) -> None:
    if graphs and device.type != "cpu":
        raise ValueError(
            f"This cascade has steps for ONNX Runtime, which run on the CPU and not on {device}. "
            "Serve it on the CPU, or run speed_up again with the model on that device."
        )


def _onnx_runner(graph: bytes, size: int, image_shape: Shape, num_classes: int) -> Runner:
    require_onnx("This cascade")
    from occamnets.backends.onnx_runtime import Session, SessionRunner

    remedy = "Restore the cascade's folder from a copy, or run speed_up again."
    try:
        session = Session(graph)
    except Exception as error:  # each of its errors is a class of its own
        raise ValueError(
            f"A step is damaged, or too new for this ONNX Runtime ({str(error).strip()}). {remedy}"
        ) from error
    if session.output_shapes[0][1:] != [num_classes]:
        raise ValueError(f"A step does not give this cascade's {num_classes} classes. {remedy}")
    if session.input_shapes[0][1:] != list(image_shape):
        raise ValueError(f"A step does not take this cascade's {image_shape} images. {remedy}")
    return SessionRunner(session, _BYTES_PER_PIXEL * (size / min(image_shape[1:])) ** 2)
