"""The training recipes, and the checks that turn a command's arguments into a run's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from occamnets.data.preprocessing import Augmentation
from occamnets.debias.committee import RECIPES as LWBC_RECIPES
from occamnets.debias.committee import Settings, settings_for
from occamnets.sources.names import names_a_folder, takes_one_size
from occamnets.store.run import recorded_options
from occamnets.training.loop import MethodChoice, MethodName, Schedule

_DEFAULT_STRENGTHS = {"erm": 0.0, "sd": 0.1, "upweight": 1.0, "gdro": 0.01, "pgi": 0.5}
# Each method has its own flag for its setting, and a run records any of them as `strength`.
STRENGTH_OPTIONS = {
    "refit": "strength",
    "sd": "sd_decay",
    "upweight": "upweight_gamma",
    "gdro": "gdro_step",
    "pgi": "pgi_weight",
}
# The options that each kind of run takes, and records in its folder.
_RECORDED = {
    "backprop": "model pretrained size exits max_head_width epochs batch_size lr weight_decay tau "
    "augment seed recipe plain method strength jtt select committee fit",
    "lwbc": "model pretrained size recipe epochs batch_size lr members draws select seed method "
    "fit",
    "refit": "model pretrained size fit exits plain method strength balanced batch_size seed "
    "select recipe",
    "pretrain": "model pretrained size epochs batch_size lr least_crop seed fit",
}


class Options(SimpleNamespace):
    """The arguments that decide a run's result, named as in the command, with defaults filled."""


def train_options(arguments: Mapping[str, Any], several_processes: bool = False) -> Options:
    """Check the arguments of `occamnets train`, and take any that are None from the recipe."""
    given = {**arguments, "strength": _strength(arguments)}
    method, features, out = given["method"], given["features"], given["out"]
    if given["resume"]:  # their defaults may have changed since the run began
        started_with = recorded_options(out)
        given |= {n: started_with.get(n) for n in ("recipe", "size", "lr") if given[n] is None}
    if given["balanced"] and method != "refit":
        raise ValueError("--balanced gives images to refit on. Add --method refit.")
    if given["recipe"] is None and method == "erm" and given["pretrained"]:
        given["recipe"] = "linear"
    if method not in ("lwbc", "refit"):
        if given["recipe"] != "linear":
            return _backprop_options(given)
        _check_needs_no_loop(given, several_processes)
    if given["resume"]:
        raise ValueError(f"{method} starts again from its features. Use --overwrite for --resume.")
    if given["precision"] or several_processes:
        raise ValueError(
            f"{method} runs in one process, in float32. Drop `accelerate launch` and --precision."
        )
    options = _lwbc_options(given) if method == "lwbc" else _refit_options(given)
    if features and (features.is_dir() or out.resolve().is_relative_to(features.resolve())):
        raise ValueError("--features names a file, such as features.safetensors, not a folder.")
    return options


def options_of(kind: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """Pick the options that this kind of run takes, and refuse those that only another takes."""
    names = _RECORDED[kind].split()
    # A fit on frozen features never augments, and LWBC is always plain, so these do no harm.
    allowed = {*names, "augment", "plain"}
    for name in " ".join(_RECORDED.values()).split():
        if name not in allowed and _is_set(given.get(name)):
            raise ValueError(f"--method {given['method']} has no use for {flag(name)}. Drop it.")
    return Options(**{n: defaults.get(n) if given[n] is None else given[n] for n in names})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def lwbc_settings(options: Options) -> Settings:
    names = ("epochs", "batch_size", "lr", "members", "draws")
    return settings_for(options.recipe, **{name: getattr(options, name) for name in names})


def _backprop_options(given: dict[str, Any]) -> Options:
    name = given["recipe"] or ("pretrained" if given["pretrained"] else "default")
    if given["plain"] and given["tau"] is not None:
        raise ValueError("A --plain model has no gates. Drop --tau.")
    if name not in RECIPES:
        raise ValueError(f"--recipe {name} is for the biased committee. Add --method lwbc.")
    recipe = RECIPES[name]
    defaults = vars(recipe.schedule) | vars(recipe) | {"recipe": name}
    if given["plain"] and recipe.plain_lr:
        defaults["lr"] = recipe.plain_lr
    if given["pretrained"] and takes_one_size(given["model"]):
        defaults["size"] = None
    options = options_of("backprop", given, defaults)
    method = recipe.method(options.method, options.plain, options.strength)
    if options.jtt and options.committee:
        raise ValueError("--jtt and --committee both infer groups. Choose one.")
    if options.plain and (options.exits or options.max_head_width):
        raise ValueError("A --plain model has no exits. Drop --exits and --max-head-width.")
    if options.jtt and not method.needs_groups:
        raise ValueError(f"--method {method.name} uses no groups. Drop --jtt.")
    if recipe.freeze_backbone and not options.pretrained:
        raise ValueError(f"--recipe {name} freezes the backbone. Add --pretrained.")
    if recipe.freeze_backbone and method.name == "pgi":
        raise ValueError("PGI trains the backbone, which is frozen. Add --recipe finetune.")
    if given["features"]:
        raise ValueError(f"--method {method.name} has no use for --features. Drop it.")
    return options


def _lwbc_options(given: dict[str, Any]) -> Options:
    recipe = given["recipe"] or "default"
    options = options_of("lwbc", given, vars(settings_for(recipe)) | {"recipe": recipe})
    lwbc_settings(options)  # checks them before any features are computed
    return options


def _refit_options(given: dict[str, Any]) -> Options:
    """These serve the linear recipe too, which is a refit of strength 0."""
    if given["recipe"] not in (None, "linear"):
        raise ValueError(f"--method refit has no use for --recipe {given['recipe']}. Drop it.")
    model, is_refit = given["model"], given["method"] == "refit"
    defaults: dict[str, Any] = {"recipe": "linear", "batch_size": 16, "strength": float(is_refit)}
    if not (is_refit or names_a_folder(model) or takes_one_size(model)):
        defaults["size"] = RECIPES["pretrained"].size
    options = options_of("refit", given, defaults)
    if not (options.pretrained or names_a_folder(model)):
        raise ValueError(
            "Only the last layers are fitted, so the backbone must be trained already. Add "
            "--pretrained, or give --model a folder: a run, or what `occamnets save` makes of a "
            "checkpoint."
        )
    if options.plain and options.exits:
        raise ValueError("A --plain model has no exits. Drop --exits.")
    if options.select != "accuracy":
        raise ValueError("There are no epochs to choose among. Drop --select.")
    return options


def _strength(given: Mapping[str, Any]) -> float | None:
    """Return the chosen method's own setting, and refuse any other method's."""
    own = STRENGTH_OPTIONS.get(given["method"])
    for method, name in STRENGTH_OPTIONS.items():
        if given[name] is not None and name != own:
            instead = f", or give {flag(own)}" if own else ""
            raise ValueError(f"{flag(name)} is for --method {method}. Drop it{instead}.")
    return given[own] if own else None


def _check_needs_no_loop(given: dict[str, Any], several_processes: bool) -> None:
    names = "epochs lr weight_decay tau max_head_width jtt committee resume precision"
    asking = [flag(name) for name in names.split() if _is_set(given[name])]
    asking += ["`accelerate launch`"] * several_processes
    asking += ["--select"] * (given["select"] != "accuracy")
    asking += [f"--method {given['method']}"] * (given["method"] != "erm")
    if asking:
        raise ValueError(
            f"{asking[0]} needs a training loop, and the linear recipe, which is the default with "
            "--pretrained, has none. Add --recipe pretrained to train the exits, or --recipe "
            "finetune to train every layer."
        )


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


@dataclass(frozen=True)
class TrainingRecipe:
    """The settings that `--recipe` names, for training by backpropagation."""

    schedule: Schedule
    batch_size: int
    tau: float | None = None  # only the paper's have one, and they record the gates' targets
    augmentation: Augmentation = "none"
    size: int | None = None
    # Synthetic images are used whole, from 0 to 1; photos, as the model's library says.
    whole_images: bool = False
    freeze_backbone: bool = False
    # One linear layer needs a far higher rate than the exits' convolutions do.
    plain_lr: float | None = None
    # Each pair is for a plain model, and then for an OccamNet.
    strengths: Mapping[str, Sequence[float | Sequence[float]]] = field(default_factory=dict)
    group_adjustments: Sequence[float] = (0.0, 0.0)

    def method(self, name: MethodName, plain: bool, strength: float | None = None) -> MethodChoice:
        column = 0 if plain else 1
        own = self.strengths[name][column] if name in self.strengths else _DEFAULT_STRENGTHS[name]
        adjustment = self.group_adjustments[column] * (name == "gdro")
        return MethodChoice(name, own if strength is None else strength, adjustment)


_FROM_SCRATCH = TrainingRecipe(Schedule(10, 1e-3, 0.01), batch_size=64, augmentation="crop")

# Our own recipes, and then the paper's (its Table A14 and appendix A.10).
# The authors' PGI divides the KL by the number of classes, so here their weights are divided by it.
RECIPES: dict[str, TrainingRecipe] = {
    "default": _FROM_SCRATCH,
    "pretrained": TrainingRecipe(
        Schedule(6, 3e-3, 0.01),
        batch_size=32,
        size=320,
        freeze_backbone=True,
        plain_lr=0.1,
    ),
    "finetune": _FROM_SCRATCH,
    "biased_mnist": TrainingRecipe(
        Schedule(90, 1e-3, 5e-4, "adam", (50 / 90, 70 / 90)),
        batch_size=128,
        tau=0.5,
        size=160,
        whole_images=True,
        strengths={
            "sd": (0.1, 1e-3),
            "upweight": (2, 2),
            "gdro": (1e-3, 1e-3),
            "pgi": (100 / 10, 50 / 10),
        },
        group_adjustments=(0.5, 0.5),
    ),
    "coco_on_places": TrainingRecipe(
        Schedule(150, 0.1, 5e-4, "sgd", (100 / 150, 120 / 150, 140 / 150)),
        batch_size=64,
        tau=0.5,
        augmentation="shift",
        size=64,
        whole_images=True,
        strengths={
            "sd": ((0.1, 1e-3), (0.1, 1e-3)),
            "upweight": (1, 1),
            "gdro": (1e-3, 1e-4),
            "pgi": (50 / 9, 1 / 9),
        },
        group_adjustments=(1, 0.5),
    ),
    "bar": TrainingRecipe(
        Schedule(150, 5e-4, 5e-4, "adam", ()),
        batch_size=128,
        tau=0.1,
        augmentation="wide_crop",
        size=224,
        strengths={
            "sd": (0.1, 1e-3),
            "upweight": (1, 1),
            "gdro": (0.01, 0.01),
            "pgi": (10 / 6, 50 / 6),
        },
        group_adjustments=(0.01, 0.5),
    ),
    # The paper gives only tau. The rest is the usual recipe for a ResNet.
    "imagenet100": TrainingRecipe(
        Schedule(90, 0.1, 1e-4, "sgd", (1 / 3, 2 / 3)),
        batch_size=256,
        tau=0.1,
        augmentation="imagenet_crop",
        size=224,
    ),
}
# The linear recipe fits the last layers with no training loop, and so has no settings.
RECIPE_NAMES = tuple(dict.fromkeys(["default", "linear", *RECIPES, *LWBC_RECIPES]))
