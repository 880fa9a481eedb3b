"""The ways to fit a frozen backbone's last layers, scored on a set of photos."""

from statistics import mode
from typing import Any

import torch
from recorded import Figures
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import occamnets
from occamnets import debias
from occamnets.training.options import RECIPES
from shifted.photos import PhotoSet

SCORED = ("val", "test", "familiar")
_RECIPE = RECIPES["pretrained"]
_EPOCHS = _RECIPE.schedule.epochs


def measure_plain(
    photos: PhotoSet, lr: float, seed: int, taught: PhotoSet | None = None, epochs: int = _EPOCHS
) -> Figures:
    """The last layer, trained on `taught` or `photos` as `--pretrained --plain --lr LR` does."""
    torch.manual_seed(seed)
    training = (taught or photos).features("train")
    rows = TensorDataset(training.classifier_input, training.labels)
    layer = nn.Linear(training.classifier_input.shape[1], len(photos.classes))
    _train(layer, nn.CrossEntropyLoss(), rows, lr, epochs, seed)
    figures: Figures = {}
    for part in SCORED:
        figures |= _score(photos, part, layer(photos.features(part).classifier_input).argmax(dim=1))
    return figures


def measure_two_lines(photos: PhotoSet, lr: float, seed: int, epochs: int) -> Figures:
    """The loop of `measure_plain`, with `wrap` and `OccamLoss()`."""
    torch.manual_seed(seed)
    model = occamnets.wrap(photos.model().to(memory_format=torch.channels_last)).freeze_backbone()
    _train(model.train(), occamnets.OccamLoss(), photos.images("train"), lr, epochs, seed)
    router, figures = occamnets.EarlyExit(model.eval()), {}
    for part in ("test", "familiar"):
        answers = [router(images) for images, _ in DataLoader(photos.images(part), 16)]
        figures |= _score(photos, part, torch.cat([each.logits.argmax(dim=1) for each in answers]))
        figures[f"{part}, early"] = float((torch.cat([a.exit for a in answers]) < 3).float().mean())
    return figures


def _train(
    model: nn.Module, criterion: nn.Module, data: Dataset, lr: float, epochs: int, seed: int
) -> None:
    order = torch.Generator().manual_seed(seed)
    batches = DataLoader(data, _RECIPE.batch_size, shuffle=True, drop_last=True, generator=order)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr, weight_decay=_RECIPE.schedule.weight_decay
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * len(batches))
    for _ in range(epochs):
        for inputs, labels in batches:
            optimizer.zero_grad()
            criterion(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()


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
    figures |= {"focused": result.focused, "restyled": result.restyled}
    if result.found and photos.parts("train")[0].group:
        figures |= _precision_and_recall(photos, result.found.against)
    for part in SCORED:
        answers = result.answer(photos.features(part))
        figures |= _score(photos, part, answers.classes)
        figures[f"{part}, early"] = float((answers.exits < 3).float().mean())
    return figures


def _precision_and_recall(photos: PhotoSet, named: Tensor) -> Figures:
    """Of the training photos named as bias-conflicting, by their true groups."""
    training = photos.parts("train")
    usual = {c: mode(p.group for p in training if p.label == c) for c in photos.classes}
    true = torch.tensor([photo.group != usual[photo.label] for photo in training])
    return {
        "precision": float(true[named].float().mean()),
        "recall": float(named[true].float().mean()),
    }


def _score(photos: PhotoSet, part: str, answers: Tensor) -> Figures:
    right = (answers == photos.features(part).labels).float()
    figures = {part: float(right.mean())}
    if part == "test" and photos.parts(part)[0].group:
        cells = [(photo.label, photo.group) for photo in photos.parts(part)]
        figures["test, worst group"] = min(
            float(right[[cell == each for each in cells]].mean()) for cell in set(cells)
        )
    return figures
