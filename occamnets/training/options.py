"""What decides the result of each trainer. A field is the command's option of that name."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from occamnets.data.preprocessing import Fit
from occamnets.debias.committee import Settings, settings_for
from occamnets.sources.names import names_a_folder, takes_one_size
from occamnets.training.objective import MethodChoice, MethodName
from occamnets.training.recipes import RECIPES, RecipeName, TrainingRecipe

Selection = Literal["accuracy", "class-balanced", "group-balanced", "conflicting", "worst-group"]
Method = Literal[MethodName, "lwbc", "refit"]
GROUP_SELECTIONS = ("group-balanced", "conflicting", "worst-group")
GROUP_SOURCES = {
    "data": "from the data",
    "jtt": "inferred by JTT",
    "committee": "from a committee",
    "shallow": "found by a shallow layer",
}
_SETTING_FLAGS = {
    "refit": "--strength",
    "sd": "--sd-decay",
    "upweight": "--upweight-gamma",
    "gdro": "--gdro-step",
    "pgi": "--pgi-weight",
}
_OF_THE_LOOP = (
    *("epochs", "lr", "weight_decay", "tau", "max_head_width", "jtt", "committee"),
    *("resume", "precision", "several_processes"),
)


@dataclass(frozen=True)
class TrainOptions:
    """Of `occamnets train`, by backpropagation. Older runs lack the fields with defaults."""

    model: str
    pretrained: bool
    size: int | None
    exits: list[str] | None
    max_head_width: int | None
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    tau: float | None
    augment: bool
    seed: int
    recipe: RecipeName = "default"
    plain: bool = False
    method: MethodName = "erm"
    strength: float | None = None  # the method's own setting, under its name in saved runs
    jtt: bool = False
    select: Selection = "accuracy"
    committee: str | None = None
    fit: Fit | None = None

    def __post_init__(self) -> None:
        if self.jtt and self.committee:
            raise ValueError("--jtt and --committee both infer groups. Choose one.")
        if self.plain and (self.exits or self.max_head_width):
            raise ValueError("A --plain model has no exits. Drop --exits and --max-head-width.")
        if self.jtt and not self.method_choice.needs_groups:
            raise ValueError(f"--method {self.method} uses no groups. Drop --jtt.")
        if self.training.freeze_backbone and not self.pretrained:
            raise ValueError(f"--recipe {self.recipe} freezes the backbone. Add --pretrained.")
        if self.training.freeze_backbone and self.method == "pgi":
            raise ValueError("PGI trains the backbone, which is frozen. Add --recipe finetune.")

    @classmethod
    def over_recipe(cls, recipe: RecipeName | None, **given: Any) -> TrainOptions:
        """Those given as None are the recipe's."""
        recipe = recipe or ("pretrained" if given["pretrained"] else "default")
        if given["plain"] and given["tau"] is not None:
            raise ValueError("A --plain model has no gates. Drop --tau.")
        if recipe not in RECIPES:
            raise ValueError(f"--recipe {recipe} is the committee's. Add --method lwbc.")
        defaults = vars(RECIPES[recipe].schedule) | vars(RECIPES[recipe])
        if given["plain"] and defaults["plain_lr"]:
            defaults["lr"] = defaults["plain_lr"]
        if given["pretrained"] and takes_one_size(given["model"]):
            defaults["size"] = None
        return cls(recipe=recipe, **_own(cls, given, defaults))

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


@dataclass(frozen=True)
class LwbcOptions:
    """Of `occamnets train --method lwbc`."""

    model: str
    pretrained: bool
    size: int | None
    recipe: RecipeName
    epochs: int
    batch_size: int
    lr: float
    members: int
    draws: int | None
    select: Selection
    seed: int
    method: Literal["lwbc"] = "lwbc"
    fit: Fit | None = None

    def __post_init__(self) -> None:
        self.settings  # noqa: B018 (checks them before any features are made)

    @classmethod
    def over_recipe(cls, recipe: RecipeName | None, **given: Any) -> LwbcOptions:
        """Those given as None are the recipe's."""
        del given["plain"], given["augment"]  # it is plain and unaugmented whatever they say
        recipe = recipe or "default"
        return cls(recipe=recipe, **_own(cls, given, vars(settings_for(recipe))))

    @property
    def settings(self) -> Settings:
        names = ("epochs", "batch_size", "lr", "members", "draws")
        return settings_for(self.recipe, **{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class RefitOptions:
    """Of `occamnets train --method refit`, and of the `linear` recipe: an ordinary fit."""

    model: str
    pretrained: bool
    size: int | None
    fit: Fit | None
    exits: list[str] | None
    plain: bool
    method: Literal["erm", "refit"]
    strength: float
    balanced: str | None
    batch_size: int
    seed: int
    select: Selection
    recipe: Literal["linear"] = "linear"

    def __post_init__(self) -> None:
        if not (self.pretrained or names_a_folder(self.model)):
            raise ValueError(
                "Only the last layers are fitted, so the backbone must be trained already. Add "
                "--pretrained, or give --model the folder of a run."
            )
        if self.plain and self.exits:
            raise ValueError("A --plain model has no exits. Drop --exits.")
        if self.select != "accuracy":
            raise ValueError("There are no epochs to choose among. Drop --select.")

    @classmethod
    def over_recipe(cls, recipe: RecipeName | None, **given: Any) -> RefitOptions:
        """Those given as None are the recipe's."""
        del given["augment"]  # it is unaugmented whatever that says
        if recipe not in (None, "linear"):
            raise ValueError(f"--method refit has no use for --recipe {recipe}. Drop it.")
        defaults: dict[str, Any] = {"batch_size": 16, "strength": 1.0}
        if given["method"] != "refit":
            defaults["strength"] = 0.0
            if not (names_a_folder(given["model"]) or takes_one_size(given["model"])):
                defaults["size"] = RECIPES["pretrained"].size
        return cls(**_own(cls, given, defaults))


def method_setting(method: Method, **by_method: float | None) -> float | None:
    """The value of the one option that is this method's. The others must not have been set."""
    for other, value in by_method.items():
        if value is not None and other != method:
            own = f", or give {_SETTING_FLAGS[method]}" if method in _SETTING_FLAGS else ""
            raise ValueError(f"{_SETTING_FLAGS[other]} is for --method {other}. Drop it{own}.")
    return by_method.get(method)


def options_to_train(
    recipe: RecipeName | None, how: dict[str, Any], **given: Any
) -> TrainOptions | LwbcOptions | RefitOptions:
    """`how` has `resume`, `precision` and `several_processes`, which only the loop takes."""
    method = given["method"]
    if given["balanced"] and method != "refit":
        raise ValueError("--balanced gives images to refit on. Add --method refit.")
    if recipe is None and method == "erm" and given["pretrained"]:
        recipe = "linear"
    if method not in ("lwbc", "refit"):
        if recipe != "linear":
            return TrainOptions.over_recipe(recipe, **given)
        _check_needs_no_loop(given | how)
    if how["resume"]:
        raise ValueError(f"{method} starts again from its features. Use --overwrite for --resume.")
    if how["precision"] or how["several_processes"]:
        raise ValueError(
            f"{method} runs in one process, in float32. Drop `accelerate launch` and --precision."
        )
    return (LwbcOptions if method == "lwbc" else RefitOptions).over_recipe(recipe, **given)


def _check_needs_no_loop(given: dict[str, Any]) -> None:
    asking = [_flag(name) for name in _OF_THE_LOOP if _is_set(given[name])]
    asking += ["--select"] * (given["select"] != "accuracy")
    asking += [f"--method {given['method']}"] * (given["method"] != "erm")
    if asking:
        raise ValueError(
            f"{asking[0].replace('--several-processes', '`accelerate launch`')} needs a training "
            "loop, and the linear recipe, which is the default with --pretrained, has none. Add "
            "--recipe pretrained to train the exits, or --recipe finetune to train every layer."
        )


@dataclass(frozen=True)
class PretrainOptions:
    """Of `occamnets pretrain`."""

    model: str
    pretrained: bool
    size: int | None
    epochs: int
    batch_size: int
    lr: float
    least_crop: float
    seed: int
    fit: Fit | None = None


def check_resumes(
    options: TrainOptions | PretrainOptions, checkpoint: dict[str, Any], out: Path, same_data: bool
) -> None:
    defaults = {f.name: f.default for f in fields(options) if f.default is not MISSING}
    started_with = defaults | checkpoint["options"]
    if started_with.get("select") == "unbiased":  # as older checkpoints name it
        started_with["select"] = "group-balanced"
    for name, value in vars(options).items():
        was = started_with.get(name, value)
        # A committee's folder may move, and its votes are compared with the data.
        may_differ = name == "epochs" or (name == "committee" and was and value)
        if value != was and not may_differ:
            flag = _SETTING_FLAGS[started_with["method"]] if name == "strength" else _flag(name)
            raise ValueError(
                f"{out} was started with {flag} = {was}, not {value}. Resume with the same "
                "options; only --epochs may change."
            )
    if not same_data:
        raise ValueError(
            f"{out} was started on other images, labels or groups. Resume with the same data, or "
            "choose another --out."
        )
    if options.epochs < (done := checkpoint["trainer"]["epochs_done"]):
        raise ValueError(
            f"{out} has trained for {done} epochs already, which is more than --epochs "
            f"{options.epochs}. Ask for {done} or more, or start again with --overwrite."
        )


def _own(kind: type, given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The options that are fields of `kind`. Any other must not have been set."""
    names = {field.name for field in fields(kind)}
    for name, value in given.items():
        if name not in names and _is_set(value):
            raise ValueError(f"--method {given['method']} has no use for {_flag(name)}. Drop it.")
    return {n: defaults.get(n) if v is None else v for n, v in given.items() if n in names}


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
