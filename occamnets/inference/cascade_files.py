"""The folder of a saved cascade.

Each large file has its checksum in its name, and `cascade.json`, which names them, is replaced
last. So the folder holds the old cascade or the new one, whole, whenever a save is killed.
"""

from __future__ import annotations

import json
import re
import shutil
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from occamnets._common.files import read_json, replacing, reporting_damage, write_json
from occamnets.backbone.probe import Shape, agree, model_name, placement, probing
from occamnets.inference.passes import ONNX_RUNTIME, Classifier, bare_copy
from occamnets.inference.report import Report
from occamnets.model import saving
from occamnets.model.blueprint import Blueprint
from occamnets.model.guess import matching_blueprints
from occamnets.model.net import OccamNet
from occamnets.model.weights import checksum, read_weights, write_weights

FORMAT_VERSION = 1
CASCADE_FILE = "cascade.json"
_OWN_NAME = re.compile(r"step-\d+-[0-9a-f]{8}\.onnx|model-[0-9a-f]{8}")


class Contents(NamedTuple):
    report: Report
    graphs: dict[int, bytes]
    model: nn.Module | None
    metadata: dict[str, Any]


def write(contents: Contents, folder: Path) -> None:
    json.dumps(contents.metadata)  # so that what JSON cannot hold fails before anything is written
    names = {step: _graph_name(step, graph) for step, graph in contents.graphs.items()}
    for step, name in names.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(contents.graphs[step])
    model = None
    if contents.model is not None:
        model = _write_model(contents.model, contents.report, folder)
    fields = {"graphs": list(names.values()), "model": model, "metadata": contents.metadata}
    write_json(folder / CASCADE_FILE, fields | {"report": asdict(contents.report)}, FORMAT_VERSION)
    current = {*names.values(), model and model["folder"]}
    for path in folder.iterdir():
        if _OWN_NAME.fullmatch(path.name) and path.name not in current:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def read(folder: Path, given: nn.Module | None) -> Contents:
    path = folder / CASCADE_FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {CASCADE_FILE}. Give a folder that Cascade.save or `occamnets "
            "speed-up` wrote."
        )
    fields = read_json(path, FORMAT_VERSION)
    with reporting_damage(path):
        report, metadata = Report.from_dict(fields["report"]), dict(fields["metadata"])
        positions = [i for i, step in enumerate(report.steps) if step.runtime == ONNX_RUNTIME]
        files = dict(zip(positions, (_inside(folder, n) for n in fields["graphs"]), strict=True))
        saved_model = None
        if len(files) < len(report.steps):
            model = fields["model"]
            blueprint = model["blueprint"] and Blueprint(**model["blueprint"])
            saved_model = (
                _inside(folder, model["folder"]),
                blueprint,
                getattr(torch, model["dtype"]),
            )
    graphs = {step: _read_graph(step, file) for step, file in files.items()}
    model = saved_model and _read_model(*saved_model, report.image_shape, given)
    return Contents(report, graphs, model, metadata)


def _inside(folder: Path, name: str) -> Path:
    if not _OWN_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a cascade's file")
    return folder / name


def _graph_name(step: int, graph: bytes) -> str:
    return f"step-{step}-{zlib.crc32(graph):08x}.onnx"


def _read_graph(step: int, file: Path) -> bytes:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. Copy the whole folder, or save it again.")
    graph = file.read_bytes()
    with reporting_damage(file):
        if _graph_name(step, graph) != file.name:
            raise ValueError("its checksum is wrong")
    return graph


def _write_model(model: nn.Module, report: Report, folder: Path) -> dict[str, Any]:
    """The model that the steps in torch are made from."""
    state = {key: value.cpu() for key, value in model.state_dict().items()}
    inner, shape = folder / f"model-{checksum(state)}", report.image_shape
    if isinstance(model, OccamNet):
        saving.write(model, inner, blueprint := saving.find_blueprint(model))
    else:
        signature = _signature(model, shape)
        write_weights(inner / saving.WEIGHTS_FILE, state, signature)
        blueprint = _plain_blueprint(model, report, signature)
    if blueprint is None:
        warnings.warn(
            f"{model_name(model)} is not a stock timm or torchvision model, and has steps in "
            "torch. Open the folder with Cascade.load(folder, model=...), giving a model built as "
            "this one was.",
            stacklevel=4,
        )
    dtype = str(placement(model)[1]).removeprefix("torch.")
    return {"folder": inner.name, "blueprint": blueprint and asdict(blueprint), "dtype": dtype}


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
    shape: Shape,
    given: nn.Module | None,
) -> nn.Module:
    remedy = "Pass Cascade.load(folder, model=...), giving a model built as the saved one was."
    if given is None and blueprint is None:
        raise ValueError(f"The cascade in {folder.parent} is not of a stock model. {remedy}")
    if (folder / saving.CONFIG_FILE).exists() and not isinstance(given, OccamNet):
        return saving.load(folder, given).requires_grad_(False)
    state, signature = read_weights(folder / saving.WEIGHTS_FILE)
    with torch.random.fork_rng([]):
        model = bare_copy(cast(Blueprint, blueprint).build() if given is None else given).to(dtype)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"The weights in {folder} do not fit. {remedy}\n{error}") from error
    if signature is not None and not agree(_signature(model, shape), signature):
        raise ValueError(f"This model computes something else with the saved weights. {remedy}")
    return model


def _signature(model: nn.Module, shape: Shape) -> Tensor:
    if isinstance(model, OccamNet):
        return saving.signature_of(model)
    with probing(model):
        return Classifier(model)(saving.fixed_pattern(model, shape))[0]
