"""The folder of a saved cascade. Each large file has its checksum in its name."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from occamnets._common.files import checksum, read_whole, reporting_damage, writing
from occamnets.backends import BACKENDS
from occamnets.backends.modules import StepModules
from occamnets.backends.step import ONNX_RUNTIME, Step, linked
from occamnets.model.blueprint import Blueprint
from occamnets.serve.engine import needs_model
from occamnets.serve.results import Report
from occamnets.store.formats import (
    CASCADE,
    CONFIG,
    LARGE_FILES,
    TRAINED_ON_FILE,
    SplitHashes,
    check_can_hold,
    read_hashes,
    write_hashes,
)
from occamnets.store.model import (
    PlainConfig,
    Saveable,
    blueprint_in,
    check_dtype,
    count_classes,
    read_model,
)

_LARGE_FILES = (*LARGE_FILES, "step-*-????????.*")  # a backend chooses its own suffix


class CascadeParts(NamedTuple):
    """All that a cascade is made of."""

    report: Report
    built: Sequence[Any]  # for each step, what its backend built
    model: nn.Module | None  # if any step's backend needs it
    original: bytes | None  # the ONNX graph of the model as it was, where that is no step
    metadata: dict[str, Any]
    trained_on: frozenset[int] = frozenset()

    def modules(self, model: nn.Module) -> StepModules:
        """For the steps that run on `model`, which is the cascade's own or a copy."""
        modules = StepModules(model, self.report.image_shape)
        for step, built in zip(self.report.steps, self.built, strict=True):
            if step.taught and needs_model([step]):
                modules.taught[step.size] = built
        return modules


@dataclass(frozen=True)
class _ModelEntry:
    folder: str
    blueprint: Blueprint | None
    dtype: str


@dataclass(frozen=True)
class _Index:
    """What `cascade.json` holds."""

    graphs: list[str]  # the files of the steps that run without the model, in order
    model: _ModelEntry | None
    metadata: dict[str, Any]
    report: Report
    original: str | None = None
    taught: dict[int, str] = field(
        default_factory=dict
    )  # the weights of students in torch, by size


def write_cascade(parts: CascadeParts, folder: Path) -> None:
    with writing(folder, saved_files(folder)) as draft:
        check_can_hold(folder, "cascade")
        graphs, taught = [], {}
        for position, (step, built) in enumerate(zip(parts.report.steps, parts.built, strict=True)):
            if built is not None:
                name = BACKENDS[step.runtime].save(built, draft, _stem(position, step))
                if needs_model([step]):
                    taught[cast(int, step.size)] = name
                else:
                    graphs.append(name)
        original = None
        if parts.original is not None:
            original = BACKENDS[ONNX_RUNTIME].save(parts.original, draft, "original")
        model = None if parts.model is None else _write_model(parts.model, parts.report, draft)
        CASCADE.write(draft, _Index(graphs, model, parts.metadata, parts.report, original, taught))
        if parts.trained_on:
            write_hashes(SplitHashes(parts.trained_on), draft)


def saved_files(folder: Path) -> Iterator[str]:
    """The files of the cascade in `folder`, and no lookalike such as a user's model-20250101."""
    index = (folder / CASCADE.name).read_bytes() if (folder / CASCADE.name).is_file() else b""
    names = (path.name for pattern in _LARGE_FILES for path in folder.glob(pattern))
    yield from (name for name in names if os.fsencode(name) in index)
    yield TRAINED_ON_FILE


def read_cascade(folder: Path, given: nn.Module | None) -> CascadeParts:
    """`given` is a model to load the saved weights into, in place of one that is built by name."""
    return read_whole(folder, lambda: _read(folder, given))


def _read(folder: Path, given: nn.Module | None) -> CascadeParts:
    index = CASCADE.read(folder, _Index)
    steps, saved_model = index.report.steps, None
    with reporting_damage(folder / CASCADE.name):
        _check_steps(steps)
        standalone = [i for i, step in enumerate(steps) if not needs_model([step])]
        names = dict(zip(standalone, index.graphs, strict=True))
        for i, step in enumerate(steps):
            if step.taught and i not in names:
                names[i] = index.taught[cast(int, step.size)]
        files = {i: _inside(folder, name) for i, name in names.items()}
        spare = None if index.original is None else _inside(folder, index.original)
        if needs_model(steps):
            if (entry := index.model) is None:
                raise ValueError("it has steps in torch, and no model")
            check_dtype(entry.dtype)
            saved_model = _inside(folder, entry.folder), entry
    built = [
        BACKENDS[step.runtime].load(files[i], _stem(i, step)) if i in files else None
        for i, step in enumerate(steps)
    ]
    # Serving does not need the original, so it may have been deleted.
    original = BACKENDS[ONNX_RUNTIME].load(spare, "original") if spare and spare.exists() else None
    model = saved_model and _read_model(*saved_model, index.report, given)
    trained_on = read_hashes(folder).train
    return CascadeParts(index.report, built, model, original, index.metadata, trained_on)


def _check_steps(steps: Sequence[Step]) -> None:
    if not steps or not all(step.size and 0 <= step.threshold <= 1 for step in steps):
        raise ValueError("it needs steps, with sizes, and thresholds from 0 to 1")
    if not all(0 < step.temperature < math.inf and step.seconds > 0 for step in steps):
        raise ValueError("a temperature or a time is not a positive number")
    if any(a.after not in (None, b.after) for a, b in zip(steps, linked(steps), strict=True)):
        raise ValueError("a step continues from features that the step before does not give")
    if unknown := {step.runtime for step in steps} - BACKENDS.keys():
        raise ValueError(f"this version has no runtime {min(unknown)!r:.40}")


def _stem(position: int, step: Step) -> str:
    return f"taught-{step.size}" if needs_model([step]) else f"step-{position}"


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name or not any(map(Path(name).match, _LARGE_FILES)):
        raise ValueError(f"{name!r} is not the name of a cascade's file")
    return folder / name


def _write_model(model: nn.Module, report: Report, folder: Path) -> _ModelEntry:
    saved = Saveable.checked(model, report.image_shape, is_called=False)
    state = {key: value.cpu() for key, value in saved.model.state_dict().items()}
    (inner := folder / f"model-{checksum(state)}").mkdir()
    saved.write(inner)
    saved.warn_unless_stock()
    return _ModelEntry(inner.name, blueprint_in(saved.config), saved.config.dtype)


def _read_model(
    folder: Path, entry: _ModelEntry, report: Report, given: nn.Module | None
) -> nn.Module:
    config = None
    if not (folder / CONFIG.name).exists():  # earlier releases gave a plain model none
        config = PlainConfig(entry.blueprint, None, list(report.image_shape), entry.dtype)
    model = read_model(folder, given, config).requires_grad_(False)
    count, stated = count_classes(model, report.image_shape), report.num_classes
    with reporting_damage(folder.parent / CASCADE.name):
        if stated != count:
            raise ValueError(f"num_classes is {stated!r:.20}, and the saved model has {count:,}")
    return model
