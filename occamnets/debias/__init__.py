"""Find a shortcut and retrain the last layers without it, or train with a debiasing loss."""

from occamnets.debias.committee import LWBC, Consensus
from occamnets.debias.features import FrozenFeatures, extract_features
from occamnets.debias.losses import PGI, GroupDRO, Method, SpectralDecoupling, Upweighting
from occamnets.debias.reader import without_classifier
from occamnets.debias.retraining import Refitted, refit, refit_from_arrays
from occamnets.debias.shortcut import FoundGroups, find_groups, find_groups_from_arrays, jtt_groups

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
