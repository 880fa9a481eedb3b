"""What one run trains, and the scales at which it can."""

from dataclasses import dataclass, replace
from typing import Literal

from occamnets.training.loop import MethodChoice, MethodName, Schedule
from occamnets.training.options import RECIPES, TrainingRecipe


@dataclass(frozen=True)
class Experiment:
    data: Literal["biased_mnist", "coco_on_places", "bar", "imagenet100"]
    network: str  # a preset's name; without "occam_", the standard model beside it
    method: MethodName = "erm"
    ablation: Literal["one_exit", "equal_weights", "no_cam"] | None = None
    p_bias: float | None = None  # the scale's own, if None
    share: float = 1.0  # of the training images
    strength: float | None = None  # the recipe's own, if None

    @property
    def plain(self) -> bool:
        return not self.network.startswith("occam_")

    @property
    def name(self) -> str:
        parts = [self.data, self.network, self.method, self.ablation]
        parts += [self.p_bias and f"p{self.p_bias}", self.share < 1 and f"share{self.share}"]
        parts += [self.strength is not None and f"strength{self.strength:.3g}"]
        return "-".join(filter(None, parts))


@dataclass(frozen=True)
class Scale:
    name: str
    seeds: int
    p_bias: float
    recipes: dict[str, TrainingRecipe]
    generated_images: int | None = None  # in each split; as many as the paper's, if None

    def resolve(self, experiment: Experiment) -> Experiment:
        """So that tables which ask for the same run in different words share it."""
        strength = self.method(experiment).strength
        return replace(
            experiment,
            p_bias=None if experiment.p_bias == self.p_bias else experiment.p_bias,
            strength=None
            if experiment.method == "erm" or isinstance(strength, tuple)
            else strength,
        )

    def method(self, experiment: Experiment) -> MethodChoice:
        recipe = self.recipes[experiment.data]
        return recipe.method(experiment.method, experiment.plain, experiment.strength)


_DIGITS = RECIPES["biased_mnist"]
_SMALL = {
    "biased_mnist": replace(
        _DIGITS,
        schedule=Schedule(4, 0.05),
        size=64,
        strengths={**_DIGITS.strengths, "pgi": (1, 0.5)},  # from the table pgi_weights
    ),
    "coco_on_places": replace(RECIPES["coco_on_places"], schedule=Schedule(20, 0.01)),
    "bar": replace(RECIPES["bar"], schedule=Schedule(4, 1e-3, 0.01), batch_size=32, size=128),
}
_TINY = {
    name: replace(recipe, schedule=replace(recipe.schedule, epochs=2), batch_size=16, size=32)
    for name, recipe in RECIPES.items()
}
SCALES = {
    "paper": Scale("paper", 5, 0.95, RECIPES),
    "small": Scale("small", 3, 0.75, _SMALL),
    "tiny": Scale("tiny", 1, 0.95, _TINY, generated_images=160),  # to rehearse a command
}
