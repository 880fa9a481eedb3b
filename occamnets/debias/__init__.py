"""Debiasing methods, each a loss for your own loop, on a plain model or an OccamNet."""

from occamnets.debias.group_dro import GroupDRO
from occamnets.debias.jtt import jtt_groups
from occamnets.debias.method import Method
from occamnets.debias.pgi import PGI
from occamnets.debias.spectral_decoupling import SpectralDecoupling
from occamnets.debias.upweighting import Upweighting

__all__ = ["PGI", "GroupDRO", "Method", "SpectralDecoupling", "Upweighting", "jtt_groups"]
