"""Early exits and cascades that make image classifiers faster and less biased."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from occamnets import _moved, debias  # noqa: F401
from occamnets.backbone.survey import Endpoint, endpoints
from occamnets.data.preprocessing import Preprocessing
from occamnets.model.head import stop_gradient
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet
from occamnets.model.output import OccamOutput
from occamnets.model.presets import occam_efficientnet_b2, occam_mobilenet_v3, occam_resnet18
from occamnets.model.unwrap import unwrap
from occamnets.model.wrap import wrap
from occamnets.serve.engine import Prediction
from occamnets.serve.export import export_onnx
from occamnets.serve.results import OperatingPoint
from occamnets.serve.routers import Cascade, EarlyExit
from occamnets.sources.saved import load, load_run, save
from occamnets.store.run import Run
from occamnets.tune.benchmark import Benchmark, benchmark
from occamnets.tune.calibrate import calibrate
from occamnets.tune.speed_up import speed_up
from occamnets.tune.teacher import distill

__version__ = "0.3.0"

__all__ = [
    "Benchmark",
    "Cascade",
    "EarlyExit",
    "Endpoint",
    "OccamLoss",
    "OccamNet",
    "OccamOutput",
    "OperatingPoint",
    "Prediction",
    "Preprocessing",
    "Run",
    "benchmark",
    "calibrate",
    "debias",
    "distill",
    "endpoints",
    "export_onnx",
    "load",
    "load_run",
    "occam_efficientnet_b2",
    "occam_mobilenet_v3",
    "occam_resnet18",
    "save",
    "speed_up",
    "stop_gradient",
    "unwrap",
    "wrap",
]

if TYPE_CHECKING:
    from occamnets import data, evaluation  # noqa: F401
else:

    def __getattr__(name: str) -> object:
        if name not in ("data", "evaluation"):  # on first use, since they need the cli extra
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _import_module(f"{__name__}.{name}")
