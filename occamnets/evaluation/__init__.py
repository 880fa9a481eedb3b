"""Metrics, pictures and the report. Needs the `cli` extra."""

from occamnets.evaluation.metrics import evaluate
from occamnets.evaluation.result import Evaluation

__all__ = ["Evaluation", "evaluate"]
