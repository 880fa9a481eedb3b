"""Smaller views of an image, and what a transformer must be told to take them."""

from __future__ import annotations

import inspect
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.probe import Shape
from occamnets.backends.step import Step

_TABLES = ("pos_embed", "position_embeddings")  # as timm and Hugging Face name them
_INTERPOLATE = "interpolate_pos_encoding"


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

    def to(self, device: torch.device, dtype: torch.dtype) -> Resize:
        return Resize(self.top, self.left, *(m.to(device, dtype) for m in self[2:]))

    def __call__(self, images: Tensor) -> Tensor:
        bottom, right = self.top + self.rows.shape[1], self.left + self.columns.shape[0]
        return self.rows @ (images[..., self.top : bottom, self.left : right] @ self.columns)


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


def expect_view(model: nn.Module, full_shape: Shape, step: Step) -> None:
    """Tell any transformer in `model` that its images will be those of `step`."""
    shape = resized_shape(full_shape, step)
    tables = central_positions(model, full_shape, shape) if step.central_positions else {}
    _set_image_shape(model, shape)
    for path, table in tables.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, nn.Parameter(table, requires_grad=False))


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
