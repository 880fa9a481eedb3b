"""Load any folder that this package wrote, and save a model or a cascade."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from occamnets._common.copying import unwrapped
from occamnets._common.files import read_whole, reporting_damage, writing
from occamnets._common.probe import check_single_label, model_name, record_example
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.hub import HubModel
from occamnets.model.metadata import (
    as_metadata,
    calibration_of,
    metadata_of,
    remember,
    resized,
    serving_shape,
)
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.serve.folder import saved_files
from occamnets.serve.results import OperatingPoint
from occamnets.serve.routers import Cascade
from occamnets.store.formats import (
    CASCADE,
    CASCADE_PLOT,
    CHECKPOINT,
    CONFIG,
    CURVE_FILE,
    RUN,
    TRAINED_ON_FILE,
    WEIGHTS_FILE,
    SplitHashes,
    check_can_hold,
    has_ours,
    holds_cascade,
    kind_of,
    read_weights,
    warn_of_stale_files,
    write_hashes,
)
from occamnets.store.model import Saveable, blueprint_in, count_classes, read_backbone
from occamnets.store.run import (
    Run,
    check_class_count,
    parse_description,
    read_description,
    read_run,
)


def load(folder: str | os.PathLike[str], backbone: nn.Module | None = None) -> Any:
    """Load the model from any folder that occamnets wrote, in eval mode. Nothing is unpickled.

    It returns an `OccamNet`, a `Cascade`, a plain model, or the backbone that `occamnets pretrain`
    trained. The model remembers its classes and preprocessing, for `save`, `speed_up` and
    `export_onnx`.

    Args:
        folder: The folder to read.
        backbone: The model as it was before `wrap` or `speed_up`, if `save` warned that it is not a
            stock one. Its weights are not used. The result is on its device, or else on the CPU.
    """
    path = Path(folder)
    if (kind := kind_of(path)) == "cascade":
        return Cascade.load(path, model=backbone)
    if kind == "pretrained backbone":
        return read_whole(path, lambda: read_backbone(path).model)
    return read_run(path, backbone).model


def load_run(folder: str | os.PathLike[str], backbone: nn.Module | None = None) -> Run:
    """Load a saved model or cascade together with its class names and preprocessing.

    ```python
    run = occamnets.load_run("my-model")
    label = run.classes[run.model(run.read("photo.jpg")).argmax()]  # for a cascade, take .logits
    ```

    Args:
        folder: A folder that was saved with its classes and preprocessing.
        backbone: As in `load`.
    """
    run = read_saved(Path(folder), backbone)
    if missing := [name for name in ("classes", "preprocessing") if getattr(run, name) is None]:
        raise ValueError(
            f"{folder} was saved without its {' and '.join(missing)}. Save it again with "
            f"occamnets.save(model, folder, {', '.join(f'{name}=...' for name in missing)}), or "
            "with `occamnets save`."
        )
    return run


def read_saved(folder: Path, backbone: nn.Module | None = None) -> Run:
    """Read a model or a cascade. Its classes and preprocessing are None where it has none."""
    if not holds_cascade(folder):
        return read_run(folder, backbone)
    cascade = Cascade.load(folder, model=backbone)
    metadata, description = cascade.metadata, parse_description({})
    # The metadata is the user's, who may have other uses for these names.
    with suppress(ValueError):
        known = ("options", "data_fingerprint", "data")
        description = parse_description({name: metadata[name] for name in known & metadata.keys()})
    with suppress(ValueError, TypeError):
        description["preprocessing"] = Preprocessing.of(metadata.get("preprocessing"))
    if isinstance(classes := metadata.get("classes"), list):
        description["classes"] = list(map(str, classes))
    with reporting_damage(folder / CASCADE.name):
        check_class_count(description, cascade.num_classes)
    return Run(cascade, **description, hashes=SplitHashes(cascade.trained_on))


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Any = None,
) -> None:
    """Save an OccamNet, a cascade or a plain classifier to a folder, atomically.

    ```python
    occamnets.save(model, "my-model", classes=dataset.classes, preprocessing=validation_transform)
    ```

    A stock timm or torchvision backbone then loads from the folder alone, offline. For any other
    this warns, and `load` needs `backbone=`. Pruned and parametrised weights are saved as plain
    ones.

    Args:
        model: The model to save. It remembers the classes and preprocessing for later calls.
        folder: Where to write. A model that was saved there is replaced.
        classes: The class names, in the order of the logits. One logit has two: no, then yes. By
            default, those that the model remembers, or those of its timm or Hugging Face config.
        preprocessing: How a photo becomes the model's input: anything that `Preprocessing.of`
            takes. The default is found as for `classes`.

    Raises:
        FileExistsError: The folder holds another kind of model, another model's training run, or
            another program's files of the same names.
        ValueError: The exits were edited, so `load` would build a different model.
    """
    if isinstance(model, Cascade):
        model.save(folder, classes=classes, preprocessing=preprocessing)
        return
    if any(isinstance(each, OccamNet) for each in unwrapped(model).modules()):
        check_occamnet(model, "save")
    save_model(unwrapped(model), Path(folder), classes, preprocessing)


def save_model(
    model: nn.Module,
    folder: Path,
    classes: Sequence[str] | None,
    preprocessing: Any,
    point: OperatingPoint | None = None,
    hashes: SplitHashes | None = None,
) -> None:
    """Write a model and its `run.json`, the curve of any `point`, and any training `hashes`."""
    check_single_label(model)
    if preprocessing is None:
        shape = serving_shape(model)
    else:
        shape = (preprocessing := Preprocessing.of(preprocessing)).shape
        record_example(model, torch.empty(1, *shape))  # whose error names a size that it refuses
    count = count_classes(model, shape)
    metadata = metadata_of(model, count, shape) | as_metadata(count, classes, preprocessing)
    if classes is not None and "preprocessing" not in metadata:
        metadata |= as_metadata(count, None, _as_published(model))
    saved, calibration = Saveable.checked(model, shape), calibration_of(model)
    outdated: list[str] = []
    with writing(folder, outdated) as draft:
        files = [CONFIG.name, WEIGHTS_FILE]
        # Another program's run.json may stay, if ours would say nothing.
        if metadata or has_ours(folder, RUN.name) or not (folder / RUN.name).exists():
            files.append(RUN.name)
        check_can_hold(folder, "trained model", files)
        had_model, earlier = kind_of(folder), _description_to_replace(folder)
        if earlier["calibration"] not in (None, calibration):
            outdated.append(CURVE_FILE)
        saved.write(draft)
        if RUN.name in files:
            RUN.write(
                draft, _kept(earlier, saved, folder) | metadata | {"calibration": calibration}
            )
        if point is not None:
            point.plot(draft / CURVE_FILE)
        if hashes and hashes.train:  # or commands would score the copy on its training images
            write_hashes(hashes, draft)
    remember(model, metadata)
    if had_model:
        warn_of_stale_files(folder)
    saved.warn_unless_stock()


def _as_published(model: nn.Module) -> Preprocessing | None:
    """The preprocessing of a fine-tuned timm model's config, at the size that it was trained at."""
    shape = getattr(model, "served_shape", None)
    if found := shape and resized(getattr(model, "pretrained_cfg", None), shape):
        warnings.warn(
            f"Saving timm's preprocessing for {model_name(model)}, at the size that it was trained "
            f"at: {found}. If your validation images were prepared otherwise, pass preprocessing=.",
            stacklevel=4,
        )
    return found or None


def _description_to_replace(folder: Path) -> dict[str, Any]:
    try:
        return read_description(folder)
    except ValueError:  # it is damaged, and may be saved over unless training wrote it
        if has_ours(folder, TRAINED_ON_FILE) or has_ours(folder, CHECKPOINT.name):
            raise
        return parse_description({})


def _kept(earlier: dict[str, Any], saved: Saveable, folder: Path) -> dict[str, Any]:
    """Keep the folder's `earlier` description only if the model's parameters are the same."""
    with suppress(OSError, ValueError, KeyError):
        state = read_weights(folder / WEIGHTS_FILE)
        is_same = all(each.cpu().equal(state[key]) for key, each in saved.model.named_parameters())
        if is_same and (blueprint_in(saved.config) or not earlier["data_fingerprint"]):
            return earlier
    if earlier["data_fingerprint"]:
        raise FileExistsError(
            f"{folder} holds a trained model with the history of its training, which does not fit "
            "another. Choose another folder. Nothing was written."
        )
    return parse_description({})


def save_cascade(cascade: Cascade, source: Run, out: Path) -> None:
    """Write a cascade with its plot, and with what `read_saved` needs of the `source` run."""
    cascade.trained_on = source.hashes.train
    cascade.metadata |= {
        # These two let the splits of a run without hashes be drawn again.
        "options": {name: source.options[name] for name in ("model", "seed")},
        "data_fingerprint": source.data_fingerprint,
        "data": source.data,  # its `cues` tell each class's majority group
    }
    with writing(out, saved_files(out)) as draft:
        cascade.save(draft, classes=source.classes, preprocessing=source.preprocessing)
        cascade.report.plot(draft / CASCADE_PLOT)
    warn_of_stale_files(out)


HubModel.save_folder, HubModel.load_folder = save, load
