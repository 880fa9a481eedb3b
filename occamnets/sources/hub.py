"""Open a model that timm or transformers saved: in a folder, or on Hugging Face's hub."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import timm
from huggingface_hub import hf_hub_download
from torch import nn

from occamnets._common.probe import MULTI_LABEL, check_problem_type
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.blueprint import create_timm_model, import_transformers
from occamnets.model.metadata import class_names

_HUB, _FOLDER = "hf-hub:", "local-dir:"
_CONFIG = "config.json"
# Each of timm's ids has a tag, as in timm/resnet18.a1_in1k.
_HUB_ID = re.compile(r"(?!torchvision/|timm/\w+$)\w[\w.-]*/\w[\w.-]*(@.+)?")


class Loaded(NamedTuple):
    """A model, and what its own files say about it. What they do not say is None."""

    model: nn.Module
    preprocessing: Preprocessing | None
    classes: list[str] | None = None
    has_classifier: bool = True


def load_hub_model(name: str, pretrained: bool, size: int | None) -> Loaded:
    """Load a folder or a hub id, without running any code that comes with the model."""
    config = _read_config(name)
    try:
        if "architecture" in config:
            return _from_timm(name, config, pretrained, size)
        return _from_transformers(name, pretrained)
    except Exception as error:  # each library has its own
        raise ValueError(f"Cannot open {name}: {_first_line(error)}.") from error


def names_a_hub_model(name: str) -> bool:
    if name.startswith((_HUB, _FOLDER)):
        return True
    if Path(name).is_dir():
        return holds_a_hub_model(Path(name))
    # If `runs` exists, `runs/typo` is a mistyped folder, and is not sent to the hub.
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.is_dir()


def holds_a_hub_model(folder: Path) -> bool:
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        return "architecture" in config or "model_type" in config
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def check_single_label_files(name: str, num_classes: int) -> None:
    """Refuse a model whose config says that it is for multi-label or regression tasks.

    A config with another number of classes describes a head that was replaced, and is ignored.
    """
    config = _read_config(name)
    if num_classes == config.get("num_classes", len(config.get("id2label") or range(2))):
        check_problem_type(name, problem_type(config), num_classes)


def problem_type(settings: Mapping[str, Any]) -> str | None:
    """Name a model's task as transformers does, from its settings or from timm's."""
    # With one label, that is yes or no. timm trains no regression.
    is_binary = settings.get("num_classes") == 1 or settings.get("task") == "multilabel"
    return settings.get("problem_type") or (MULTI_LABEL if is_binary else None)


def _without_prefix(name: str) -> str:
    return name.removeprefix(_HUB).removeprefix(_FOLDER)


def _locate(name: str) -> tuple[str, str | None, bool]:
    """Split a name into its folder or hub id, its revision, and whether it is a folder."""
    if name.startswith(_FOLDER) or Path(name).is_dir():
        return _without_prefix(name), None, True
    source, _, revision = _without_prefix(name).partition("@")
    return source, revision or None, False


def _read_config(name: str) -> dict[str, Any]:
    source, revision, is_local = _locate(name)
    try:
        folder = Path(source)
        file = folder / _CONFIG if is_local else hf_hub_download(source, _CONFIG, revision=revision)
        return json.loads(Path(file).read_bytes())
    except Exception as error:  # any of the ways in which a download fails
        where = "" if is_local else ", here or on Hugging Face's hub"
        raise ValueError(
            f"There is no folder {_without_prefix(name)} with a {_CONFIG} that can be read{where} "
            f"({_first_line(error)}). Check the name{'' if is_local else ' and the network'}."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _from_timm(name: str, config: dict[str, Any], pretrained: bool, size: int | None) -> Loaded:
    saved = config.get("pretrained_cfg", config)
    # timm writes the pooling beside `model_args`, and does not read it from there itself.
    arguments = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    arguments |= config.get("model_args") or {}
    if size and saved.get("fixed_input_size"):
        arguments["img_size"] = size
    *_, is_local = _locate(name)
    prefixed = (_FOLDER if is_local else _HUB) + _without_prefix(name)
    model: Any = create_timm_model(prefixed, arguments, pretrained)
    own = Preprocessing.of(timm.data.resolve_model_data_config(model))
    # timm fills in ImageNet's values for any that are left out.
    is_stated = saved.keys() >= {"input_size", "mean", "std", "crop_pct"}
    classes = class_names(model.pretrained_cfg.get("label_names"), model.num_classes)
    return Loaded(model, own if is_stated else None, classes, model.num_classes > 0)


def _from_transformers(name: str, pretrained: bool) -> Loaded:
    source, revision, is_local = _locate(name)
    transformers = import_transformers()
    options = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, **options)
    auto = transformers.AutoModelForImageClassification
    if pretrained:
        model, loaded = auto.from_pretrained(source, output_loading_info=True, **options)
        is_whole = not loaded["missing_keys"]
    else:
        model, is_whole = auto.from_config(config, trust_remote_code=False), False
    preprocessing = None
    # A model's own `save_pretrained` writes no processor.
    if not is_local or any(Path(source).glob("*processor_config.json")):
        processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
        preprocessing = Preprocessing.of(processor)
    classes = class_names(config.id2label, config.num_labels)
    return Loaded(model.float(), preprocessing, classes, is_whole)
