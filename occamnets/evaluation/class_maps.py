"""Where in an image a model found its answer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from occamnets._common.probe import evaluating, placement
from occamnets.backbone.stage import feature_map
from occamnets.backbone.survey import Survey
from occamnets.model.net import OccamNet


class ClassMaps:
    """An OccamNet's class maps, or a plain model's last feature map times the logit's gradient.

    For pooling and one linear layer, that is the class map but for its scale and offset.
    """

    def __init__(self, model: nn.Module, size: int) -> None:
        self._model = model
        self._site = None
        if not isinstance(model, OccamNet):
            sites = Survey(model, torch.empty(1, 3, size, size)).blocks()
            self._site = next((site for site in reversed(sites) if len(site.layouts) == 1), None)

    def __call__(self, image: Tensor, answer: int, exit: int) -> Tensor | None:
        """`(1, H, W)`, unless the model has no feature map that bears on its logits."""
        model, batch = self._model, image[None].to(*placement(self._model))
        with evaluating(model):
            if not isinstance(model, OccamNet):
                return self._by_gradient(batch, answer)
            with torch.no_grad():
                return model.forward_exits(batch).cam(exit, answer).float().cpu()

    @torch.enable_grad()
    def _by_gradient(self, batch: Tensor, answer: int) -> Tensor | None:
        if self._site is None:
            return None
        kept: list[Tensor] = []

        def keep(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            kept.append(output.detach().requires_grad_())
            return kept[0].clone()  # a later layer may work in place

        with self._model.get_submodule(self._site.endpoint.name).register_forward_hook(keep):
            (gradient,) = torch.autograd.grad(self._model(batch)[0, answer], kept)
        products = feature_map(gradient * kept[0].detach(), self._site.layouts, batch.shape[2:])
        return products.sum(dim=1).float().cpu() if products.any() else None
