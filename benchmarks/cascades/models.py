"""The trained models that users bring: fine-tuned with the two lines, or with a new last layer."""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

import occamnets
from cascades.photos import Splits
from occamnets._common.probe import classifier_of, logits_of

EPOCHS, RATE, BATCH_SIZE = 5, 1e-3, 32
FITTED_PHOTOS = 800


def fine_tuned(name: str, splits: Splits, file: Path) -> nn.Module:
    """Its weights are kept in `file`."""
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True, num_classes=splits.classes)
    model, criterion = occamnets.wrap(model), occamnets.OccamLoss()
    if not file.exists():
        model.to(memory_format=torch.channels_last)
        loader = DataLoader(splits.train, BATCH_SIZE, shuffle=True, drop_last=True)
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, EPOCHS * len(loader))
        for images, labels in (batch for _ in range(EPOCHS) for batch in loader):
            images = images.flip(3).where(torch.rand(len(images), 1, 1, 1) < 0.5, images)
            with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
                loss = criterion(model(images.to(memory_format=torch.channels_last)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.to(memory_format=torch.contiguous_format).eval()


def with_fitted_layer(name: str, splits: Splits, file: Path) -> nn.Module:
    """A pretrained model, with a last layer from a logistic regression. That is kept in `file`."""
    if "/" in name:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(name).eval()
    else:
        model = timm.create_model(name, pretrained=True).eval()
    path, old = classifier_of(model)
    torch.manual_seed(0)
    last = nn.Linear(old.in_features, splits.classes)
    if not file.exists():
        model.set_submodule(path, nn.Identity())
        loader = DataLoader(Subset(splits.train, range(FITTED_PHOTOS)), 16)
        with torch.no_grad():
            found = [(logits_of(model(images)), labels) for images, labels in loader]
        _fit(last, *map(torch.cat, zip(*found, strict=True)))
        torch.save(last.state_dict(), file)
    last.load_state_dict(torch.load(file))
    model.set_submodule(path, last)
    return model


def _fit(layer: nn.Linear, features: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = 0.01 * features.var() * layer.weight.square().sum()
        (total := F.cross_entropy(layer(features), labels) + penalty).backward()
        return total.detach()

    optimizer.step(loss)
