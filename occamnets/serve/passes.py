"""The steps of a cascade: passes of a classifier over the image, at a size and a precision."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import gate_probability, goes_on, margin_logit
from occamnets._common.probe import Shape, logits_of, model_name, placement
from occamnets.backends.batch import Batch, Readings
from occamnets.backends.pytorch import Tuned, inference_copy, tuned_copy
from occamnets.model.net import OccamNet
from occamnets.serve.stages import Segment, open_exits
from occamnets.serve.tokens import central_positions, set_image_shape

ONNX_RUNTIME, TORCH = "onnxruntime", "torch"

Taught = Mapping[int, dict[str, Tensor]]  # the weights of each size's taught passes


@dataclass(frozen=True)
class Pass:
    size: int
    """The shorter side of the image that the model is given, in pixels."""
    precision: str
    """`int8`, `float32`, `bfloat16` or `float16`."""
    runtime: str
    """`onnxruntime` or `torch`."""
    crop: float = 1.0
    """The share of each side, around the centre, that is resized to `size`."""
    exit: int | None = None
    """Of an OccamNet, the exit at which the pass ends. None is the model as a whole."""
    float_layers: int = 0
    """Of an int8 pass, how many sensitive layers stay in float."""
    taught: bool = False
    """Whether it has weights of its own, trained to answer as the original does."""
    central_positions: bool = False
    """Whether a transformer's tokens get the middle of its position embeddings, unsqueezed."""
    patch: int = 1
    """The longer side is rounded to a multiple of this."""

    def __str__(self) -> str:
        parts = [f"{self.precision} at {self.size} px"]
        parts += [f"central {self.crop:.0%}"] * (self.crop < 1)
        parts += [f"to exit {self.exit}"] * (self.exit is not None)
        parts += [f"{self.float_layers} layer(s) in float"] * (self.float_layers > 0)
        parts += ["taught"] * self.taught
        return ", ".join(parts + ["in torch"] * (self.runtime == TORCH))


@dataclass(frozen=True, kw_only=True)
class CascadeStep(Pass):
    """A pass, and its place in a cascade."""

    threshold: float
    """The gate probability from which it answers. The last step's is 0."""
    share: float
    """Of the calibration images, those that it answered."""
    seconds: float
    """For each image that reaches it, in a full batch and with resizing."""
    temperature: float = 1.0
    """What its logits are divided by, to calibrate their softmax. The gate reads them before."""


class Resize(NamedTuple):
    """A central crop and an antialiased bicubic resize, as two matrix products.

    Those give the same pixels in torch and in any ONNX runtime, and run at the speed of the model's
    own layers.
    """

    top: int
    left: int
    rows: Tensor  # (new height, cropped height)
    columns: Tensor  # (cropped width, new width)

    @classmethod
    def of(cls, image_shape: Shape, step: Pass) -> Resize | None:
        """None if the pass takes the image as it is."""
        sides, new_sides = image_shape[1:], resized_shape(image_shape, step)[1:]
        if step.crop == 1 and new_sides == sides:
            return None
        top, left = (round(side * (1 - step.crop) / 2) for side in sides)
        rows = _weights(sides[0] - 2 * top, new_sides[0]).T.contiguous()
        return cls(top, left, rows, _weights(sides[1] - 2 * left, new_sides[1]))

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.rows.shape[1], self.columns.shape[0]
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def to(self, device: torch.device, dtype: torch.dtype) -> Resize:
        return Resize(self.top, self.left, *(m.to(device, dtype) for m in self[2:]))

    def __call__(self, images: Tensor) -> Tensor:
        return self.rows @ (images[(..., *self.window)] @ self.columns)


def resized_shape(image_shape: Shape, step: Pass) -> Shape:
    channels, *sides = image_shape
    longer = step.patch * round(max(sides) * step.size / min(sides) / step.patch)
    return (channels, *(step.size if side == min(sides) else longer for side in sides))


def _weights(length: int, new_length: int) -> Tensor:
    identity = torch.eye(length, dtype=torch.float32, device="cpu")[None, None]
    return F.interpolate(identity, (length, new_length), mode="bicubic", antialias=True)[0, 0]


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
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else "no logits"
            raise ValueError(
                f"{model_name(self.model)} must give (batch, classes) logits for two classes or "
                f"more, and it gives {found}. Put it in a module that does; for a yes-or-no logit "
                "z, return torch.cat([-z, z], dim=1)."
            )
        return output

    def expect(self, full_shape: Shape, step: Pass) -> None:
        """Tell a transformer that its images will be those of `step`."""
        shape = resized_shape(full_shape, step)
        tables = central_positions(self, full_shape, shape) if step.central_positions else {}
        set_image_shape(self.model, shape)
        for path, table in tables.items():
            owner, _, name = path.rpartition(".")
            setattr(self.get_submodule(owner), name, nn.Parameter(table, requires_grad=False))


class _Exits(nn.Module):
    """The answer of the first of these exits that is sure, or else the last's. No other runs."""

    def __init__(self, model: OccamNet, exits: Sequence[int]) -> None:
        super().__init__()
        self.segments = nn.ModuleList(
            Segment(model.backbone, model.cut.eval[before + 1 : exit + 1], model.exits[exit])
            for before, exit in pairwise([-1, *exits])
        )
        self._early = [
            (float(model.thresholds[j]), float(model.temperatures[j])) for j in exits[:-1]
        ]
        self.training = self.segments.training = False

    def forward(self, images: Tensor) -> Tensor:
        batch, by_exit = Batch.of(images), []
        for segment in self.segments:
            readings, batch = segment(batch)
            by_exit.append(readings)
        logits = by_exit.pop()[0]
        for threshold, temperature in reversed(self._early):
            early, gate = by_exit.pop()
            going_on = goes_on(gate_probability(gate), threshold)
            logits = logits.where(going_on[:, None], early / temperature)
        return logits


class TorchPass(nn.Module):
    def __init__(self, classifier: nn.Module, resize: Resize | None, channels_last: bool) -> None:
        super().__init__()
        self.classifier = classifier
        device, self._dtype = placement(classifier)
        self._resize = resize and resize.to(device, self._dtype)
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self.training = False

    def forward(self, batch: Batch) -> tuple[Readings, Batch]:
        (images,) = batch.carried
        if self._resize is not None:
            images = self._resize(images.to(self._dtype))
        # A copy, since later steps read these images and a model may write to its input.
        logits = self.classifier(images.to(self._dtype, memory_format=self._format, copy=True))
        return (logits, margin_logit(logits.float())), batch.emptied()


class PassModules:
    """Makes a model's passes in torch. Those of one precision share their weights."""

    def __init__(self, model: nn.Module, image_shape: Shape, taught: Taught | None = None) -> None:
        self.model = model
        self.image_shape = image_shape
        self.taught = dict(taught or {})
        self._tuned: dict[str, Tuned[Any]] = {}

    def torch_pass(self, step: Pass) -> TorchPass:
        resize, tuned = Resize.of(self.image_shape, step), self._tuned_for(step.precision)
        return TorchPass(self.classifier(step), resize, tuned.channels_last)

    def classifier(self, step: Pass) -> nn.Module:
        """The pass without its resizing and its gate."""
        shape = resized_shape(self.image_shape, step)
        if step.taught:
            (student := self.student(step)).load_state_dict(self.taught[step.size])
            return tuned_copy(student, getattr(torch, step.precision), shape).model
        model = self._tuned_for(step.precision).model
        if shape != self.image_shape:
            # Its own modules, since some keep what they learn of a size, as Swin's windows do.
            with torch.inference_mode(False):
                model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
                if isinstance(model, Classifier):
                    model.expect(self.image_shape, step)
        if not isinstance(model, OccamNet):
            return model
        return _Exits(model, [step.exit] if step.exit else open_exits(model.thresholds.tolist()))

    def student(self, step: Pass) -> Classifier:
        """A copy of the model with weights of its own, for that pass's images."""
        with torch.inference_mode(False):
            student = Classifier(inference_copy(self.model))
            student.expect(self.image_shape, step)
        return student

    def _tuned_for(self, precision: str) -> Tuned[Any]:
        if precision not in self._tuned:
            model = self.model if isinstance(self.model, OccamNet) else Classifier(self.model)
            self._tuned[precision] = tuned_copy(model, getattr(torch, precision), self.image_shape)
        return self._tuned[precision]


def bare_copy(model: nn.Module) -> nn.Module:
    """For inference."""
    return inference_copy(unwrapped(model))


def unwrapped(model: nn.Module) -> nn.Module:
    """Without any wrapper that training or compiling put around it."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. Build the model first, as in "
            "timm.create_model('resnet50', pretrained=True)."
        )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)
