"""The part of a backbone between two cuts, and the values that cross a cut.

Not all of them are batches: a forward may also keep the batch size, a grid size or a table of
positions for later. A `Kind` says which is which, in the nesting of the value it describes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from occamnets._common.probe import Shape, tensors_in
from occamnets.backbone.trace import StageCode

_MAX_PREFIX_TOKENS = 16

Kind: TypeAlias = 'Literal["rows", "count", "shared"] | tuple[Kind, ...]'

Carried = tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    axes: Literal["BCHW", "BHWC", "BNC", "logits"]
    prefix_tokens: int = 0

    def to_map(self, tensor: Tensor, image_size: Sequence[int]) -> Tensor:
        if self.axes == "BCHW":
            return tensor
        if self.axes == "logits":  # a classifier's `squeeze()` takes the batch axis of one image
            return tensor.reshape(-1, tensor.shape[-1])
        if self.axes == "BNC":
            patches = tensor[:, self.prefix_tokens :]
            tensor = patches.unflatten(1, token_grid(patches.shape[1], image_size))
        return tensor.permute(0, 3, 1, 2)


# One entry for each tensor that a module returns; None for one that is no feature map.
Layouts = tuple[Layout | None, ...]


def feature_map(output: Any, layouts: Layouts, image_size: Sequence[int]) -> Tensor:
    """Turn a module's output into one BCHW map. Branches are pooled to one grid and joined."""
    tensors = [output] if isinstance(output, Tensor) else tensors_in(output)
    maps = [
        layout.to_map(tensor, image_size)
        for tensor, layout in zip(tensors, layouts, strict=True)
        if layout is not None
    ]
    if len(maps) == 1:
        return maps[0]
    grid = (min([branch.shape[2] for branch in maps]), min([branch.shape[3] for branch in maps]))
    return torch.cat([F.adaptive_avg_pool2d(branch, grid) for branch in maps], dim=1)


def token_grid(patches: int, image_size: Sequence[int]) -> tuple[int, int]:
    """The grid of exactly this many patches whose proportions are nearest to the image's."""
    height, width = image_size
    best = 1
    for rows in range(2, patches + 1):
        if patches % rows == 0 and best * rows * width < patches * height:
            best = rows
    return best, patches // best


def infer_layout(
    shape: Shape, image_size: Sequence[int], larger: Shape | None, previous: Layout | None
) -> Layout | None:
    """The layout of a tensor, or None if it is not a feature map.

    `larger` is its shape on a larger image, which tells the spatial axes from the channels
    even where C = H = W. A model that takes one size only has none; the image's proportions
    then decide, and `previous` breaks a tie.
    """
    if larger is not None:
        grew = tuple(large > small for small, large in zip(shape[1:], larger[1:], strict=False))
        if grew == (True, False):
            return _token_layout(shape[1], image_size)
        if grew == (True, True, False):
            return Layout("BHWC")
        return Layout("BCHW") if grew == (False, True, True) else None
    if len(shape) == 3:
        return _token_layout(shape[1], image_size)
    if len(shape) != 4:
        return None
    grids = {Layout("BCHW"): shape[2:], Layout("BHWC"): shape[1:3]}
    fitting = [layout for layout, grid in grids.items() if _misfit(grid, image_size) < 1]
    return previous if previous in fitting else next(iter(fitting), None)


def _token_layout(tokens: int, image_size: Sequence[int]) -> Layout | None:
    """Choose the number of prefix tokens that leaves the best-fitting grid of patches."""
    prefixes = range(min(_MAX_PREFIX_TOKENS + 1, tokens))
    misfits = [_misfit(token_grid(tokens - prefix, image_size), image_size) for prefix in prefixes]
    best = min(misfits, default=math.inf)
    return Layout("BNC", misfits.index(best)) if best < 1 else None


def _misfit(grid: Sequence[int], image_size: Sequence[int]) -> float:
    """By how many cells a grid misses the image's proportions. Rounding explains less than 1."""
    (rows, columns), (height, width) = grid, image_size
    if rows * columns == 1:
        return math.inf
    return abs(rows * width - columns * height) / max(height, width)


def infer_kind(for_one: Any, for_two: Any) -> Kind:
    """Find a value's kind by comparing it for a batch of one and for a batch of two."""
    if isinstance(for_two, tuple | list):
        return tuple(infer_kind(a, b) for a, b in zip(for_one, for_two, strict=True))
    if isinstance(for_two, Tensor):
        if for_one.shape == for_two.shape:
            return "shared"
        if (len(for_one), len(for_two)) == (1, 2) and for_one.shape[1:] == for_two.shape[1:]:
            return "rows"
    elif not isinstance(for_two, dict):
        if for_one == for_two:
            return "shared"
        if (for_one, for_two) == (1, 2):
            return "count"
    raise ValueError("a value that crosses a cut does not have one row for each image")


def take_rows(value: Any, kind: Kind, rows: Tensor | range) -> Any:
    if isinstance(kind, tuple):
        return _like(value, [take_rows(v, k, rows) for v, k in zip(value, kind, strict=True)])
    if kind == "rows":
        return value[rows.start : rows.stop] if isinstance(rows, range) else value[rows]
    return len(rows) if kind == "count" else value


def join_rows(values: Sequence[Any], kind: Kind) -> Any:
    if len(values) == 1 or kind == "shared":
        return values[0]
    if isinstance(kind, tuple):
        return _like(values[0], [join_rows([v[i] for v in values], k) for i, k in enumerate(kind)])
    return torch.cat(list(values)) if kind == "rows" else sum(values)


def row_tensors(value: Any, kind: Kind) -> list[Tensor]:
    if isinstance(kind, tuple):
        return [tensor for v, k in zip(value, kind, strict=True) for tensor in row_tensors(v, k)]
    return [value] if kind == "rows" else []


def with_row_tensors(value: Any, kind: Kind, tensors: list[Tensor], rows: int) -> Any:
    """Rebuild `value` for another batch, popping its `row_tensors` off the front of `tensors`."""
    if isinstance(kind, tuple):
        pairs = zip(value, kind, strict=True)
        return _like(value, [with_row_tensors(v, k, tensors, rows) for v, k in pairs])
    if kind == "rows":
        return tensors.pop(0)
    return rows if kind == "count" else value


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


@dataclass(frozen=True)
class Stage:
    code: StageCode
    layouts: Layouts
    takes: Kind = ("rows",)
    gives: Kind = ()
    writes_to_input: bool = False
    classifier: Stage | None = None
    """The rest of the model, if the last stage keeps it. The logits are then what is carried."""

    def __call__(
        self, backbone: nn.Module, carried: Carried, image_size: Sequence[int]
    ) -> tuple[Tensor, Carried]:
        """The feature map at the end of this stage, and what the next stage needs."""
        if self.writes_to_input:  # the map that the last stage gave must stay as it was
            carried = tree_map_only(Tensor, Tensor.clone, carried)
        output, carried = self.code.function(backbone, *carried)
        if self.classifier is not None:
            carried = (self.classifier(backbone, carried, image_size)[0],)
        return feature_map(output, self.layouts, image_size), carried


@dataclass(frozen=True)
class Cut:
    """A backbone's stages. Its forward may read `self.training`, so each mode has its own."""

    training: tuple[Stage, ...]
    eval: tuple[Stage, ...]
    image_shape: tuple[int, ...]
    mode_switches: tuple[str, ...]
    """The modules whose mode chooses between the two."""
    checkpoint_switches: tuple[str, ...]
    """The entered modules whose own `grad_checkpointing` code the stages have replaced."""
    kept: tuple[str, ...] | None = None
    """The backbone's own children and parameters that the stages use. Unknown to version 0.1.0."""
    dropped: tuple[str, ...] = ()
    """The children and parameters that no stage uses, which were deleted."""
    removed: nn.Module | None = None
    """Everything that was deleted, for `restore`. Older pickles lack it."""
    called: tuple[str, ...] = ()
    """The modules that the stages call."""
    lengths: tuple[tuple[str, int], ...] = ()
    """The length of each list of layers whose loop the stages have unrolled."""

    @property
    def lost(self) -> tuple[str, ...]:
        """The paths of the deleted modules, at any depth."""
        if self.removed is None:
            return self.dropped
        return tuple([key.lstrip("/").replace("/", ".") for key in self.removed._modules])

    @property
    def keeps_classifier(self) -> bool:
        return self.eval[-1].classifier is not None

    def stages(self, backbone: nn.Module) -> tuple[Stage, ...]:
        modes = [backbone.get_submodule(name).training for name in self.mode_switches]
        if any(modes) and not all(modes):
            raise RuntimeError(
                f"The backbone modules {self.mode_switches} were traced together, so they must all "
                "be in training mode or all in eval mode. Their children may differ."
            )
        return self.training if modes[0] else self.eval

    def wants_checkpointing(self, backbone: nn.Module) -> bool:
        return any(
            backbone.get_submodule(name).grad_checkpointing for name in self.checkpoint_switches
        )
