"""The ways to fit a frozen backbone's last layers, scored on a set of photos."""

from typing import Any

import torch
import torch.nn.functional as F
from recorded import Figures
from torch import Tensor, nn

from occamnets import debias
from occamnets.training.recipes import RECIPES
from shifted.photos import PhotoSet

SCORED = ("val", "test", "familiar")


def measure_plain(
    photos: PhotoSet, lr: float, seed: int, taught: PhotoSet | None = None
) -> Figures:
    """The last layer, trained on `taught` or `photos` as `--pretrained --plain --lr LR` does."""
    torch.manual_seed(seed)
    recipe, training = RECIPES["pretrained"], (taught or photos).features("train")
    rows, size, epochs = training.classifier_input, recipe.batch_size, recipe.schedule.epochs
    layer, steps = nn.Linear(rows.shape[1], len(photos.classes)), len(rows) // size
    optimizer = torch.optim.AdamW(layer.parameters(), lr, weight_decay=recipe.schedule.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(rows)).split(size)[:steps]:
            optimizer.zero_grad()
            F.cross_entropy(layer(rows[batch]), training.labels[batch]).backward()
            optimizer.step()
            schedule.step()
    figures: Figures = {}
    for part in SCORED:
        figures |= _score(photos, part, layer(photos.features(part).classifier_input).argmax(dim=1))
    return figures


def measure_refit(
    photos: PhotoSet, seed: int, groups: bool = False, balanced: bool = False, **options: Any
) -> Figures:
    """An OccamNet, routed by its gates."""
    result = debias.refit(
        photos.occamnet,
        photos.features("train"),
        groups=[photo.group for photo in photos.parts("train")] if groups else None,
        balanced=photos.features("val") if balanced else None,
        seed=seed,
        **options,
    )
    figures: Figures = {"shortcut": result.found.likely} if result.found else {}
    for part in SCORED:
        answers = result.answer(photos.features(part))
        figures |= _score(photos, part, answers.classes)
        figures[f"{part}, early"] = float((answers.exits < 3).float().mean())
    return figures


def _score(photos: PhotoSet, part: str, answers: Tensor) -> Figures:
    right = (answers == photos.features(part).labels).float()
    figures = {part: float(right.mean())}
    if part == "test" and photos.name == "styles":
        cells = [(photo.label, photo.group) for photo in photos.parts(part)]
        figures["test, worst group"] = min(
            float(right[[cell == each for each in cells]].mean()) for cell in set(cells)
        )
    return figures
