"""Biased MNISTv2 from scratch, on the budget of `reproduce.py --scale small`, and with its runs."""

from functools import cache
from pathlib import Path

from paper.experiment import SCALES, Experiment
from paper.runner import Job
from paper.tasks import Sources, in_order
from recorded import Figures

from occamnets.data import BiasedDigits, biased_mnist
from occamnets.evaluation import evaluate
from shifted.figures import figures_of

SETTINGS = {
    "digits": Experiment("biased_mnist", "occam_resnet18"),
    "untuned": Experiment("biased_mnist", "occam_test_byobnet", p_bias=0.85),
}
_SMALL = SCALES["small"]


def measure(mnist: Path, work: Path, setting: str, seed: int) -> Figures:
    """The last epoch at thresholds of 0.5."""
    job = Job(SETTINGS[setting], seed, _SMALL, Sources(mnist), work)
    if job.result() is None:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.run()
    model, parts = job.trained_model(classes=10), _parts(mnist, job.settings["p_bias"])

    figures: Figures = {}
    for part, images in parts.items():
        figures |= figures_of(part, evaluate(model, in_order(images)))
    return figures


@cache
def _parts(mnist: Path, p_bias: float) -> dict[str, BiasedDigits]:
    parts = {
        "val": ("val", None),
        "test": ("test", None),
        "familiar": ("test", p_bias),
    }
    return {
        part: biased_mnist(mnist, split, p_bias=bias, size=_SMALL.recipes["biased_mnist"].size)
        for part, (split, bias) in parts.items()
    }
