"""`occamnets train --method refit`, and the `linear` recipe: last layers on frozen features."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from occamnets._common.folders import claiming
from occamnets._common.progress import WithProgress
from occamnets.commands.splits import training_splits
from occamnets.commands.train.trained import Plan, Trained, run_preprocessing
from occamnets.data.dataset import check_images_open, labelled_images, read_splits
from occamnets.data.images import image_hashes
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource, Sample, Splits, abridged, class_names, fingerprint
from occamnets.debias import FrozenFeatures, Refitted, refit
from occamnets.debias.refitting.frozen import Source
from occamnets.debias.refitting.reader import LayerReader
from occamnets.inference.cascade import Cascade
from occamnets.model import saving
from occamnets.model.blueprint import Blueprint
from occamnets.model.net import OccamNet
from occamnets.model.wrap import wrap
from occamnets.runs.folder import check_free
from occamnets.runs.plain import Backbone, OnFeatures, read_plain
from occamnets.runs.run import Run, describe_data, load_run
from occamnets.runs.trained_on import read_trained_on
from occamnets.runs.writer import RunWriter, check_room_to_train
from occamnets.training.frozen import cached_features
from occamnets.training.models import build_plain, ends_in_linear, names_a_folder
from occamnets.training.options import RefitOptions
from occamnets.training.validation import Selector


def train_refit(
    data: DataSource,
    out: Path,
    options: RefitOptions,
    accelerator: Accelerator,
    *,
    overwrite: bool,
    cache: Path | None,
    workers: int,
    on_start: Callable[[Plan], None],
) -> Trained:
    """Held-out folds choose everything, so the validation images only give a score."""
    splits = training_splits(data, options.seed, out)
    balanced = _balanced_samples(data, options.balanced, splits) if options.balanced else []
    training = _without(balanced, splits["train"])
    groups = _groups_of(training)
    with claiming(out):
        check_free(out, "trained model", overwrite)
        run, blueprint = _open(options, splits)
        run = replace(run, data=describe_data(data, splits, out))
        check_room_to_train(run.model.requires_grad_(False), out)
        paths = [sample.path for sample in splits["train"] + splits["val"] + balanced]
        check_images_open(paths, progress=True)
        run = replace(run, preprocessing=run_preprocessing(run.preprocessing, options, paths))
        run.model.to(accelerator.device)
        plan = Plan(run, splits, out, frozen=True)
        on_start(plan)

        read = partial(_features, run, blueprint, cache, options.batch_size, workers)
        refitted = refit(
            run.model,
            balanced=read(balanced) if balanced else None,  # first, as a bad label stops it soonest
            batches=read(training),
            groups=groups,
            strength=options.strength,
            restyle=options.method == "refit",
            seed=options.seed,
        )
        selector = Selector(options.select, splits)
        epoch = selector.score(1, selector.validate(run, options.batch_size, workers, accelerator))
        run = replace(run, groups=_describe_groups(refitted, groups))
        hashes = set(image_hashes([sample.path for sample in training + balanced]))
        if names_a_folder(options.model):
            hashes |= read_trained_on(Path(options.model))
        RunWriter(run, blueprint, out, hashes, cache).keep(epoch)
    return Trained(replace(plan, run=run), [epoch], refitted)


def _open(options: RefitOptions, splits: Splits) -> tuple[Run, Blueprint]:
    classes = class_names(splits)
    if names_a_folder(options.model):
        model, preprocessing, blueprint = _trained(Path(options.model), classes, options)
    else:
        torch.manual_seed(0)  # the same weights for every --seed, so that runs can share a cache
        model, preprocessing, blueprint = build_plain(
            options.model, len(classes), pretrained=True, size=options.size
        )
    if not options.plain and not isinstance(model, OccamNet):
        model = _with_exits(model, options.exits, preprocessing.size)
    elif options.plain and not ends_in_linear(model, preprocessing.size):
        raise ValueError(
            f"{options.model} does not end in one linear layer that can be fitted. Drop "
            "--plain, or train it with --recipe pretrained."
        )
    run = Run(model.eval(), classes, preprocessing, asdict(options), {}, fingerprint(splits))
    return run, blueprint


def _with_exits(model: nn.Module, exits: Sequence[str] | None, size: int) -> OccamNet:
    """Keeps the model's own head if that has more to it than pooling and the layer to refit."""
    wrapped = partial(wrap, model, exits, example_input=torch.empty(1, 3, size, size))
    if ends_in_linear(model, size):
        kept = wrapped(keep_head=True)
        if not LayerReader(kept, (3, size, size)).only_pools:
            return kept
    return wrapped(keep_head=False)


def _trained(
    folder: Path, classes: list[str], options: RefitOptions
) -> tuple[nn.Module, Preprocessing, Blueprint]:
    run = load_run(folder)
    if options.pretrained or options.size not in (None, run.preprocessing.size):
        raise ValueError(f"{folder} has its own weights and size. Drop --pretrained and --size.")
    if run.classes != classes:
        raise ValueError(
            f"{folder} has the classes {abridged(run.classes)}, and the data {abridged(classes)}. "
            "Give data with the same classes, or name a model and add --pretrained."
        )
    if isinstance(run.model, OnFeatures | Cascade):
        raise ValueError(f"{folder} has no last layer to refit. Give the model it was made from.")
    if options.seed != run.options["seed"]:
        warnings.warn(
            f"{folder} was trained with --seed {run.options['seed']}. With another, validation "
            "images may be ones that it learned.",
            stacklevel=2,
        )
    if not isinstance(run.model, OccamNet):
        return run.model, run.preprocessing, read_plain(folder)[1]
    if options.plain or options.exits:
        raise ValueError(f"{folder} has its own exits. Drop --plain and --exits.")
    if not run.options.get("pretrained") and run.options.get("recipe") != "linear":
        warnings.warn(
            f"{folder} was trained from scratch, and owes much of its accuracy to heads that a "
            "refit replaces. Compare the two runs, or start from --pretrained weights.",
            stacklevel=2,
        )
    blueprint = saving.find_blueprint(run.model)
    assert blueprint is not None  # it has just been built from one
    return run.model, run.preprocessing, blueprint


def _features(
    run: Run,
    blueprint: Blueprint,
    cache: Path | None,
    batch_size: int,
    workers: int,
    samples: list[Sample],
) -> FrozenFeatures:
    images = labelled_images(samples, run.classes, run.preprocessing)  # checks the labels
    batches = WithProgress(DataLoader(images, batch_size, num_workers=workers), "Features")
    if cache is None:
        return FrozenFeatures.of(run.model, batches)
    source = Source(batches, (3, run.preprocessing.size, run.preprocessing.size))
    reader = LayerReader.of(run.model, source.image_shape)
    layers = replace(blueprint, name=f"{blueprint.name} at {list(reader.channels)}")
    rows = cached_features(
        Backbone(reader, run.preprocessing, layers),
        [sample.path for sample in samples],
        cache,
        may_replace=False,
        batch_size=batch_size,
        workers=workers,
    ).rows
    labels = torch.tensor([run.classes.index(sample.label) for sample in samples])
    return FrozenFeatures(rows, labels, reader.channels, reader.num_classes, source=source)


def _balanced_samples(data: DataSource, path: str, splits: Splits) -> list[Sample]:
    """All of its images but a test split. A table is read with DATA's columns and image folder."""
    source = DataSource(Path(path), skip_bad_files=data.skip_bad_files)
    if source.path.is_file() and data.path.is_file():
        source = replace(data, path=source.path)
    found = read_splits(source, with_test=False)
    if not (samples := [sample for each in found.values() for sample in each]):
        raise ValueError(f"{path} has only a test split, which is never trained on. Give others.")
    own = {sample.path.resolve() for sample in samples}
    if both := [sample.path for sample in splits["val"] if sample.path.resolve() in own]:
        warnings.warn(
            f"{len(both):,} of the balanced images, such as {both[0]}, are validation images too, "
            "so validation accuracy will be too high.",
            stacklevel=2,
        )
    return samples


def _without(balanced: list[Sample], training: list[Sample]) -> list[Sample]:
    """An image in both sets could fall into two folds, and be scored by a fit that saw it."""
    taken = {sample.path.resolve() for sample in balanced}
    rest = [sample for sample in training if sample.path.resolve() not in taken]
    if not rest:
        raise ValueError("--balanced holds all of the training images. Give a small, balanced set.")
    return rest


def _groups_of(samples: list[Sample]) -> list[str] | None:
    groups = [sample.group for sample in samples if sample.group is not None]
    if groups and len(groups) < len(samples):
        warnings.warn(
            f"Only {len(groups):,} of the {len(samples):,} training images have a group, so the "
            "groups are found from the images instead. Fill in the rest to use yours.",
            stacklevel=2,
        )
    return groups if len(groups) == len(samples) else None


def _describe_groups(refitted: Refitted, given: list[str] | None) -> dict[str, Any] | None:
    found = refitted.found
    if not refitted.adjusted or (found and not found.likely):
        return None
    return {
        "source": "shallow" if found else "data",
        "count": len(set(found.groups.tolist() if found else given or ())),
        "minority_images": refitted.against_images,
    }
