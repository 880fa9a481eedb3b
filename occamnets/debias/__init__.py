"""Debiasing methods: find a shortcut and refit without it, or train with a loss against it."""

from occamnets.debias.committee import LWBC, Consensus
from occamnets.debias.features import extract_features, without_classifier
from occamnets.debias.losses import GroupDRO, Method, SpectralDecoupling, Upweighting, jtt_groups
from occamnets.debias.pgi import PGI
from occamnets.debias.refitting.frozen import FrozenFeatures
from occamnets.debias.refitting.refit import find_groups_from_arrays, refit, refit_from_arrays
from occamnets.debias.refitting.result import Refitted
from occamnets.debias.refitting.shortcut import FoundGroups, find_groups

__all__ = [
    "LWBC",
    "PGI",
    "Consensus",
    "FoundGroups",
    "FrozenFeatures",
    "GroupDRO",
    "Method",
    "Refitted",
    "SpectralDecoupling",
    "Upweighting",
    "extract_features",
    "find_groups",
    "find_groups_from_arrays",
    "jtt_groups",
    "refit",
    "refit_from_arrays",
    "without_classifier",
]
