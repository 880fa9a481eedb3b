"""What decides the result of `occamnets train`."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from occamnets.debias.committee.recipes import Settings, settings_for
from occamnets.training.objective import MethodChoice, MethodName
from occamnets.training.recipes import RECIPES, RecipeName, TrainingRecipe

Selection = Literal[
    "accuracy", "class-balanced", "group-balanced", "unbiased", "conflicting", "worst-group"
]
Method = Literal[MethodName, "lwbc"]
GROUP_SELECTIONS = ("group-balanced", "unbiased", "conflicting", "worst-group")
GROUP_SOURCES = {"data": "from the data", "jtt": "inferred by JTT", "committee": "from a committee"}

_COMMITTEES = ("epochs", "batch_size", "lr", "members", "draws")
_ONLY_FOR_LWBC = ("members", "draws")
_NOT_FOR_LWBC = ("exits", "max_head_width", "weight_decay", "tau", "strength", "jtt", "committee")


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
    method: Method = "erm"
    strength: float | None = None
    jtt: bool = False
    select: Selection = "accuracy"
    committee: str | None = None
    members: int | None = None
    draws: int | None = None

    def __post_init__(self) -> None:
        if self.method == "lwbc":
            self.committee_settings  # noqa: B018 (checks them before any features are made)
            return
        if self.jtt and self.committee:
            raise ValueError("--jtt and --committee both infer groups. Choose one.")
        if self.plain and (self.exits or self.max_head_width):
            raise ValueError("A --plain model has no exits. Drop --exits and --max-head-width.")
        if self.strength is not None and self.method == "erm":
            raise ValueError("--strength sets a debiasing method's. Choose one with --method.")
        if self.jtt and not self.method_choice.needs_groups:
            raise ValueError(f"--method {self.method} uses no groups. Drop --jtt.")
        if self.training.freeze_backbone and not self.pretrained:
            raise ValueError(f"--recipe {self.recipe} freezes the backbone. Add --pretrained.")
        if self.training.freeze_backbone and self.method == "pgi":
            raise ValueError("PGI trains the backbone, which is frozen. Add --recipe finetune.")

    @classmethod
    def over_recipe(cls, recipe: RecipeName | None, **given: Any) -> Options:
        """Those given as None are the recipe's."""
        method = given["method"]
        recipe = recipe or ("pretrained" if given["pretrained"] and method != "lwbc" else "default")
        for name in _NOT_FOR_LWBC if method == "lwbc" else _ONLY_FOR_LWBC:
            if given[name] is not None and given[name] is not False:
                raise ValueError(f"--method {method} has no use for {_flag(name)}. Drop it.")
        if given["plain"] and given["tau"] is not None:
            raise ValueError("A --plain model has no gates. Drop --tau.")
        if method == "lwbc":
            defaults = vars(settings_for(recipe))
        elif recipe in RECIPES:
            defaults = vars(RECIPES[recipe].schedule) | vars(RECIPES[recipe])
        else:
            raise ValueError(f"--recipe {recipe} is the committee's. Add --method lwbc.")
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
        assert self.method != "lwbc"
        return RECIPES[self.recipe].method(self.method, self.plain, self.strength)

    @property
    def committee_settings(self) -> Settings:
        return settings_for(self.recipe, **{name: getattr(self, name) for name in _COMMITTEES})

    def check_resumes(self, started_with: dict[str, Any], out: Path) -> None:
        defaults = {f.name: f.default for f in fields(self) if f.default is not MISSING}
        started_with = defaults | started_with
        if self.committee and started_with["committee"]:  # it may move; its votes are compared
            started_with["committee"] = self.committee
        check_same_options(vars(self), started_with, out)


def check_same_options(options: dict[str, Any], started_with: dict[str, Any], out: Path) -> None:
    for name, value in options.items():
        if name != "epochs" and value != started_with.get(name, value):
            raise ValueError(
                f"{out} was started with {_flag(name)} = {started_with[name]}, not {value}. Resume "
                "with the same options; only --epochs may change."
            )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
