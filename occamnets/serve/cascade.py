"""A classifier as a row of passes, in which each image stops at the first that is sure of it."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches, check_images, given_images, images_and_labels
from occamnets.backbone.probe import Shape, noise, placement, probing
from occamnets.serve.audit import Audit, Drawn
from occamnets.serve.batch import Batch
from occamnets.serve.engine import Engine, Prediction, Step
from occamnets.serve.passes import ONNX_RUNTIME, TORCH, CascadeStep, Pass, PassModules, Taught
from occamnets.serve.router import Router
from occamnets.serve.runtimes import require_onnx
from occamnets.serve.runtimes.runner import Options, Runner, Runtime
from occamnets.serve.stream import DEFAULT_WAIT

if TYPE_CHECKING:
    from occamnets.tune.report import Report

# The largest activation of a typical classifier, for each pixel that it is given. ONNX Runtime does
# not tell, and keeps the memory of the largest chunk that it has run.
_BYTES_PER_PIXEL = 32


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
        from occamnets.store.cascade import write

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
        from occamnets.store.cascade import read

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
    from occamnets.serve.runtimes.onnx import Session, SessionRunner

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
