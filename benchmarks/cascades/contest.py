"""Make a job's cascades and its peers, then score and time them all on the test photos."""

import copy
import resource
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import peers
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

import occamnets
from cascades.jobs import Case, Job, keep_rows

BATCH_SIZE = 32


def contest(job: Job, out: Path) -> dict[str, Any]:
    cascades, results = {}, {}
    for name, case in job.cases.items():
        cascades[name], results[name] = _speed_up(job, case)
        cascades[name].save(out / name)
        print(f"{name}\n{cascades[name].report}\n", flush=True)

    variants = _peers(job) | {
        name: lambda images, fast=fast: fast(images).logits.numpy()
        for name, fast in cascades.items()
    }
    # Shuffled, as photos come in service: a batch of one class is all easy or all hard.
    loader = DataLoader(
        job.test, BATCH_SIZE, shuffle=True, generator=torch.Generator().manual_seed(0)
    )
    batches = list(loader)
    logits, seconds = _in_turn(variants, [images for images, _ in batches])
    labels = torch.cat([labels for _, labels in batches])
    original = logits["float"]

    for name, case in job.cases.items():
        columns = torch.arange(original.shape[1]) if case.all_classes else torch.tensor(job.columns)
        truth = columns[original[:, columns].argmax(dim=1)]
        scores = {}
        for variant in (v for v in variants if v == name or v not in cascades):
            own = logits[variant] if variant == name else logits[variant][:, columns]
            answers = columns[own.argmax(dim=1)]
            scores["cascade" if variant == name else variant] = {
                "ms": 1e3 * seconds[variant] / len(labels),
                "accuracy": float((answers == labels).double().mean()),
                "agreement": float((answers == truth).double().mean()),
            }
        results[name]["original_accuracy"] = float((truth == labels).double().mean())
        results[name] |= {"test": scores, "test_photos": len(labels), "targets": case.targets}
    return results


def _speed_up(job: Job, case: Case) -> tuple[occamnets.Cascade, dict[str, Any]]:
    def collate(pairs: list[tuple[Tensor, int]]) -> Any:
        renumbered = [(image, job.columns.index(label)) for image, label in pairs]
        return default_collate(pairs if case.all_classes else renumbered)

    model = job.model if case.all_classes else keep_rows(copy.deepcopy(job.model), job.columns)
    loader, start = DataLoader(job.calibration, BATCH_SIZE, collate_fn=collate), perf_counter()
    fast = occamnets.speed_up(model, loader, progress=True, **case.arguments)
    report = fast.report.to_dict()
    return fast, {
        "seconds_taken": perf_counter() - start,
        "peak_gb_so_far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "report": {name: value for name, value in report.items() if name != "curve"},
    }


def _peers(job: Job) -> dict[str, peers.Classify]:
    """With all of the classes, which costs them under 1% of their time."""
    step = len(job.calibration) // 64
    photos = torch.stack([job.calibration[i * step][0] for i in range(64)])
    with tempfile.TemporaryDirectory() as folder:
        file = peers.export_plain(job.plain, photos, Path(folder))
        found = {
            "float": peers.onnx_runtime(file),
            "int8": peers.onnx_int8(file, photos, job.transformer),
            "OpenVINO int8": peers.openvino_int8(file, photos, job.transformer),
        }
        for size in job.other_sizes:
            resize = partial(F.interpolate, size=size, mode="bilinear", antialias=True)
            file = peers.export_plain(job.plain, resize(photos), Path(folder))
            int8 = peers.onnx_int8(file, resize(photos))
            found[f"int8 at {size} px"] = lambda x, int8=int8, resize=resize: int8(resize(x))
    return found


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
