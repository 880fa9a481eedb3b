"""The folder of a saved cascade. Each large file has its checksum in its name."""

from __future__ import annotations

import math
import os
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from occamnets._common.copying import is_plain, plain_copy
from occamnets._common.files import read_whole, reporting_damage, writing
from occamnets._common.probe import Shape, agree, model_name, placement, probing
from occamnets.model.blueprint import Blueprint, matching_blueprints
from occamnets.model.net import OccamNet
from occamnets.serve.passes import ONNX_RUNTIME, Classifier, bare_copy
from occamnets.serve.results import Report
from occamnets.serve.routers import Contents
from occamnets.store import model as occamnet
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
from occamnets.store.model import read_model
from occamnets.store.round_trip import check_round_trip


@dataclass(frozen=True)
class _ModelEntry:
    folder: str
    blueprint: Blueprint | None
    dtype: str


@dataclass(frozen=True)
class _Index:
    """What `cascade.json` holds."""

    graphs: list[str]
    model: _ModelEntry | None
    metadata: dict[str, Any]
    report: Report
    original: str | None = None
    taught: dict[int, str] = field(default_factory=dict)


def write(contents: Contents, folder: Path) -> None:
    with writing(folder, saved_files(folder)) as draft:
        check_can_hold(folder, "cascade")
        names = [_write_graph(f"step-{i}", graph, draft) for i, graph in contents.graphs.items()]
        original = (
            None
            if contents.original is None
            else _write_graph("original", contents.original, draft)
        )
        model = None
        if contents.model is not None:
            model = _write_model(contents.model, contents.report, draft)
        taught = {size: _write_taught(size, each, draft) for size, each in contents.taught.items()}
        index = _Index(names, model, contents.metadata, contents.report, original, taught)
        CASCADE.write(draft, index)
        if contents.trained_on:
            write_hashes(SplitHashes(contents.trained_on), draft)


def saved_files(folder: Path) -> Iterator[str]:
    """The files of the cascade in `folder`, and no lookalike such as a user's model-20250101."""
    index = (folder / CASCADE.name).read_bytes() if (folder / CASCADE.name).is_file() else b""
    names = (path.name for pattern in LARGE_FILES for path in folder.glob(pattern))
    yield from (name for name in names if os.fsencode(name) in index)
    yield TRAINED_ON_FILE


def read(folder: Path, given: nn.Module | None) -> Contents:
    return read_whole(folder, lambda: _read(folder, given))


def _read(folder: Path, given: nn.Module | None) -> Contents:
    index = CASCADE.read(folder, _Index)
    with reporting_damage(folder / CASCADE.name):
        steps = index.report.steps
        if not steps or not all(0 <= step.threshold <= 1 for step in steps):
            raise ValueError("it needs steps, with thresholds from 0 to 1")
        if not all(0 < step.temperature < math.inf for step in steps):
            raise ValueError("a temperature is not a positive number")
        positions = [i for i, step in enumerate(steps) if step.runtime == ONNX_RUNTIME]
        files = dict(zip(positions, (_inside(folder, n) for n in index.graphs), strict=True))
        spare = None if index.original is None else _inside(folder, index.original)
        sizes = {step.size for i, step in enumerate(steps) if step.taught and i not in files}
        taught_files = {size: _inside(folder, index.taught[size]) for size in sizes}
        saved_model = None
        if len(files) < len(steps):
            if (entry := index.model) is None:
                raise ValueError("it has steps in torch, and no model")
            if not (dtype := getattr(torch, entry.dtype)).is_floating_point:
                raise ValueError(f"{entry.dtype} is no dtype for a model")
            saved_model = _inside(folder, entry.folder), entry.blueprint, dtype
    graphs = {step: _read_graph(f"step-{step}", file) for step, file in files.items()}
    # Serving does not need it, so it may have been deleted.
    original = _read_graph("original", spare) if spare and spare.exists() else None
    model = saved_model and _read_model(*saved_model, index.report, given)
    if isinstance(model, OccamNet):
        _check_classes(folder, index.report.num_classes, model.num_classes)
    taught = {size: read_weights(file)[0] for size, file in taught_files.items()}
    trained_on = read_hashes(folder).train
    return Contents(index.report, graphs, model, index.metadata, original, taught, trained_on)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name or not any(map(Path(name).match, LARGE_FILES)):
        raise ValueError(f"{name!r} is not the name of a cascade's file")
    return folder / name


def _graph_name(stem: str, graph: bytes) -> str:
    return f"{stem}-{zlib.crc32(graph):08x}.onnx"


def _write_graph(stem: str, graph: bytes, folder: Path) -> str:
    (folder / (name := _graph_name(stem, graph))).write_bytes(graph)
    return name


def _read_graph(stem: str, file: Path) -> bytes:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Copy the whole folder, or save it again.")
    graph = file.read_bytes()
    with reporting_damage(file):
        if _graph_name(stem, graph) != file.name:
            raise ValueError("its checksum is wrong")
    return graph


def _write_taught(size: int, state: dict[str, Tensor], folder: Path) -> str:
    write_weights(folder / (name := f"taught-{size}-{checksum(state)}.safetensors"), state)
    return name


def _write_model(model: nn.Module, report: Report, folder: Path) -> _ModelEntry:
    """The model that the steps in torch are made from."""
    if isinstance(model, OccamNet):
        model = model if is_plain(model) else plain_copy(model)
        check_round_trip(model, is_called=False)
    state = {key: value.cpu() for key, value in model.state_dict().items()}
    inner, shape = folder / f"model-{checksum(state)}", report.image_shape
    inner.mkdir()
    if isinstance(model, OccamNet):
        occamnet.write_occamnet(model, inner, blueprint := occamnet.find_blueprint(model))
    else:
        signature = _signature(model, shape)
        write_weights(inner / WEIGHTS_FILE, state, signature)
        blueprint = _plain_blueprint(model, report, signature)
    if blueprint is None:
        warnings.warn(
            f"{model_name(model)} is not a stock timm or torchvision model, and has steps in "
            "torch. Open the folder with Cascade.load(folder, model=...), giving a model built as "
            "this one was.",
            stacklevel=4,
        )
    dtype = str(placement(model)[1]).removeprefix("torch.")
    return _ModelEntry(inner.name, blueprint, dtype)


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
    if has_exits and not isinstance(given, OccamNet):
        return read_model(folder, given)[0].requires_grad_(False)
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
    if isinstance(model, OccamNet):
        is_same = occamnet.gives_saved_signatures(model, folder)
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
        return Classifier(model)(occamnet.fixed_pattern(model, shape))[0]
