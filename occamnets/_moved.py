"""The earlier names of the modules whose classes users may have pickled."""

import sys
from importlib import import_module
from types import ModuleType

from occamnets.model.blueprint import Blueprint

_MOVED = {
    "inference.audit": "serve.audit",
    "inference.benchmark": "tune.benchmark",
    "inference.calibration.result": "tune.operating_point",
    "inference.cascade": "serve.cascade",
    "inference.early_exit": "serve.early_exit",
    "inference.engine": "serve.engine",
    "inference.passes": "serve.passes",
    "inference.pixels": "serve.pixels",
    "inference.prediction": "serve.engine",
    "inference.report": "tune.report",
    "inference.result": "tune.benchmark",
    "inference.runtimes.runner": "serve.runtimes.runner",
    "inference.search.costs": "tune.costs",
    "inference.search.evidence": "tune.evidence",
    "inference.search.groups": "tune.result",
    "inference.search.observations": "tune.observations",
    "inference.search.operating_point": "tune.operating_point",
    "model.recipe": "model.blueprint",
    "runs.findings": "store.findings",
    "runs.plain": "debias.committee.heads",
    "runs.run": "store.run",
    "training.findings": "store.findings",
    "training.plain_files": "debias.committee.heads",
    "training.run": "store.run",
}

for _old, _new in _MOVED.items():
    _module = sys.modules[f"occamnets.{_old}"] = ModuleType(f"occamnets.{_old}")
    _names = vars(import_module(f"occamnets.{_new}"))
    vars(_module).update({name: each for name, each in _names.items() if isinstance(each, type)})
vars(sys.modules["occamnets.model.recipe"])["Recipe"] = Blueprint
