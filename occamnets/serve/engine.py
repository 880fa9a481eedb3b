"""Take a batch from step to step, with only the rows that have no answer yet."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from occamnets._common.answers import gate_probability, goes_on
from occamnets._common.inputs import check_images
from occamnets._common.probe import placement
from occamnets.backends import BACKENDS
from occamnets.backends.compiled import version_key
from occamnets.backends.pytorch import Options, Setup
from occamnets.backends.step import Batch, Readings, Runner, Step, send
from occamnets.serve.pixels import Pixels

MAX_COMPILED_VERSIONS = 8

# From a step's number and its gate's probabilities on the host, the ascending rows that go on.
Rule = Callable[[int, Tensor], Tensor]


class Prediction(NamedTuple):
    """What an `EarlyExit` or a `Cascade` returns for a batch, in the order of the images."""

    logits: Tensor
    """`(B, C)`: each image's logits, from the exit or step that answered it."""
    exit: Tensor
    """`(B,)`: the exit that answered, from 1. For a cascade it is the step, from 0."""
    gate_probability: Tensor
    """`(B,)`, in float32: the gate probability at that exit or step."""


@dataclass(frozen=True)
class LoadedStep:
    """A step that its backend has made ready to call."""

    step: Step
    number: int  # which `Prediction.exit` reports
    runners: Sequence[Runner]

    @property
    def takes_images(self) -> bool:
        return self.step.after is None

    def __call__(self, batch: Batch, rows: Tensor | None = None) -> tuple[Readings, Batch]:
        """Its readings, and the features at its end. With `rows`, only those are run."""
        for runner in self.runners:
            (readings, batch), rows = runner(batch, rows), None
        if self.step.temperature != 1:
            readings = readings[0].float() / self.step.temperature, readings[1]
        return readings, batch


class Engine:
    """Routes rows through steps, each in its own backend.

    Args:
        steps: in order, each by its number.
        built: for each of them, what its backend built.
    """

    def __init__(self, steps: Mapping[int, Step], built: Sequence[Any], setup: Setup) -> None:
        listed = list(steps.values())
        self.device, self.dtype, self.options = torch.device("cpu"), torch.float32, Options()
        if setup.modules is not None and needs_model(listed):
            (self.device, self.dtype), self.options = placement(setup.modules.model), setup.options
        check_device(listed, self.device)
        _keep_freed_memory()
        self.backends = {name: BACKENDS[name](setup) for name in {s.runtime for s in listed}}
        self.steps = [
            LoadedStep(step, number, self.backends[step.runtime].runners(step, each, first=i == 0))
            for i, ((number, step), each) in enumerate(zip(steps.items(), built, strict=True))
        ]
        self._thresholds = {number: step.threshold for number, step in steps.items()}
        self.num_classes = setup.num_classes
        # A view is made for one shape of image. A span of stages takes any.
        self.image_shape = None if listed[0].size is None else setup.image_shape
        self.pixels: Pixels | None = None
        self._prepared: set[tuple[Any, ...]] = set()
        self._preparing = threading.Lock()

    def by_thresholds(self, number: int, probability: Tensor) -> Tensor:
        """The `Rule` by which a row goes on unless its gate meets the step's threshold."""
        return goes_on(probability, self._thresholds[number]).nonzero()[:, 0]

    def route(self, images: Tensor, rule: Rule | None = None) -> Prediction:
        check_images(images, uint8=True)
        if len(self.steps) == 1 and images.shape[0]:
            return self._without_routing(images)
        rule = rule or self.by_thresholds
        result = self.blank(len(images))  # outside inference mode, so the caller may change it
        with torch.inference_mode():
            whole = batch = self.enter(images)
            # The rows that are left: their places in the result, and in `batch` unless it is all.
            places, rows = torch.arange(len(images), device="cpu"), None
            for step, following in zip_longest(self.steps, self.steps[1:]) if len(images) else ():
                readings, features = step(batch, rows)
                probability = self.answer(step, readings, places, result)
                if following is None:
                    break
                survivors = rule(step.number, probability.cpu())  # a step's one wait for a device
                if len(survivors) == 0:
                    break
                places = places[survivors]
                batch, rows = (whole, places) if following.takes_images else (features, survivors)
                rows = None if len(rows) == batch.rows else rows
        return result

    def enter(self, images: Tensor) -> Batch:
        """Make a `Batch` of the images, and compile for it if asked. Call in inference mode."""
        if images.requires_grad or images.dtype != self.dtype or images.device != self.device:
            images = self._on_device(images.detach())
        if self.image_shape not in (None, images.shape[1:]):
            raise ValueError(
                f"The steps were made for images of shape {self.image_shape}, and these have "
                f"{tuple(images.shape[1:])}. Prepare all images in the same way."
            )
        batch = Batch.of(images)
        if self.options.compile and batch.rows and version_key(batch) not in self._prepared:
            with self._preparing:
                self._compile_for(batch)
        return batch

    def answer(
        self, step: LoadedStep, readings: Readings, places: Tensor, result: Prediction
    ) -> Tensor:
        """Write each row's answer at its place in `result`. Returns the gate's probabilities."""
        logits, gate_logit = readings
        probability, index = gate_probability(gate_logit), send(places, self.device)
        result.logits.index_copy_(0, index, logits.to(self.dtype))
        result.exit.index_fill_(0, index, step.number)
        result.gate_probability.index_copy_(0, index, probability)
        return probability

    @torch.inference_mode()
    def warm_up(self, images: Tensor) -> None:
        self._through_runners(self.enter(images), Runner.warm_up)

    @torch.inference_mode()
    def run_every_step(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """With nobody leaving: `(B, steps, C)` logits and `(B, steps)` gate probabilities."""
        batch, found = self.enter(images), []
        if not batch.rows:
            logits, _, probability = self.blank(0)
            steps = len(self.steps)
            return logits.view(0, steps, self.num_classes), probability.view(0, steps)
        for _, _, (logits, gate_logit) in run_in_turn(self.steps, batch):
            found.append((logits.to(self.dtype), gate_probability(gate_logit)))
        logits, probability = (torch.stack(each, dim=1) for each in zip(*found, strict=True))
        return logits, probability

    @property
    def last_resort(self) -> Sequence[LoadedStep]:
        """The last step, with those before it whose features it needs."""
        return self.steps[max(i for i, step in enumerate(self.steps) if step.takes_images) :]

    def blank(self, rows: int) -> Prediction:
        return Prediction(
            torch.empty(rows, self.num_classes, device=self.device, dtype=self.dtype),
            torch.empty(rows, device=self.device, dtype=torch.long),
            torch.empty(rows, device=self.device, dtype=torch.float32),
        )

    def _on_device(self, images: Tensor) -> Tensor:
        """Copy, and then cast on the device. Asked for both at once, torch casts on the host."""
        if images.dtype == torch.float64:  # which some devices cannot hold
            return images.to(self.device, self.dtype)
        if images.dtype != torch.uint8:
            return images.to(self.device).to(self.dtype)
        if self.pixels is None:
            raise TypeError(
                "Expected floating-point images, not torch.uint8. Scale and normalise them as in "
                "training, or first call accept_uint8(mean, std) to have that done on the device."
            )
        return self.pixels(images.to(self.device), self.dtype)

    def _without_routing(self, images: Tensor) -> Prediction:
        """Run the only step directly, since on one image the overhead of `route` is measurable."""
        with torch.inference_mode():
            (logits, gate_logit), batch = self.steps[0](self.enter(images))
        exit = torch.full((batch.rows,), self.steps[0].number, device=self.device)
        return Prediction(logits.to(self.dtype, copy=True), exit, gate_probability(gate_logit))

    def _compile_for(self, batch: Batch) -> None:
        key = version_key(batch)
        if key not in self._prepared and len(self._prepared) < MAX_COMPILED_VERSIONS:
            self._through_runners(batch, Runner.compile_for)
            self._prepared.add(key)

    def _through_runners(self, batch: Batch, visit: Callable[[Runner, Batch], Batch]) -> None:
        features = batch
        for step in self.steps:
            features = batch if step.takes_images else features
            for runner in step.runners:
                features = visit(runner, features)


def run_in_turn(
    steps: Iterable[LoadedStep], images: Batch
) -> Iterator[tuple[LoadedStep, Batch, Readings]]:
    """Run every row through each step, and yield that with its input and its readings."""
    features = images
    for step in steps:
        batch = images if step.takes_images else features
        readings, features = step(batch)
        yield step, batch, readings


def needs_model(steps: Iterable[Step]) -> bool:
    return any(BACKENDS[step.runtime].needs_model for step in steps)


def check_device(steps: Iterable[Step], device: torch.device) -> None:
    for backend in (BACKENDS[step.runtime] for step in steps):
        if backend.devices is not None and device.type not in backend.devices:
            own = backend.devices[0].upper()
            raise ValueError(
                f"This cascade has steps for {backend.title}, which run on the {own} and not on "
                f"{device}. Serve it on the {own}, or run speed_up again with the model on that "
                "device."
            )


def _keep_freed_memory() -> None:
    """Make glibc reuse a chunk's memory for the next, and not hand it back to the system.

    It keeps up to twice the largest block that it has freed, counting blocks below 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
