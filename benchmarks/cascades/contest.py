"""Make a job's cascades and its peers, then score and time them all on the test photos."""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import peers
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

import occamnets
from cascades.jobs import Case, Job
from cascades.photos import Splits
from occamnets.backends.modules import Classifier
from occamnets.backends.segments import ExitLogits

BATCH_SIZE = 32


def contest(job: Job, folder: Path, out: Path) -> dict[str, Any]:
    out.parent.mkdir(parents=True, exist_ok=True)
    splits = job.data(folder)
    model, cascades, results = job.train(job.weights, splits, out.with_suffix(".pt")), {}, {}
    classes = [str(label) for label in range(splits.classes)]
    for name, case in job.cases.items():
        cascades[name], results[name] = _speed_up(model, splits, case)
        cascades[name].save(out / name, classes=classes, preprocessing=splits.preprocessing)
        print(f"{cascades[name].report}\n", flush=True)

    routers = {"original": cascades[name].original(), **cascades}
    variants = _peers(model, splits, is_transformer="/" in job.weights)
    variants |= {name: partial(_logits, router) for name, router in routers.items()}
    batches = list(DataLoader(splits.test, BATCH_SIZE))
    logits, seconds = _in_turn(variants, [images for images, _ in batches])
    labels = torch.cat([labels for _, labels in batches])
    scores = {
        name: {
            "ms": 1e3 * seconds[name] / len(labels),
            "accuracy": float((logits[name].argmax(dim=1) == labels).double().mean()),
        }
        for name in variants
    }
    others = {name: each for name, each in scores.items() if name not in cascades}
    for name, result in results.items():
        result |= {"test": others | {"cascade": scores[name]}, "test_photos": len(labels)}
    return results


def _speed_up(model: nn.Module, splits: Splits, case: Case) -> tuple[occamnets.Cascade, Any]:
    start, photos = perf_counter(), range(case.photos or len(splits.calibration))
    teaches = "teach_minutes" in case.options
    fast = occamnets.speed_up(
        model,
        DataLoader(Subset(splits.calibration, photos), BATCH_SIZE),
        teach_on=DataLoader(splits.train, BATCH_SIZE) if teaches else None,
        **case.options,
    )
    return fast, {
        "minutes": (perf_counter() - start) / 60,
        "steps": {str(step): step.share for step in fast.steps},
        "over_best_single": fast.report.best_single.seconds / fast.report.cascade.seconds,
    }


def _logits(router: occamnets.Cascade, images: Tensor) -> np.ndarray:
    return router(images).logits.numpy()


def _peers(model: nn.Module, splits: Splits, is_transformer: bool) -> dict[str, peers.Classify]:
    if isinstance(model, occamnets.OccamNet):  # the plain model is its way to the last exit
        model = ExitLogits(model, [len(model.exits) - 1])
    photos = torch.stack([splits.calibration[i][0] for i in range(64)])
    with tempfile.TemporaryDirectory() as folder:
        file = peers.export_plain(Classifier(model), photos, Path(folder))
        return {
            "int8": peers.onnx_int8(file, photos, is_transformer),
            "OpenVINO int8": peers.openvino_int8(file, photos, is_transformer),
        }


def _in_turn(
    variants: dict[str, peers.Classify], batches: list[Tensor]
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """All variants take a batch before any takes the next, so they share the machine's drift."""
    logits, seconds = defaultdict(list), defaultdict(float)
    for classify in variants.values():
        classify(batches[0])
    for images in batches:
        for name, classify in variants.items():
            start = perf_counter()
            logits[name].append(classify(images))
            seconds[name] += perf_counter() - start
    return {name: torch.from_numpy(np.concatenate(each)) for name, each in logits.items()}, seconds
