"""The earlier names of classes that users may have pickled."""

import sys
from types import ModuleType

from occamnets.inference.search.operating_point import OperatingPoint
from occamnets.model.blueprint import Blueprint

_MOVED: dict[str, dict[str, type]] = {
    "occamnets.inference.calibration.result": {"OperatingPoint": OperatingPoint},
    "occamnets.model.recipe": {"Recipe": Blueprint},
}

for _name, _classes in _MOVED.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes)
