"""The part of a backbone between two cuts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from occamnets.backbone.code import StageCode
from occamnets.backbone.layout import Layouts, feature_map
from occamnets.backbone.rows import Kind

Carried = tuple[Any, ...]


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
    """Those that they do not, and that it therefore lost."""
    removed: nn.Module | None = None
    """All that it lost, for `pruning.restore`. Older pickles lack it."""
    called: tuple[str, ...] = ()
    """The modules that the stages call."""
    lengths: tuple[tuple[str, int], ...] = ()
    """Of each list that holds any of those. The stages have unrolled the loops over it."""

    @property
    def lost(self) -> tuple[str, ...]:
        """The paths of the modules that it lost, at any depth."""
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
