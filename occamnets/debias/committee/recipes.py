"""The committee's settings: our own, and those that the paper published for four data sets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Settings:
    members: int = 30
    draws: int | None = None  # for each member's subset; by default ten times the classes
    bootstrap: bool = True  # else every member has every sample
    alpha: float = 0.02
    distillation: float = 0.6  # the paper's lambda
    temperature: float = 1.0
    scale: float = 64.0
    lr: float = 1e-3
    batch_size: int = 64
    warmup_epochs: int = 3
    epochs: int = 30  # the warm-up's among them

    def __post_init__(self) -> None:
        for name in ("members", "draws", "alpha", "temperature", "scale", "lr", "batch_size"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        if not 0 <= self.distillation <= 1:
            raise ValueError(f"distillation must be from 0 to 1, not {self.distillation}.")
        if not 0 <= self.warmup_epochs < self.epochs:
            raise ValueError(
                f"The main classifier trains only after {self.warmup_epochs} warm-up epoch(s), so "
                f"{self.epochs} epoch(s) leave it none. Train for more."
            )


RECIPES = {
    "default": Settings(),
    "celeba": Settings(
        members=40, draws=600, temperature=2.5, scale=150, lr=6e-3, batch_size=256, warmup_epochs=5
    ),
    "bar": Settings(draws=60, distillation=0.9, epochs=350),
    "nico": Settings(draws=100, epochs=100),
    "imagenet9": Settings(
        draws=720, scale=180, lr=1e-4, batch_size=128, warmup_epochs=5, epochs=100
    ),
}


def settings_for(recipe: str, **changes: Any) -> Settings:
    if recipe not in RECIPES:
        raise ValueError(f"LWBC has no recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
    known = vars(RECIPES[recipe])
    if unknown := changes.keys() - known:
        raise TypeError(f"LWBC has no setting {min(unknown)!r}. Choose from: {', '.join(known)}.")
    return replace(RECIPES[recipe], **changes)
