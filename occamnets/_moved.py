"""The earlier names of classes that users may have pickled."""

import sys
from types import ModuleType

from occamnets.inference.benchmark import Benchmark
from occamnets.inference.engine import Prediction
from occamnets.inference.search.operating_point import CurvePoint, OperatingPoint
from occamnets.model.blueprint import Blueprint
from occamnets.runs.findings import Findings
from occamnets.runs.plain import OnFeatures
from occamnets.runs.run import Run

_MOVED: dict[str, dict[str, type]] = {
    "occamnets.inference.calibration.result": {
        "CurvePoint": CurvePoint,
        "OperatingPoint": OperatingPoint,
    },
    "occamnets.inference.prediction": {"Prediction": Prediction},
    "occamnets.inference.result": {"Benchmark": Benchmark},
    "occamnets.model.recipe": {"Recipe": Blueprint},
    "occamnets.training.findings": {"Findings": Findings},
    "occamnets.training.plain_files": {"OnFeatures": OnFeatures},
    "occamnets.training.run": {"Run": Run},
}

for _name, _classes in _MOVED.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)
