"""What decides the result of `occamnets train`."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from occamnets.training.objective import MethodChoice, MethodName
from occamnets.training.recipes import RECIPES, RecipeName, TrainingRecipe

Selection = Literal["accuracy", "class-balanced", "group-balanced", "worst-group"]


@dataclass(frozen=True)
class Options:
    """Each field is the command's option of that name. Older runs lack those with defaults."""

    model: str
    pretrained: bool
    size: int | None
    exits: list[str] | None
    max_head_width: int | None
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    tau: float
    augment: bool
    seed: int
    recipe: RecipeName = "default"
    plain: bool = False
    method: MethodName = "erm"
    strength: float | None = None
    jtt: bool = False
    select: Selection = "accuracy"

    def __post_init__(self) -> None:
        if self.plain and (self.exits or self.max_head_width):
            raise ValueError("A --plain model has no exits. Drop --exits and --max-head-width.")
        if self.strength is not None and self.method == "erm":
            raise ValueError("--strength sets a debiasing method's. Choose one with --method.")
        if self.jtt and not self.method_choice.needs_groups:
            raise ValueError(f"--method {self.method} uses no groups. Drop --jtt.")

    @classmethod
    def over_recipe(cls, recipe: RecipeName, **given: Any) -> Options:
        """Those given as None are the recipe's."""
        named = RECIPES[recipe]
        defaults = vars(named.schedule) | vars(named)
        given = {name: defaults.get(name) if v is None else v for name, v in given.items()}
        return cls(recipe=recipe, **given)

    @property
    def training(self) -> TrainingRecipe:
        named = RECIPES[self.recipe]
        return replace(
            named,
            schedule=replace(
                named.schedule, epochs=self.epochs, lr=self.lr, weight_decay=self.weight_decay
            ),
            batch_size=self.batch_size,
            tau=self.tau,
            augmentation=named.augmentation if self.augment else "none",
        )

    @property
    def method_choice(self) -> MethodChoice:
        return RECIPES[self.recipe].method(self.method, self.plain, self.strength)

    def check_resumes(self, started_with: dict[str, Any], out: Path) -> None:
        defaults = {f.name: f.default for f in fields(self) if f.default is not MISSING}
        for name, value in (defaults | started_with).items():
            if name != "epochs" and value != getattr(self, name):
                raise ValueError(
                    f"{out} was started with --{name.replace('_', '-')} = {value}, not "
                    f"{getattr(self, name)}. Resume with the same options; only --epochs may "
                    "change."
                )
