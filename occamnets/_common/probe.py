"""Inspect any model, and run it on made-up images without changing it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from itertools import accumulate, chain, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from occamnets._common.inputs import ONE_CLASS

aten = torch.ops.aten

Shape = tuple[int, ...]

PROBE_ROWS = 2

MULTI_LABEL = "multi_label_classification"
_ENDINGS = {
    aten._log_softmax: "log_softmax",
    aten._softmax: "softmax",
    aten.sigmoid: "sigmoid",
    aten.sigmoid_: "sigmoid",
    aten.log_sigmoid_forward: "logsigmoid",
}


def _linear_flops(input: Tensor, weight: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * out_val.numel() * weight.shape[-1]


# torch's counter knows CUDA's fused attention alone, and only the products that `linear` comes to.
# On Apple's MPS that is an operator of its own.
_ATTENTION = flop_registry[aten._scaled_dot_product_flash_attention]
_FLOPS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: _ATTENTION,
    aten._scaled_dot_product_attention_math_for_mps: _ATTENTION,
    aten.linear: _linear_flops,
}


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of the images that the model takes."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def model_name(model: nn.Module) -> str:
    return str(getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__))


def classifier_of(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The layer that gives the logits, and its name.

    That is the last linear layer, unless the model ends in a 1x1 convolution with a bias, as
    SqueezeNet does.
    """
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    for name, layer in reversed(layers):
        if isinstance(layer, nn.Linear) or (
            layer is layers[-1][1] and layer.kernel_size == (1, 1) and layer.bias is not None
        ):
            return name, layer
    raise ValueError(f"{type(model).__name__} has no linear layer or final 1x1 convolution.")


def logits_of(output: Any) -> Any:
    """Take the part of a model's output that is named `logits`, or else the first part."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        return getattr(output, "logits", output[0])
    return getattr(output, "logits", None) if is_dataclass(output) else output


def answers_in(output: Any) -> list[Any]:
    """List the part of a model's output that is named `logits`, or else every part."""
    unnamed = isinstance(output, tuple | list) and not hasattr(output, "logits")
    named = None if unnamed else logits_of(output)
    return [leaf for leaf in tree_leaves(output if named is None else named) if leaf is not None]


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def check_single_label(model: nn.Module, num_classes: int | None = None) -> None:
    """Refuse a Hugging Face model for multi-label or regression tasks, also within a wrapper.

    One whose classifier was resized or removed, or that feeds linear layers of the wrapper's, is
    only a backbone, and so is one that will be given another `num_classes`. A wrapper may also turn
    a single score into two logits.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    for module in modules:
        config: Any = vars(module).get("config")
        if not (layers and hasattr(config, "problem_type") and hasattr(config, "num_labels")):
            continue
        widths = {config.num_labels, layers[-1].out_features, num_classes or config.num_labels}
        if len(widths) > 1 or set(layers) - set(module.modules()):
            continue
        if config.num_labels > 1 or num_classes == 1 or getattr(model, "config", None) is config:
            check_problem_type(type(module).__name__, config.problem_type, config.num_labels)


def check_problem_type(subject: str, problem_type: str | None, outputs: int | None = None) -> None:
    """Refuse a task whose outputs are no class logits. The arguments are as in transformers."""
    if problem_type == "regression" or (outputs == 1 and problem_type is None):
        kind = "regression"
    elif problem_type == MULTI_LABEL and outputs != 1:  # with one label, that is yes or no
        kind = "multi-label"
    else:
        return
    remedy = MULTI_LABEL if outputs == 1 else "single_label_classification"
    raise ValueError(
        f"{subject} is a {kind} model. {ONE_CLASS} It can be the backbone for new classes, in "
        "`occamnets train` or wrap(model, keep_head=False, num_classes=...). If it does give one "
        f"class, or yes or no, set its config's problem_type to {remedy!r}."
    )


def check_one_logit(model: nn.Module, images: Tensor) -> None:
    """Refuse a model whose one output is a probability, which as a logit would always be yes."""
    check_single_label(model, num_classes=1)
    images = images[:PROBE_ROWS].to(*placement(model), copy=True)
    with probing(model), torch.compiler.set_stance("force_eager"), Dataflow(images) as dataflow:
        output = logits_of(model(images))
    if ending := dataflow.ending(output, after=0):
        raise ValueError(
            f"{model_name(model)} ends in a {ending}, and its one output must be a logit. Take the "
            f"{ending} off its end, and apply it to the logits that you get."
        )


def evaluating(model: nn.Module) -> AbstractContextManager[None]:
    """Put every submodule in eval mode, then give each its own mode back."""
    return _switched_off(model, "training")


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Run the block in eval mode, with no gradients or autocast, and leave the model unchanged."""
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


def noise(model: nn.Module, image_shape: Sequence[int], rows: int = PROBE_ROWS) -> Tensor:
    """Draw random images for the model, without touching the user's random state."""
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
    scale = expected.norm().clamp(min=int(expected.shape[1:] == (1,)))  # one logit may be near 0
    return bool((actual - expected).norm() <= tolerance * scale)


def record_example(model: nn.Module, example_input: Tensor | None) -> Recording:
    """Record a call at the example's size, or else at the first likely size that runs."""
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


def record(model: nn.Module, image_shape: Shape, rows: int = PROBE_ROWS) -> Recording:
    """Run the model on noise, and record each module's call and the flow of tensors."""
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


@dataclass(frozen=True)
class Recording:
    calls: list[Call]  # in the order in which they return
    dataflow: Dataflow
    image_shape: Shape
    output: Any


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
        """Yield the enclosing calls, from the innermost out to the model itself."""
        if self.caller is not None:
            yield self.caller
            yield from self.caller.callers()


@dataclass(eq=False)
class Value:
    """A tensor computed from the images. An in-place operator makes a new value."""

    made_at: int
    nbytes: int
    made_from: list[Value] = field(repr=False)
    made_by: Any = None  # the operator
    last_read_at: int = 0
    reads: int = 0


class Dataflow(TorchDispatchMode):
    """Counts multiply-adds, and records when each value is made and read."""

    def __init__(self, images: Any) -> None:
        super().__init__()
        self.step = 0
        self.macs = 0
        self.values: list[Value] = []
        self._current = WeakIdKeyDictionary()
        self._track(images, made_from=[])

    def values_in(self, nested: Any) -> list[Value]:
        return [self._current[tensor] for tensor in tensors_in(nested) if tensor in self._current]

    def live_counts(self) -> list[int]:
        """For each step, how many of the values made by then are read later."""
        changes = [0] * (self.step + 1)
        for value in self.values:
            if value.reads:
                changes[value.made_at] += 1
                changes[value.last_read_at] -= 1
        return list(accumulate(changes))

    def ending(self, nested: Any, after: int) -> str | None:
        """Name the softmax or sigmoid, if any, that made these tensors after operator `after`."""
        for value in self.values_in(nested):
            while value.made_at > after and value.made_by not in _FLOPS:
                if len(value.made_from) > 1:
                    break
                if value.made_by in _ENDINGS:
                    return _ENDINGS[value.made_by]
                (value,) = value.made_from
        return None

    def _track(self, nested: Any, made_from: list[Value], made_by: Any = None) -> None:
        for tensor in tensors_in(nested):
            self._current[tensor] = value = Value(self.step, tensor.nbytes, made_from, made_by)
            self.values.append(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        self.step += 1
        read = self.values_in((args, kwargs))
        for value in read:
            value.last_read_at = self.step
            value.reads += 1
        operator = func.overloadpacket
        if read:
            self._track(output, read, operator)
        if count_flops := _FLOPS.get(operator):
            self.macs += count_flops(*args, **kwargs, out_val=output) // 2
        return output


def lineage(values: list[Value]) -> set[Value]:
    """Collect these values and all that they were computed from."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.made_from
    return found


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
    """Restore the buffers afterwards, since quantisation observers write in eval mode too."""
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


def _nesting(value: Any) -> Any:
    return type(value)(map(_nesting, value)) if type(value) in (list, tuple) else None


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
