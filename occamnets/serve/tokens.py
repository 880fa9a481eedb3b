"""Let a vision transformer take a smaller image, and so fewer tokens."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.probe import Shape

_TABLES = ("pos_embed", "position_embeddings")  # as timm and Hugging Face name them
_INTERPOLATE = "interpolate_pos_encoding"


def patch_size(model: nn.Module) -> int | None:
    """Of a transformer whose image must be a whole number of large patches."""
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    if first is not None and first.stride == first.kernel_size and first.stride[0] >= 8:
        return first.stride[0]
    return None


def set_image_shape(model: nn.Module, shape: Shape) -> None:
    """The transformer in `model` then squeezes its position embeddings to fit."""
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
    """By name, its tables of position embeddings, cut down to the middle of the full image.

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
    """By name, or through `**kwargs` for a module inside it."""
    if isinstance(model, torch.jit.ScriptModule):
        return False
    own = inspect.getfullargspec(inspect.unwrap(type(model).forward))
    return keyword in own.args + own.kwonlyargs or (
        own.varkw is not None and any(_takes(child, keyword) for child in model.children())
    )
