"""The torch backend. The modules that it makes of steps are also what other backends export."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import margin_logit
from occamnets._common.copying import Tuned, inference_copy, tuned_copy, unwrapped
from occamnets._common.probe import (
    Dataflow,
    Shape,
    logits_of,
    model_name,
    noise,
    placement,
    probing,
)
from occamnets.backends.compiled import MAX_CPU_ROWS, Compiled
from occamnets.backends.cuda import CudaRecorder, Graphs, Recorder
from occamnets.backends.segments import RoutedLogits, Segment, open_exits, tuned_occamnet
from occamnets.backends.step import Batch, Readings, Runner, Step, Work
from occamnets.model.net import OccamNet
from occamnets.store.formats import checksum, read_weights, write_weights

Weights = dict[str, Tensor]

# From 32 rows up, padding adds less than a quarter.
GPU_BUCKETS = (1, 2, 4, 8, 16, 24, *(n * k for k in (8, 16, 32, 64) for n in (4, 5, 6, 7)), 512)
_TABLES = ("pos_embed", "position_embeddings")  # as timm and Hugging Face name them
_INTERPOLATE = "interpolate_pos_encoding"


@dataclass(frozen=True)
class Options:
    """How steps in torch are run: `EarlyExit`'s arguments of these names."""

    compile: bool = False
    cuda_graphs: bool = False
    buckets: Sequence[int] | None = None

    def check(self, device: torch.device) -> Options:
        if self.cuda_graphs and device.type != "cuda":
            raise ValueError(
                f"CUDA graphs need a model on a CUDA device, and this one is on {device}. Move it "
                "first, or do without them."
            )
        if self.buckets is not None and not (
            isinstance(self.buckets, Sequence)
            and all(isinstance(size, int) and size > 0 for size in self.buckets)
            and (self.buckets or not self.cuda_graphs)
        ):
            raise ValueError(
                f"buckets must be row counts of 1 or more, such as [8, 32, 100], not "
                f"{self.buckets!r}. With no CUDA graphs, [] switches padding off."
            )
        return self


class Setup(NamedTuple):
    """What a backend is told about the steps that it will build or run."""

    modules: StepModules | None  # None for saved steps that run without the model
    image_shape: Shape
    num_classes: int
    options: Options = Options()


class Torch:
    """Runs steps on the model's device. A built step is its taught weights, or else None."""

    title = "torch"
    precisions: tuple[str, ...] = ("float32", "bfloat16", "float16")
    devices: tuple[str, ...] | None = None
    needs_model = True

    def __init__(self, setup: Setup) -> None:
        assert setup.modules is not None
        self._modules, self._options = setup.modules, setup.options
        self._device = placement(setup.modules.model)[0]
        recorder = _recorder(self._device) if self._options.cuda_graphs else None
        self.graphs = None if recorder is None else Graphs(recorder)

    @staticmethod
    def how_to_install() -> str | None:
        return None

    def build(self, step: Step, images: Tensor) -> Weights | None:
        return self._modules.taught[step.size] if step.taught else None

    def count_sensitive_layers(self, step: Step, images: Tensor) -> int:
        return 0

    def runners(self, step: Step, built: Weights | None, before: Step | None) -> list[Runner]:
        modules, runners = self._modules, list[Runner]()
        after = before.exit if before and step.size is None else None
        with probing(modules.model):
            row = Batch.of(noise(modules.model, modules.image_shape, rows=1))
            if after is not None:
                row = modules.segment(step, None, after, with_head=False)(row)[1]
            for work in modules.chain(step, after):
                runner, row = self.runner(work, row, first=before is None and not runners)
                runners.append(runner)
        return runners

    def runner(self, work: Work, row: Batch, first: bool) -> tuple[Runner, Batch]:
        """A runner of `work`, and what that makes of `row`, a batch of one. Call in `probing`."""
        with Dataflow(row.carried) as dataflow:
            _, after = work(row)
        largest = max(value.nbytes for value in dataflow.values)
        compiled = Compiled(work) if self._options.compile else None
        fastest = compiled or work
        if self.graphs is not None and self.graphs.can_record(work, row):
            fastest = self.graphs.replaying(fastest)
        runner = Runner(
            work,
            largest / math.prod(row.image_size),
            self._buckets(first),
            fastest,
            compiled.prepare if compiled else None,
            MAX_CPU_ROWS if compiled and self._device.type == "cpu" else None,
        )
        return runner, after

    def _buckets(self, first: bool) -> Sequence[int]:
        if first and self.graphs is None:  # a caller's batches seldom change size
            return ()
        if self._options.buckets is not None:
            return sorted(self._options.buckets)
        return GPU_BUCKETS if self._device.type == "cuda" else ()

    @staticmethod
    def save(built: Weights, folder: Path, stem: str) -> str:
        write_weights(folder / (name := f"{stem}-{checksum(built)}.safetensors"), built)
        return name

    @staticmethod
    def load(file: Path, stem: str) -> Weights:
        return read_weights(file)[0]

    @staticmethod
    def onnx_graph(built: Weights | None) -> bytes | None:
        return None


def _recorder(device: torch.device) -> Recorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class StepModules:
    """Makes the torch modules of one model's steps. Those of one precision share their weights.

    Attributes:
        occamnet: the model if it has exits. A plain model is one span, with none.
        taught: by size, the weights of the steps that have their own.
        tuned: by precision, the copies of the model that are tuned for inference.
        heads: by exit, what stands in for its head when a part of the model is timed.
    """

    def __init__(self, model: nn.Module, image_shape: Shape) -> None:
        self.model, self.image_shape = model, image_shape
        self.occamnet = model if isinstance(model, OccamNet) else None
        self.taught: dict[int | None, Weights] = {}
        self.tuned: dict[str, Tuned[Any]] = {}
        self.heads: Mapping[int, nn.Module | None] = {}

    def chain(self, step: Step, after: int | None) -> list[Work]:
        """The modules that run `step`, one after another, from the exit `after` or the images."""
        if step.size is not None:
            resize, tuned = Resize.of(self.image_shape, step), self._tuned_for(step)
            return [_OnView(self.classifier(step), resize, tuned.channels_last)]
        assert step.exit is not None
        # On a CPU the deeper stages run best in larger chunks, so it cuts at closed exits too.
        on_cpu = placement(self.model)[0].type == "cpu"
        ends = range((after or 0) + 1, step.exit + 1) if on_cpu else [step.exit]
        spans = zip([after, *ends], ends, strict=False)
        return [self.segment(step, start, end, with_head=end == step.exit) for start, end in spans]

    def segment(self, step: Step, after: int | None, exit: int, with_head: bool) -> Segment:
        tuned = self._tuned_for(step)
        head = self.heads.get(exit, tuned.model.exits[exit]) if with_head else None
        return Segment(tuned.model, after, exit, head, tuned.channels_last)

    def classifier(self, step: Step) -> nn.Module:
        """The step from its resized images to its logits."""
        shape = resized_shape(self.image_shape, step)
        if step.taught:
            (student := self.student(step)).load_state_dict(self.taught[step.size])
            return tuned_copy(student, shape, getattr(torch, step.precision)).model
        model = self._tuned_for(step).model
        if shape != self.image_shape:
            # Its own modules, since some keep what they learn of a size, as Swin's windows do.
            with torch.inference_mode(False):
                model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
                if self.occamnet is None:
                    model.expect(self.image_shape, step)
        if self.occamnet is None:
            return model
        exits = [step.exit] if step.exit else open_exits(model.thresholds.tolist())
        return RoutedLogits(model, exits)

    def student(self, step: Step) -> Classifier:
        """A copy of the model with weights of its own, for that step's images."""
        with torch.inference_mode(False):
            student = Classifier(inference_copy(self.model))
            student.expect(self.image_shape, step)
        return student

    def _tuned_for(self, step: Step) -> Tuned[Any]:
        if step.precision not in self.tuned:
            dtype = getattr(torch, step.precision)
            self.tuned[step.precision] = (
                tuned_copy(Classifier(self.model), self.image_shape, dtype)
                if self.occamnet is None
                else tuned_occamnet(self.occamnet, dtype)
            )
        return self.tuned[step.precision]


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
        if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else "no logits"
            raise ValueError(
                f"{model_name(self.model)} must give (batch, classes) logits for two classes or "
                f"more, and it gives {found}. Put it in a module that does; for a yes-or-no logit "
                "z, return torch.cat([-z, z], dim=1)."
            )
        return output

    def expect(self, full_shape: Shape, step: Step) -> None:
        """Tell a transformer that its images will be those of `step`."""
        shape = resized_shape(full_shape, step)
        tables = central_positions(self, full_shape, shape) if step.central_positions else {}
        _set_image_shape(self.model, shape)
        for path, table in tables.items():
            owner, _, name = path.rpartition(".")
            setattr(self.get_submodule(owner), name, nn.Parameter(table, requires_grad=False))


class _OnView(nn.Module):
    """A classifier on a view of the images. Its gate reads the margin of its logits."""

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
    def of(cls, image_shape: Shape, step: Step) -> Resize | None:
        """None if the step takes the image as it is."""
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


def resized_shape(image_shape: Shape, step: Step) -> Shape:
    assert step.size is not None
    channels, *sides = image_shape
    longer = step.patch * round(max(sides) * step.size / min(sides) / step.patch)
    return (channels, *(step.size if side == min(sides) else longer for side in sides))


def _weights(length: int, new_length: int) -> Tensor:
    identity = torch.eye(length, dtype=torch.float32, device="cpu")[None, None]
    return F.interpolate(identity, (length, new_length), mode="bicubic", antialias=True)[0, 0]


def patch_size(model: nn.Module) -> int | None:
    """The side of a transformer's patches, or None for a model that takes any size."""
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    if first is not None and first.stride == first.kernel_size and first.stride[0] >= 8:
        return first.stride[0]
    return None


def _set_image_shape(model: nn.Module, shape: Shape) -> None:
    """Make the transformer in `model` interpolate its position embeddings to this shape."""
    each: Any
    for each in model.modules():  # from the outermost, which tells those within it
        if hasattr(each, "set_input_size"):  # timm
            each.set_input_size(img_size=shape[1:])
            model.eval()
            return
        if _takes(each, _INTERPOLATE):  # Hugging Face
            each.register_forward_pre_hook(_interpolating, with_kwargs=True)
            return


def _interpolating(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {_INTERPOLATE: True}


def central_positions(model: nn.Module, full_shape: Shape, shape: Shape) -> dict[str, Tensor]:
    """The model's position embeddings by name, cut down to the middle of the full image.

    A transformer has learned which positions are neighbours. Squeezing a table loses that.
    """
    patch = patch_size(model)
    if patch is None or shape[1] != shape[2]:
        return {}
    return {
        name: _middle(table.detach(), full_shape[1] // patch, shape[1] // patch)
        for name, table in model.named_parameters()
        if name.rpartition(".")[2] in _TABLES and table.ndim == 3
    }


def _middle(table: Tensor, full_side: int, side: int) -> Tensor:
    """A table has any class tokens first, and then a square, which may be for another size."""
    stored = math.isqrt(table.shape[1])
    square = table[:, -(stored**2) :].unflatten(1, (stored, stored)).movedim(3, 1)
    square = F.interpolate(square.float(), full_side, mode="bicubic").to(table)
    middle = slice(start := (full_side - side) // 2, start + side)
    return torch.cat([table[:, : -(stored**2)], square[..., middle, middle].flatten(2).mT], dim=1)


def _takes(model: nn.Module, keyword: str) -> bool:
    """Whether its forward names the keyword, or passes `**kwargs` to a module that does."""
    if isinstance(model, torch.jit.ScriptModule):
        return False
    own = inspect.getfullargspec(inspect.unwrap(type(model).forward))
    return keyword in own.args + own.kwonlyargs or (
        own.varkw is not None and any(_takes(child, keyword) for child in model.children())
    )
