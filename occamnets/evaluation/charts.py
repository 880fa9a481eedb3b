"""The report's charts."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from occamnets._common.answers import NEVER
from occamnets._common.display import printable
from occamnets._common.probe import placement
from occamnets.backends.pytorch import Options
from occamnets.backends.segments import tuned_occamnet
from occamnets.debias import Consensus
from occamnets.evaluation.answers import ExitAnswers
from occamnets.evaluation.metrics import BINS
from occamnets.evaluation.result import Evaluation
from occamnets.risk.thresholds import Search
from occamnets.serve.results import CurvePoint, points
from occamnets.tune.measure import describe_device
from occamnets.tune.stage_costs import stage_costs

_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#a0aec0"
_STEPS = 41


def factor_gaps(evaluation: Evaluation) -> Figure:
    scores = evaluation.factors.values()
    series = {"majority": [s.majority for s in scores], "minority": [s.minority for s in scores]}
    return _bars(list(evaluation.factors), series, "accuracy")


def exit_shares(evaluation: Evaluation) -> Figure:
    series = {
        "share of the images": evaluation.exit_rates[1:],
        "accuracy on those": evaluation.exited_accuracy[1:],
        "accuracy on all": evaluation.exit_accuracy[1:],
    }
    return _bars([f"exit {j}" for j in range(1, len(evaluation.exit_rates))], series, "")


def _bars(names: list[str], series: dict[str, Any], title: str) -> Figure:
    figure = Figure((5, 1 + (0.08 + 0.15 * len(series)) * len(names)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for i, (label, values) in enumerate(series.items()):
        rows = np.arange(len(names)) + (i + 0.5) * height - 0.4
        color = (_BLUE, _ORANGE, _GREY)[i]
        axes.barh(rows, np.array(values, dtype=float), height, label=label, color=color)
    axes.set_yticks(range(len(names)), [printable(name) for name in names], parse_math=False)
    axes.set(xlim=(0, 1), xlabel=title, ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False, fontsize=9)
    return figure


def reliability(answers: ExitAnswers) -> list[Figure]:
    """Plot accuracy against confidence for the answers, each usable exit and each deciding gate.

    Each is a figure of its own, so that a narrow page can wrap them and need not shrink them.
    """
    right, last = answers.right, answers.gate.shape[1] - 1
    panels = {"answers": (answers.routed(answers.confidence), answers.routed(right))}
    panels |= {f"exit {j}": (answers.confidence[:, j], right[:, j]) for j in range(1, last + 1)}
    panels |= {f"gate {j}": (answers.gate[:, j], right[:, j]) for j in range(1, last)}
    return [_reliability_panel(title, *panel) for title, panel in panels.items()]


def _reliability_panel(title: str, probability: Tensor, right: Tensor) -> Figure:
    figure = Figure((2.2, 2.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlim=(0, 1), ylim=(0, 1.02))
    axes.set_xlabel("gate's probability" if title.startswith("gate") else "softmax score")
    counts, edges = np.histogram(probability.numpy(), BINS, (0, 1))
    hits, _ = np.histogram(probability[right].numpy(), BINS, (0, 1))
    middles, filled = (edges[:-1] + edges[1:]) / 2, counts > 0
    axes.bar(middles, counts / counts.sum(), 0.9 / BINS, color=_GREY)
    axes.plot([0, 1], [0, 1], color="black", linewidth=0.8, linestyle="--")
    axes.plot(middles[filled], hits[filled] / counts[filled], ".-", color=_BLUE)
    return figure


def speed_curve(
    model: Any, answers: ExitAnswers, batch: Tensor
) -> tuple[list[CurvePoint], CurvePoint, str]:
    """Return a sweep of one threshold for every gate, the model's own point, and what was timed.

    No label chooses a point, so unlike calibration's curve this one is fair on test images.
    """
    device, options = placement(model)[0], Options()
    costs = stage_costs(tuned_occamnet(model), options, batch.to(*placement(model)), progress=True)
    gates = answers.gate.index_fill(1, torch.tensor(0), torch.nan)  # nobody leaves at exit 0
    search = Search(gates, answers.right, costs)
    ranked = answers.gate[:, 1:-1].flatten().sort().values
    spread = ranked[torch.linspace(0, len(ranked) - 1, _STEPS if len(ranked) else 0).long()]
    common = torch.cat([spread, torch.tensor([0.0, NEVER])]).unique()
    swept = common[:, None].expand(-1, gates.shape[1])
    *sweep, own = points(search, torch.cat([swept, model.thresholds[None].cpu()]))
    return sweep, own, f"batches of {len(batch)} on {describe_device(device, options)}"


def speed(sweep: list[CurvePoint], own: CurvePoint, timed_on: str) -> Figure:
    figure = Figure((5, 3.8), layout="constrained")
    axes = figure.subplots()
    speedups, accuracies = zip(*((p.speedup, p.accuracy) for p in sweep), strict=True)
    axes.plot(speedups, accuracies, ".-", color=_BLUE, label="one threshold for every gate")
    label = f"this run's: {own.speedup:.2f}x at {own.accuracy:.1%}"
    axes.plot(own.speedup, own.accuracy, "*", markersize=14, color=_ORANGE, label=label)
    axes.plot(speedups[-1], accuracies[-1], "s", color="black", label="last exit alone")
    axes.axvline(1, color=_GREY, linestyle=":", label="plain model's speed")
    axes.set(xlabel="Speed-up over the equally optimised plain model", ylabel="accuracy")
    axes.set_title(timed_on, fontsize=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def committee(consensus: Consensus, conflicting: list[bool] | None) -> Figure:
    """Plot the images by how many members were right and, if known, the share that conflict."""
    panels = 1 + (conflicting is not None)
    figure = Figure((4.6, 2.8 * panels), layout="constrained")
    counts, axes = consensus.histogram().numpy(), figure.subplots(panels, squeeze=False)[:, 0]
    axes[0].bar(range(len(counts)), counts, color=_BLUE, log=True)
    axes[0].set(ylabel="training images", ylim=(0.7, None))
    axes[0].yaxis.set_major_formatter("{x:,.0f}")
    axes[0].tick_params("y", which="minor", labelleft=False)
    if conflicting is not None:
        filled = counts.nonzero()[0]
        shares = consensus.histogram(conflicting).numpy()[filled] / counts[filled]
        axes[1].plot(filled, shares, ".-", color=_ORANGE, clip_on=False)
        axes[1].axhline(np.mean(conflicting), color=_GREY, linestyle="--", label="of all images")
        axes[1].set(ylabel="bias-conflicting", ylim=(0, 1))
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
        axes[1].legend(frameon=False)
    for each in axes:
        each.set(xlabel="members that were right", xlim=(-1, len(counts)))
        each.xaxis.set_major_locator(MaxNLocator(integer=True))
        each.spines[["top", "right"]].set_visible(False)
    return figure
