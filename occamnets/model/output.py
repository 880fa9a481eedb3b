"""What an OccamNet returns when that is more than logits, and the class maps built from it."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from opcode import opname
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from occamnets._common.answers import class_logits, full_precision
from occamnets._common.inputs import Labels

_CHUNK_SIZE = 2**23  # the most numbers of class maps that the loss builds at a time
_HAS_LOSS = "_occamnets_has_loss"

# What a loop does to logits to count its right answers. `log_softmax` is the start of a loss.
_READS = {
    *("amax", "argmax", "argmin", "argsort", "max", "min", "sigmoid", "softmax", "sort", "topk"),
    *("device", "dim", "dtype", "is_floating_point", "ndim", "requires_grad", "shape", "size"),
    *("cpu", "data", "detach", "float", "isfinite", "isnan", "tolist"),
}
_RESHAPES = {"flatten", "reshape", "squeeze", "view"}  # as a loop does to one logit
_REMEDY = (
    "In training mode an OccamNet returns every exit's result, and only occamnets.OccamLoss trains "
    "them all. For another loss at each exit, pass OccamLoss(criterion=...). To compute anything "
    "else from the logits, take output.logits."
)
NO_AUXILIARY = (
    "The exits take the place of any auxiliary classifiers, such as GoogLeNet's and Inception's, "
    "and OccamLoss trains them all. Pass it the whole output: loss = criterion(model(images), "
    "labels)."
)


class OccamOutput(NamedTuple):
    """Every exit's result for a batch of B images, with E exits and C classes.

    Code that reads it as a tensor, as in `output.argmax(1)` or `torch.max(output, 1)`, reads its
    `logits`. Any loss but `OccamLoss` raises an error. For `len`, indexing and loops it is a tuple.

    Only the first three fields are public. The next three let `cam` build class maps on demand,
    since with many classes they would take more memory than the rest of the model.
    """

    logits: Tensor
    """`(B, C)`: each image's logits from the exit that its gates chose."""
    exit_logits: Tensor
    """`(B, E, C)`: the logits of every exit."""
    gate_logits: Tensor
    """`(B, E)`: the logit of every gate."""
    features: tuple[Tensor, ...]
    class_weights: tuple[Tensor, ...]
    class_biases: tuple[Tensor, ...]
    learners: Mapping[Any, Iterable[Any]] = {}
    """Maps the model in training to its process groups, so that the loss can update its policy.

    Both are dict keys, since DataParallel's gather and fastai's casts leave only keys untouched.
    """

    def cam(self, exit: int, classes: Tensor | int | None = None) -> Tensor:
        """Return one exit's class activation maps, whose spatial means are that exit's logits.

        Args:
            exit: The exit's number, from 0.
            classes: One class, or one for each image, for `(B, H, W)` maps. By default the result
                is `(B, C, H, W)`, for all classes.
        """
        features = self.features[exit]
        weight, bias = self.class_weights[exit][0], self.class_biases[exit][0]
        if weight.shape[0] == 0:
            raise ValueError(
                "This exit's classifier is more than average pooling and a linear layer, so it has "
                "no class maps. Take another exit's."
            )
        if classes is None:
            return class_maps(features, weight, bias)
        classes = torch.as_tensor(classes, device=features.device).expand(features.shape[0])
        weight, bias = (class_logits(x, dim=0)[classes].to(features.dtype) for x in (weight, bias))
        return torch.einsum("bkhw,bk->bhw", features, weight) + bias[:, None, None]

    def __iter__(self) -> Iterator[Any]:
        if not torch.compiler.is_compiling():
            # Python would only say "too many values to unpack", so see what the caller is doing.
            caller = sys._getframe(1)
            operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
            if opname[operation] == "UNPACK_SEQUENCE" and count != len(self):
                raise ValueError(
                    f"An OccamOutput does not unpack into {count} parts. {NO_AUXILIARY}"
                )
        return iter(self[:])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("aux"):
            raise AttributeError(f"OccamOutput has no attribute {name!r}. {NO_AUXILIARY}")
        if name in _RESHAPES:
            method = getattr(self.logits, name)
            return lambda *args, **kwargs: self._replace(logits=method(*args, **kwargs))
        if name not in _READS:
            raise AttributeError(f"OccamOutput has no attribute {name!r}. {_REMEDY}")
        return getattr(_for_reading(self), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        if name not in _READS:
            raise TypeError(f"{name} cannot take an OccamOutput. {_REMEDY}")
        args, kwargs = tree_map(
            _for_reading, (args, kwargs or {}), is_leaf=lambda each: isinstance(each, cls)
        )
        return func(*args, **kwargs)

    def __gt__(self, other: Any) -> Any:
        return self.logits > other

    def __ge__(self, other: Any) -> Any:
        return self.logits >= other

    def __sub__(self, other: Any) -> NoReturn:
        raise TypeError(f"An OccamOutput has no arithmetic. {_REMEDY}")

    def __truediv__(self, temperature: Any) -> Tensor:
        """Soften the last exit's logits for a distillation loss, once `OccamLoss` has had them."""
        if not (torch.compiler.is_compiling() or hasattr(self.exit_logits, _HAS_LOSS)):
            raise TypeError(f"Give an OccamOutput to its loss before you divide it. {_REMEDY}")
        return self.exit_logits[:, -1] / temperature

    def note_loss(self) -> None:
        if not torch.compiler.is_compiling():
            setattr(self.exit_logits, _HAS_LOSS, True)  # since a tuple takes no attribute


def _from_fields_or_iterable(cls: Any, *args: Any, **kwargs: Any) -> OccamOutput:
    """Also take the fields as one iterable, since fastai and skorch call `type(output)(items)`."""
    return _from_fields(cls, *(args[0] if len(args) == 1 and not kwargs else args), **kwargs)


_from_fields = OccamOutput.__new__
OccamOutput.__new__ = staticmethod(_from_fields_or_iterable)  # type: ignore[assignment]


class NamedOutput(dict[str, Tensor]):
    """Holds `logits`, and perhaps `loss`, by key or attribute, as Hugging Face's `Trainer` needs.

    Code that reads it as a tensor reads `logits`.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name] if name in self else getattr(self["logits"], name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, itemgetter("logits"), (args, kwargs or {}))
        return func(*args, **kwargs)


def _for_reading(value: Any) -> Any:
    if not isinstance(value, OccamOutput):
        return value
    # A compiler would trace the backward pass, and so raise at once.
    return value.logits.detach() if torch.compiler.is_compiling() else _NoLoss.apply(value.logits)


class _NoLoss(torch.autograd.Function):
    """Refuses a backward pass, since a loss on the routed logits leaves most exits untrained."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(f"This loss was computed from an OccamOutput. {_REMEDY}")


def class_maps(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(features, weight[:, :, None, None].to(features.dtype), bias.to(features.dtype))


def suppression(output: OccamOutput, exit: int, labels: Labels) -> Tensor:
    """Compute each image's penalty for cells that favour some class where the label's logit is low.

    It is the mean of KL(uniform || cell). Large maps are built in chunks, and again for backward.
    """
    features = output.features[exit]
    weight, bias = output.class_weights[exit][0], output.class_biases[exit][0]
    rows, _, height, width = features.shape
    if weight.shape[0] == 0:  # a kept classifier that has no class maps
        return torch.zeros_like(labels.counted, dtype=torch.float32)
    chunk_rows = max(1, _CHUNK_SIZE // (weight.shape[0] * height * width))
    if rows <= chunk_rows:
        return _suppression(features, weight, bias, *labels)
    chunks = zip(*(tensor.split(chunk_rows) for tensor in (features, *labels)), strict=True)
    return torch.cat(
        [
            checkpoint(_suppression, chunk, weight, bias, target, counted, use_reentrant=False)
            for chunk, target, counted in chunks
        ]
    )


def _suppression(
    features: Tensor, weight: Tensor, bias: Tensor, target: Tensor, counted: Tensor
) -> Tensor:
    # Not channels-last, since reducing over a short innermost axis is slow.
    maps = class_logits(full_precision(class_maps(features, weight, bias)), dim=1).contiguous()
    label_map = Labels(target, counted).score(maps.detach())
    suppressed = label_map <= label_map.mean(dim=(1, 2), keepdim=True)
    divergence = -math.log(maps.shape[1]) - maps.log_softmax(dim=1).mean(dim=1)
    return (divergence * suppressed).mean(dim=(1, 2))
