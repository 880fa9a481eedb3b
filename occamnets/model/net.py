"""A backbone with exits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from occamnets._common.batches import check_images
from occamnets.backbone.probe import evaluating
from occamnets.backbone.stage import Carried, Cut
from occamnets.model.head import ExitHead, HeadOptions, HeadOutput
from occamnets.model.kept_head import KeptHead
from occamnets.model.output import OccamOutput
from occamnets.model.routing import choose_exits
from occamnets.model.timm_interface import TimmInterface


class OccamNet(TimmInterface, nn.Module):
    """A backbone with gated exits, as `wrap` and `load` return it.

    In training mode a call gives an `OccamOutput` for `OccamLoss`. In eval mode it gives plain
    logits, each row from the exit that its gates chose. Both run every stage on every row;
    `EarlyExit` gives the same answers and skips the work.

    Attributes:
        backbone: the wrapped model's modules, less those that no exit needs. Do not call it.
        exits: one head for each exit. `exits[j].gate` is its gate.
        exit_names: the backbone modules that the exits read.
        thresholds: a row leaves at the first exit j >= 1 whose gate probability is at least
            `thresholds[j]`, else at the last. 2.0 means never. Always float32.
        stop_gradient_hooks: the handles of the hooks that `wrap` set, by module name.
        served_shape: of the images that `calibrate` or `distill` last had, which `export_onnx`
            then takes.
    """

    backbone: nn.Module
    thresholds: Tensor
    served_shape: tuple[int, ...] | None = None
    backbone_frozen = False

    def __init__(
        self,
        backbone: nn.Module,
        cut: Cut,
        exits: Mapping[str, nn.Module],
        head_options: HeadOptions,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.exits = nn.ModuleList(exits.values())
        self.exit_names = list(exits)
        self.stop_gradient_hooks: dict[str, RemovableHandle] = {}
        classifier = cast(ExitHead, self.exits[0]).classifier
        self.num_classes = classifier.out_features
        self.register_buffer(
            "thresholds",
            torch.full((len(exits),), 0.5, dtype=torch.float32, device=classifier.weight.device),
        )
        self.cut = cut
        self._head_options = head_options

    def forward(self, images: Tensor) -> OccamOutput | Tensor:
        output = self.forward_exits(images)
        return output if self.training else output.logits

    def forward_exits(self, images: Tensor) -> OccamOutput:
        """Every exit's result, in either mode."""
        check_images(images)
        heads = self._run_exits(images) if images.shape[0] else self._run_on_nothing(images)
        exit_logits = torch.stack([head.logits for head in heads], dim=1)
        gate_logits = torch.stack([head.gate_logit for head in heads], dim=1)
        chosen = choose_exits(gate_logits, self.thresholds)
        return OccamOutput(
            exit_logits.gather(1, chosen[:, None, None].expand(-1, 1, self.num_classes))[:, 0],
            exit_logits,
            gate_logits,
            tuple(head.features for head in heads),
            tuple(head.class_weight for head in heads),
            tuple(head.class_bias for head in heads),
        )

    def freeze_backbone(self, freeze: bool = True) -> OccamNet:
        """Train only the exits: the backbone takes no gradients, and stays in eval mode.

        That keeps what a pretrained backbone learned. `False` frees all of its layers.
        """
        self.backbone_frozen = freeze
        if freeze:
            self.backbone.zero_grad()  # an optimiser moves any weight that has a gradient
        self.backbone.requires_grad_(not freeze).train(self.training and not freeze)
        return self

    def train(self, mode: bool = True) -> OccamNet:
        super().train(mode)
        if self.backbone_frozen:
            self.backbone.eval()
        return self

    def _run_exits(self, images: Tensor) -> list[HeadOutput]:
        asked = self.grad_checkpointing or self.cut.wants_checkpointing(self.backbone)
        recompute = asked and torch.is_grad_enabled()
        outputs = []
        carried: Carried = (images,)
        for stage, head in zip(self.cut.stages(self.backbone), self.exits, strict=True):
            arguments = (self.backbone, carried, images.shape[2:])
            if recompute:
                feature_map, carried = checkpoint(stage, *arguments, use_reentrant=False)
            else:
                feature_map, carried = stage(*arguments)
            kept = (carried, self.backbone) if isinstance(head, KeptHead) else ()
            outputs.append(head(feature_map, *kept))
        return outputs

    def _run_on_nothing(self, images: Tensor) -> list[HeadOutput]:
        """Many backbones fail on an empty batch, so run one blank image and keep no row of it."""
        with evaluating(self):
            outputs = self._run_exits(images.new_zeros(1, *images.shape[1:]))
        return [
            o._replace(logits=o.logits[:0], gate_logit=o.gate_logit[:0], features=o.features[:0])
            for o in outputs
        ]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        thresholds = self.thresholds
        super()._apply(fn, recurse)
        if self.thresholds.dtype != torch.float32:
            self.thresholds = thresholds.to(self.thresholds.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_cut": "cut", "_backbone_frozen": "backbone_frozen"}  # since version 0.1.0
        super().__setstate__({renamed.get(name, name): value for name, value in state.items()})

    def extra_repr(self) -> str:
        return f"exit_names={self.exit_names}"


def check_occamnet(model: object, user: str) -> None:
    if not isinstance(model, OccamNet):
        raise TypeError(
            f"{user} takes an OccamNet, not {type(model).__name__}. Pass what occamnets.wrap "
            "returned, without any DistributedDataParallel, EMA or torch.compile around it."
        )
