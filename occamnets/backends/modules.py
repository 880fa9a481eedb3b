"""The torch modules of a model's steps. The torch backend runs them, and the others export them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.answers import margin_logit
from occamnets._common.copying import Tuned, inference_copy, tuned_copy, unwrapped
from occamnets._common.probe import Shape, logits_of, model_name, placement
from occamnets.backends.segments import ExitLogits, RoutedLogits, Segment, tuned_occamnet
from occamnets.backends.step import Batch, Readings, Step, Work
from occamnets.backends.views import Resize, expect_view, resized_shape
from occamnets.model.net import OccamNet

Weights = dict[str, Tensor]


class StepModules:
    """Makes the torch modules of one model's steps. Those of one precision share their weights.

    Attributes:
        occamnet: the model if it has exits. A plain model is one span, with none.
        taught: by size, the weights of distilled students.
        tuned: by precision, the copies of the model that are tuned for inference.
        heads: by exit, what stands in for its head when a part of the model is timed.
    """

    def __init__(self, model: nn.Module, image_shape: Shape) -> None:
        self.model, self.image_shape = model, image_shape
        self.occamnet = model if isinstance(model, OccamNet) else None
        self.taught: dict[int | None, Weights] = {}
        self.tuned: dict[str, Tuned[Any]] = {}
        self.heads: Mapping[int, nn.Module | None] = {}
        self._variants: dict[Step, Tuned[Any]] = {}

    def chain(self, step: Step) -> list[Work]:
        """The modules that run `step`, one after another."""
        tuned = self._variant(step)
        if step.size is not None:
            span: nn.Module = _Whole(self.logits(step))
            if step.exit is not None:
                span = Segment(tuned.model, step.after, step.exit, tuned.model.exits[step.exit])
            resize = Resize.of(self.image_shape, step)
            return [_OnView(span, resize, tuned.channels_last, takes_images=step.after is None)]
        assert step.exit is not None
        # On a CPU the deeper stages run best in larger chunks, so it cuts at shut exits too.
        on_cpu = placement(self.model)[0].type == "cpu"
        ends = range((step.after or 0) + 1, step.exit + 1) if on_cpu else [step.exit]
        head = self.heads.get(step.exit, tuned.model.exits[step.exit])
        return [
            Segment(
                tuned.model, start, end, head if end == step.exit else None, tuned.channels_last
            )
            for start, end in zip([step.after, *ends], ends, strict=False)
        ]

    def logits(self, step: Step) -> nn.Module:
        """From the step's resized images to logits: with an `exit`, those of every exit from 1."""
        model = self._variant(step).model
        if self.occamnet is None:
            return model
        if step.exit is None:
            return RoutedLogits(model)
        return ExitLogits(model, range(1, len(model.exits)))

    def student(self, step: Step) -> Any:
        """A copy of the model with weights of its own, for that step's images."""
        with torch.inference_mode(False):
            if self.occamnet is not None:
                return bare_copy(self.model)
            expect_view(student := Classifier(bare_copy(self.model)), self.image_shape, step)
        return student

    def _variant(self, step: Step) -> Tuned[Any]:
        """The tuned copy that has the step's precision and weights, and expects its size."""
        if step.precision not in self.tuned:
            model = Classifier(self.model) if self.occamnet is None else self.model
            self.tuned[step.precision] = self._tune(model, self.image_shape, step)
        whole = self.tuned[step.precision]
        shape = self.image_shape if step.size is None else resized_shape(self.image_shape, step)
        if shape == self.image_shape:
            return whole
        if step.variant not in self._variants and step.taught:
            (student := self.student(step)).load_state_dict(self.taught[step.size])
            self._variants[step.variant] = self._tune(student, shape, step)
        elif step.variant not in self._variants:
            # Its own modules, since some keep what they learn of a size, as Swin's windows do.
            with torch.inference_mode(False):
                model = copy.deepcopy(whole.model, {id(w): w for w in whole.model.parameters()})
                if self.occamnet is None:
                    expect_view(model, self.image_shape, step)
            self._variants[step.variant] = Tuned(model, whole.channels_last)
        return self._variants[step.variant]

    def _tune(self, model: Any, shape: Shape, step: Step) -> Tuned[Any]:
        dtype = getattr(torch, step.precision)
        if self.occamnet is None:
            return tuned_copy(model, shape, dtype)
        return tuned_occamnet(model, dtype)


def bare_copy(model: nn.Module) -> nn.Module:
    """An inference copy of any model, without the wrappers of training or compiling."""
    model = unwrapped(model)
    return inference_copy(model, calls_forward=not isinstance(model, OccamNet))


class Classifier(nn.Module):
    """Any classifier, as a function from images to `(B, C)` logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        output = logits_of(self.model(images))
        if isinstance(output, Tensor) and output.ndim == 1 and images.shape[0] == 1:
            return output[None]  # the model's `squeeze()` took the batch axis
        if not isinstance(output, Tensor) or output.ndim != 2:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else "no logits"
            raise ValueError(
                f"{model_name(self.model)} must give (batch, classes) logits, or (batch, 1) for "
                f"yes or no, and it gives {found}. Put it in a module that does."
            )
        return output


class _Whole(nn.Module):
    """A classifier as one span, which hands nothing on."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier
        self.training = False

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        return (self.classifier(*batch.carried),), batch.emptied()


class _OnView(nn.Module):
    """A span of the model on a view of the images. Its gate reads the margin of its logits."""

    def __init__(
        self, span: nn.Module, resize: Resize | None, channels_last: bool, takes_images: bool
    ) -> None:
        super().__init__()
        self.span, self._takes_images = span, takes_images
        device, self._dtype = placement(span)
        self._resize = resize and resize.to(device, self._dtype)
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self.training = False

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        if self._takes_images:
            (images,) = batch.carried
            if self._resize is not None:
                images = self._resize(images.to(self._dtype))
            # A copy, since later steps read these images and a model may write to its input.
            batch = Batch.of(images.to(self._dtype, memory_format=self._format, copy=True))
        (logits, *_), features = self.span(batch)
        return (logits, margin_logit(logits.float())), features
