"""Let pickles of earlier releases find the classes and functions that have moved since."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace  # noqa: F401

# Each of today's modules, and the earlier ones whose contents it has.
_EARLIER_MODULES = {
    "backbone.cut": "backbone.pruning",
    "backbone.stage": "backbone.layout",
    "backbone.trace": "backbone.code",
    # With the earlier packages, which a fresh process imports on its way to their modules.
    "_moved": "inference.search.evidence tune.evidence debias.refitting inference "
    "inference.calibration inference.runtimes inference.search loss runs serve.runtimes",
    "backends.modules": "inference.passes serve.passes",
    "backends.pytorch": "inference.runtimes.runner serve.runtimes.runner",
    "debias.committee": "debias.committee.consensus debias.committee.heads debias.committee.lwbc "
    "debias.committee.recipes runs.plain training.plain_files",
    "debias.features": "debias.refitting.frozen",
    "debias.linear_probe": "debias.refitting.linear",
    "debias.losses": "debias.group_dro debias.method debias.pgi debias.spectral_decoupling "
    "debias.tap debias.upweighting",
    "debias.retraining": "debias.refitting.layers debias.refitting.result",
    "debias.shortcut": "debias.refitting.shortcut",
    "model.blueprint": "model.recipe",
    "model.head": "model.hooks model.kept_head",
    "model.loss": "loss.gate_record loss.occam_loss",
    "model.policy": "model.ledger",
    "model.wrap": "model.last_exit",
    "risk.observations": "inference.search.groups inference.search.observations tune.observations",
    "risk.thresholds": "inference.search.costs tune.costs",
    "serve.audit": "inference.audit",
    "serve.engine": "inference.engine inference.prediction",
    "serve.pixels": "inference.pixels",
    "serve.results": "inference.calibration.result inference.report "
    "inference.search.operating_point tune.operating_point tune.report tune.result",
    "serve.routers": "inference.cascade inference.early_exit serve.cascade serve.early_exit",
    "store.run": "runs.findings runs.run store.findings training.findings training.run",
    "tune.benchmark": "inference.benchmark inference.result",
}
_RENAMED = {
    "Findings": "CommitteeRecord",
    "Pass": "Step",
    "CascadeStep": "Step",
    "Evidence": "SimpleNamespace",
    "Fitted": "LinearProbe",
    "Ledger": "ExitPolicy",
    "Recipe": "Blueprint",
}


def _find(module: str, name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module(f"occamnets.{module}"), _RENAMED.get(name, name))


for _module, _earlier in _EARLIER_MODULES.items():
    for _path in _earlier.split():
        _stand_in = sys.modules[f"occamnets.{_path}"] = ModuleType(f"occamnets.{_path}")
        vars(_stand_in)["__getattr__"] = partial(_find, _module)
