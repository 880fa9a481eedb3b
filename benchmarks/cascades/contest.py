"""Make a job's cascades and its peers, then score and time them all on the test photos."""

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
from torch.utils.data import DataLoader

import occamnets
from cascades.jobs import Job
from occamnets.backends.pytorch import Classifier

BATCH_SIZE = 32


def contest(job: Job, out: Path) -> dict[str, Any]:
    cascades, results = {}, {}
    for minutes in dict.fromkeys([0, job.teach_minutes]):
        name = f"taught {minutes} min" if minutes else ""
        cascades[name], results[name] = _speed_up(job, minutes)
        cascades[name].save(out / (name or "untaught"))
        print(f"{cascades[name].report}\n", flush=True)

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
    answers = {name: each.argmax(dim=1) for name, each in logits.items()}
    scores = {
        name: {
            "ms": 1e3 * seconds[name] / len(labels),
            "accuracy": float((answers[name] == labels).double().mean()),
            "agreement": float((answers[name] == answers["float"]).double().mean()),
        }
        for name in variants
    }
    others = {name: each for name, each in scores.items() if name not in cascades}
    for name, result in results.items():
        test = others | {"cascade": scores[name]}
        result |= {"test": test, "test_photos": len(labels), "targets": job.targets}
    return results


def _speed_up(job: Job, minutes: float) -> tuple[occamnets.Cascade, dict[str, Any]]:
    start = perf_counter()
    fast = occamnets.speed_up(
        job.model,
        DataLoader(job.calibration, BATCH_SIZE),
        teach_minutes=minutes,
        teach_on=DataLoader(job.train, BATCH_SIZE) if minutes else None,
    )
    report = fast.report.to_dict()
    return fast, {
        "seconds_taken": perf_counter() - start,
        "peak_gb_so_far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "report": {k: v for k, v in report.items() if k not in ("curve", "classes")},
    }


def _peers(job: Job) -> dict[str, peers.Classify]:
    plain, step = Classifier(job.model), len(job.calibration) // 64
    photos = torch.stack([job.calibration[i * step][0] for i in range(64)])
    with tempfile.TemporaryDirectory() as folder:
        file = peers.export_plain(plain, photos, Path(folder))
        found = {
            "float": peers.onnx_runtime(file),
            "int8": peers.onnx_int8(file, photos, job.tokens),
            "OpenVINO int8": peers.openvino_int8(file, photos, job.tokens),
        }
        for size in job.other_sizes:
            resize = partial(F.interpolate, size=size, mode="bilinear", antialias=True)
            file = peers.export_plain(plain, resize(photos), Path(folder))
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
