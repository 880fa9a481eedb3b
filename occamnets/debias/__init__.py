"""Debiasing methods: losses for your own loop, and two ways to do without group labels."""

from occamnets.debias.committee.consensus import Consensus
from occamnets.debias.committee.features import extract_features, without_classifier
from occamnets.debias.committee.lwbc import LWBC
from occamnets.debias.group_dro import GroupDRO
from occamnets.debias.jtt import jtt_groups
from occamnets.debias.method import Method
from occamnets.debias.pgi import PGI
from occamnets.debias.spectral_decoupling import SpectralDecoupling
from occamnets.debias.upweighting import Upweighting

__all__ = [
    "LWBC",
    "PGI",
    "Consensus",
    "GroupDRO",
    "Method",
    "SpectralDecoupling",
    "Upweighting",
    "extract_features",
    "jtt_groups",
    "without_classifier",
]
