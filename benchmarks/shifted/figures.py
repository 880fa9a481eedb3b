"""What is recorded of a model on one part of the data."""

from recorded import Figures

from occamnets.evaluation import Evaluation


def figures_of(part: str, scores: Evaluation) -> Figures:
    figures = {part: scores.accuracy}
    if scores.exit_rates:
        figures[f"{part}, best exit"] = max(scores.exit_accuracy[1:])
        figures[f"{part}, early"] = 1 - scores.exit_rates[-1]
        figures[f"{part}, cost"] = scores.exit_accuracy[-1] - scores.accuracy
    return figures
