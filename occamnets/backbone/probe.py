"""Run a model on made-up images without changing it, and record what its modules do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.backbone.dataflow import Dataflow, Value, tensors_in

Shape = tuple[int, ...]

PROBE_ROWS = 2


@dataclass(eq=False)
class Call:
    """One call of one module."""

    name: str
    caller: Call | None
    macs_before: int
    inputs: list[Value]
    macs_after: int = 0
    ends_at: int = 0
    outputs: list[Value] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    nesting: Any = None  # the output's lists and tuples, with None for everything in them

    def callers(self) -> Iterator[Call]:
        """From the innermost out to the model itself."""
        if self.caller is not None:
            yield self.caller
            yield from self.caller.callers()


@dataclass(frozen=True)
class Recording:
    calls: list[Call]  # in the order in which they return
    dataflow: Dataflow
    image_shape: Shape
    output: Any


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """Put every submodule in eval mode, then give each its own mode back."""
    return _switched_off(model, "training")


@contextmanager
def _switched_off(model: nn.Module, switch: str) -> Iterator[None]:
    before = {
        module: getattr(module, switch)
        for module in model.modules()
        if switch in vars(module)
        or (isinstance(module, torch.jit.ScriptModule) and hasattr(module, switch))
    }
    for module in before:
        setattr(module, switch, False)
    try:
        yield
    finally:
        for module, value in before.items():
            setattr(module, switch, value)


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Some modules write to theirs in eval mode too, as quantisation observers do."""
    before = [
        (buffer, buffer._version, buffer.clone())
        for buffer in model.buffers()
        if not (nn.parameter.is_lazy(buffer) or buffer.is_inference())
    ]
    try:
        yield
    finally:
        for buffer, version, value in before:
            if buffer._version != version:
                buffer.data = value


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradients and no autocast, whatever the caller has switched on."""
    device = placement(model)[0]
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        # timm's checkpointing bypasses containers, and cannot be traced.
        stack.enter_context(_switched_off(model, "grad_checkpointing"))
        # Inference mode would hide version counters and the operators that we count.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_buffers_kept(model))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of the images that the model takes."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def noise(model: nn.Module, image_shape: Sequence[int], rows: int = PROBE_ROWS) -> Tensor:
    """Images for the model, drawn without touching the user's random state."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(rows, *image_shape, generator=generator, device="cpu")
    return images.to(*placement(model))


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than a change of kernel explains."""
    if actual.shape != expected.shape:
        return False
    if expected.is_meta:
        return True
    least = 2e-2 if expected.is_cuda else 5e-3  # cuDNN rounds float32 to 10 bits by default
    tolerance = max(least, 8 * torch.finfo(expected.dtype).eps)
    # Where they are: a GPU's feature maps would take the host seconds.
    device, dtype = expected.device, torch.float64 if expected.is_cpu else torch.float32
    actual, expected = (t.to(device, dtype).nan_to_num(0, 0, 0) for t in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def record(model: nn.Module, image_shape: Shape, rows: int = PROBE_ROWS) -> Recording:
    finished: list[Call] = []
    running: list[Call] = []

    def enter(name: str, module: nn.Module, args: Any) -> None:
        caller = running[-1] if running else None
        running.append(Call(name, caller, dataflow.macs, dataflow.values_in(args)))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        call = running.pop()
        call.macs_after, call.ends_at = dataflow.macs, dataflow.step
        call.outputs = dataflow.values_in(output)
        call.shapes = [tuple(tensor.shape) for tensor in tensors_in(output)]
        call.nesting = _nesting(output)
        finished.append(call)

    with probing(model), ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            hooks.enter_context(module.register_forward_hook(leave))
        images = noise(model, image_shape, rows)
        with Dataflow(images) as dataflow:
            output = model(images)
    return Recording(finished, dataflow, image_shape, output)


def _nesting(value: Any) -> Any:
    return type(value)(map(_nesting, value)) if type(value) in (list, tuple) else None


def record_example(model: nn.Module, example_input: Tensor | None) -> Recording:
    """Record a pass at the example's size, or else at the first likely size that runs."""
    if example_input is None:
        shapes = _likely_image_shapes(model)
    elif isinstance(example_input, Tensor) and example_input.ndim == 4:
        shapes = [tuple(example_input.shape[1:])]
    else:
        raise ValueError(
            "example_input must be a batch of images, such as torch.zeros(1, 3, 224, 224)."
        )
    failures = []
    for shape in shapes:
        try:
            return record(model, shape)
        except Exception as failure:  # models refuse a size with any kind of exception
            failures.append(failure)
    raise ValueError(
        f"{model_name(model)} does not run on images of shape {shapes[0]}: {failures[0]}\n"
        "It must take a batch of images alone. Choose a size that it accepts; in Python, pass "
        "such a batch, as in example_input=torch.zeros(1, 3, 224, 224)."
    ) from failures[0]


def _likely_image_shapes(model: nn.Module) -> list[Shape]:
    channels, *size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    channel_counts = [channels, getattr(model, "in_chans", channels)]
    channel_counts += [first.in_channels for first in convolutions[:1]]
    sizes = [tuple(size)]
    for module, attribute in product(model.modules(), ("img_size", "image_size")):
        if declared := getattr(module, attribute, None):
            sizes.append((declared, declared) if isinstance(declared, int) else tuple(declared))
    return list(dict.fromkeys((count, *size) for size, count in product(sizes, channel_counts)))


def model_name(model: nn.Module) -> str:
    return str(getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__))
