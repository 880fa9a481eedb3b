"""The folder of a saved cascade. Each large file has its checksum in its name."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets._common.copying import is_plain, plain_copy, unwrapped
from occamnets._common.files import read_whole, reporting_damage, writing
from occamnets._common.probe import Shape, agree, model_name, placement, probing
from occamnets.backends import BACKENDS
from occamnets.backends.modules import Classifier, StepModules, bare_copy
from occamnets.backends.step import ONNX_RUNTIME, Step, linked, precision_name
from occamnets.model.blueprint import Blueprint, matching_blueprints
from occamnets.model.net import OccamNet
from occamnets.serve.engine import needs_model
from occamnets.serve.results import Report
from occamnets.store.formats import (
    CASCADE,
    CONFIG,
    LARGE_FILES,
    TRAINED_ON_FILE,
    WEIGHTS_FILE,
    SplitHashes,
    check_can_hold,
    checksum,
    read_hashes,
    read_weights,
    write_hashes,
    write_weights,
)
from occamnets.store.model import (
    find_blueprint,
    fixed_pattern,
    gives_saved_signatures,
    read_model,
    write_occamnet,
)
from occamnets.store.round_trip import check_round_trip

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
    taught: dict[int, str] = field(default_factory=dict)  # those of the others, by size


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
            if not (dtype := getattr(torch, entry.dtype)).is_floating_point:
                raise ValueError(f"{entry.dtype} is no dtype for a model")
            saved_model = _inside(folder, entry.folder), entry.blueprint, dtype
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
        raise ValueError("a step goes on from features that the step before does not give")
    if unknown := {step.runtime for step in steps} - BACKENDS.keys():
        raise ValueError(f"this version has no runtime {min(unknown)!r:.40}")


def _stem(position: int, step: Step) -> str:
    return f"taught-{step.size}" if needs_model([step]) else f"step-{position}"


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name or not any(map(Path(name).match, _LARGE_FILES)):
        raise ValueError(f"{name!r} is not the name of a cascade's file")
    return folder / name


def _write_model(model: nn.Module, report: Report, folder: Path) -> _ModelEntry:
    def new_folder(model: nn.Module) -> Path:
        state = {key: value.cpu() for key, value in model.state_dict().items()}
        (inner := folder / f"model-{checksum(state)}").mkdir()
        return inner

    if isinstance(model, OccamNet):
        model = model if is_plain(model) else plain_copy(model)
        check_round_trip(model, is_called=False)
        write_occamnet(model, inner := new_folder(model), blueprint := find_blueprint(model))
    else:
        signature, inner = _signature(model, report.image_shape), new_folder(model)
        write_weights(inner / WEIGHTS_FILE, model.state_dict(), signature)
        blueprint = _plain_blueprint(model, report, signature)
    if blueprint is None:
        warnings.warn(
            f"{model_name(model)} is not a stock timm or torchvision model, and has steps in "
            "torch. Open the folder with Cascade.load(folder, model=...), giving a model built as "
            "this one was.",
            stacklevel=4,
        )
    return _ModelEntry(inner.name, blueprint, precision_name(placement(model)[1]))


def _plain_blueprint(model: nn.Module, report: Report, signature: Tensor) -> Blueprint | None:
    known = {"num_classes": report.num_classes}
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for blueprint in matching_blueprints(model, report.image_shape, known):
            rebuilt = blueprint.build().to(*placement(model))
            unmatched = rebuilt.load_state_dict(model.state_dict(), strict=False)
            if not any(unmatched) and agree(_signature(rebuilt, report.image_shape), signature):
                return blueprint
    return None


def _read_model(
    folder: Path,
    blueprint: Blueprint | None,
    dtype: torch.dtype,
    report: Report,
    given: nn.Module | None,
) -> nn.Module:
    remedy = "Pass Cascade.load(folder, model=...), giving a model built as the saved one was."
    if given is None and blueprint is None:
        raise ValueError(f"The cascade in {folder.parent} is not of a stock model. {remedy}")
    has_exits = (folder / CONFIG.name).exists()
    is_wrapped = given is not None and isinstance(unwrapped(given), OccamNet)
    if has_exits and not is_wrapped:
        model: Any = read_model(folder, given)[0].requires_grad_(False)
        _check_classes(folder.parent, report.num_classes, model.num_classes)
        return model
    state, signature = read_weights(folder / WEIGHTS_FILE)
    if signature is not None and not has_exits:  # then it is one row of logits
        built = blueprint.arguments if blueprint else {}
        for stated in (report.num_classes, built.get("num_classes", report.num_classes)):
            _check_classes(folder.parent, stated, len(signature))
    if given is None:
        remedy = f"If {CASCADE.name} was edited, restore it. {remedy}"
    with torch.random.fork_rng([]):
        model = bare_copy(cast(Blueprint, blueprint).build() if given is None else given).to(dtype)
    if has_exits and not dict(model.named_parameters()).keys() <= state.keys():
        model = plain_copy(model)  # as it was written
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"The weights in {folder} do not fit. {remedy}\n{error}") from error
    if is_wrapped:
        _check_classes(folder.parent, report.num_classes, model.num_classes)
        is_same = gives_saved_signatures(model, folder)
    else:  # in this order, since the tolerance goes by the second one's dtype
        is_same = signature is None or agree(signature, _signature(model, report.image_shape))
    if not is_same:
        raise ValueError(f"This model computes something else with the saved weights. {remedy}")
    return model


def _check_classes(folder: Path, stated: int, saved: int) -> None:
    with reporting_damage(folder / CASCADE.name):
        if stated != saved:
            raise ValueError(f"num_classes is {stated!r:.20}, and the saved model has {saved:,}")


def _signature(model: nn.Module, shape: Shape) -> Tensor:
    with probing(model):
        return Classifier(model)(fixed_pattern(model, shape))[0]
