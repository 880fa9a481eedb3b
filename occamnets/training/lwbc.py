"""`occamnets train --method lwbc`: from labelled image files to a run folder."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from occamnets.data.groups import bias_conflicting
from occamnets.data.samples import Sample, class_names, fingerprint
from occamnets.debias import LWBC, Consensus
from occamnets.evaluation.outcomes import plain_outcomes
from occamnets.training.checkpoint import CHECKPOINT_FILE
from occamnets.training.feature_cache import FEATURES_FILE, cached_features
from occamnets.training.findings import Findings, name_within, write_findings
from occamnets.training.frozen import open_backbone
from occamnets.training.models import names_a_folder
from occamnets.training.options import Options
from occamnets.training.plain_files import OnFeatures
from occamnets.training.run import Run
from occamnets.training.run_writer import (
    History,
    RunWriter,
    best_epoch,
    check_free,
    check_holds_no_backbone,
    describe_start,
)
from occamnets.training.splits import training_splits
from occamnets.training.validation import Selector


def train_lwbc(
    data: Path,
    out: Path,
    options: Options,
    device: torch.device,
    *,
    overwrite: bool,
    cache: Path | None,
    workers: int,
    on_start: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """Keep in `out` the epoch that is best on validation data. Nothing is replaced before that."""
    check_holds_no_backbone(out)
    check_free(out, overwrite)
    if cache and (cache.is_dir() or out.resolve().is_relative_to(cache.resolve())):
        raise ValueError(f"--features names a file, such as {FEATURES_FILE}, not a folder.")
    splits = training_splits(data, options.seed)
    classes, samples = class_names(splits), splits["train"] + splits["val"]
    selector = Selector(options.select, splits)
    torch.manual_seed(options.seed)
    backbone = open_backbone(options.model, options.pretrained, options.size)
    if not (options.pretrained or names_a_folder(options.model)):
        warnings.warn(
            "LWBC freezes the backbone, and this one is untrained. Add --pretrained, or give "
            "--model the folder that `occamnets pretrain` wrote.",
            stacklevel=2,
        )
    backbone.model.to(device)
    features = cached_features(
        backbone,
        [sample.path for sample in samples],
        cache or out / FEATURES_FILE,
        may_replace=cache is None,
        batch_size=options.batch_size,
        workers=workers,
    )
    run = Run(
        backbone.model, classes, backbone.preprocessing, asdict(options), {}, fingerprint(splits)
    )
    overview = describe_start(run, splits, out) | {"features_computed": features.computed}
    on_start(overview)

    numbers = {name: number for number, name in enumerate(classes)}
    sizes = [len(splits["train"]), len(splits["val"])]
    labels = torch.tensor([numbers[sample.label] for sample in samples]).split(sizes)
    rows = features.rows.to(device).split(sizes)
    lwbc, history = _fit(rows, labels, len(classes), options, selector)
    findings = _findings(lwbc.consensus, data, splits["train"], features.hashes[: sizes[0]])
    run = replace(run, model=OnFeatures(backbone.model, lwbc.classifier))
    write_findings(findings, out)
    RunWriter(run, backbone.blueprint_for(len(classes)), out).keep(best_epoch(history))
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)  # of a run that this one replaces
    overview["committee"] = findings.summary()
    return overview | {"validation": best_epoch(history), "history": history}


def _fit(
    features: Sequence[Tensor],
    labels: Sequence[Tensor],
    num_classes: int,
    options: Options,
    selector: Selector,
) -> tuple[LWBC, History]:
    """Of each pair, the first is for training and the second for validation."""
    settings, history = options.committee_settings, History()

    def score(classifier: nn.Module) -> float:
        figures = selector.figures(plain_outcomes(classifier(features[1]), labels[1]))
        history.append({"epoch": settings.warmup_epochs + len(history) + 1, **figures})
        return figures.get("score", figures["accuracy"])

    lwbc = LWBC(
        features[0], labels[0], num_classes=num_classes, seed=options.seed, **asdict(settings)
    )
    return lwbc.fit(score, progress=True), history


def _findings(
    consensus: Consensus, data: Path, training: list[Sample], hashes: list[int]
) -> Findings:
    conflicting = bias_conflicting(training, training)
    return Findings(
        **vars(consensus),
        paths=[name_within(data, sample.path) for sample in training],
        labels=[sample.label for sample in training],
        hashes=hashes,
        conflicting=None if None in conflicting else list(map(bool, conflicting)),
    )
