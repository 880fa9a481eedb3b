"""Where in an image a model found its answer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from occamnets._common.answers import choose_exits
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


def draw_class_maps(model: OccamNet, images: Tensor, labels: Tensor, file: Path) -> None:
    """A column for each image (0 to 1): the image, then each exit's map for the class it gave."""
    with evaluating(model), torch.no_grad():
        output = model.forward_exits(images.to(*placement(model)))
    images, answers = images.cpu(), output.exit_logits.argmax(dim=2)
    taken = choose_exits(output.gate_logits, model.thresholds)
    rows, columns = 1 + len(model.exits), len(images)

    figure = Figure(figsize=(1.3 * columns + 0.5, 1.5 * rows + 0.4), layout="constrained")
    figure.suptitle("Each exit's map for the class it answers. A frame marks the exit taken.")
    axes = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    axes[0, 0].set_ylabel("image")
    for i, image in enumerate(images):
        axes[0, i].imshow(image.permute(1, 2, 0).numpy())
        axes[0, i].set_title(f"label {labels[i]}", fontsize=10)
    for j, row in enumerate(axes[1:]):
        row[0].set_ylabel(f"exit {j}" if j else "exit 0 (biased)")
        maps = output.cam(j, answers[:, j]).float().cpu().clamp(min=0).numpy()
        for i, axis in enumerate(row):
            box = (0, 1, 0, 1)
            axis.imshow(images[i].amax(dim=0).numpy(), cmap="gray", extent=box)
            axis.imshow(maps[i], cmap="inferno", alpha=0.6, interpolation="bilinear", extent=box)
            right = int(answers[i, j]) == int(labels[i])
            title = f"{answers[i, j]}" if right else f"{answers[i, j]}, wrong"
            axis.set_title(title, fontsize=10, color="black" if right else "firebrick")
            if taken[i] == j:
                axis.spines[:].set(color="deepskyblue", linewidth=4)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
