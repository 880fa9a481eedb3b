"""The paper's tables: which runs each needs, what goes in each cell, and what it published."""

from dataclasses import replace
from typing import NamedTuple

from paper.experiment import Experiment


class Cell(NamedTuple):
    experiment: Experiment
    published: float | None
    # Keys into a run's scores, which start with the split.
    figure: tuple[str | int, ...] = ("test", "accuracy")
    seeds: int | None = None  # the scale's, if None


# By row, then by column.
Table = dict[str, dict[str, Cell]]

_DIGITS, _COCO, _BAR = "biased_mnist", "coco_on_places", "bar"
_DATA = {"Biased MNIST": _DIGITS, "COCO-on-Places": _COCO, "BAR": _BAR}
_NETWORKS = {"ResNet": "resnet18", "OccamResNet": "occam_resnet18"}
_METHODS = {"ERM": "erm", "SD": "sd", "Up Wt": "upweight", "gDRO": "gdro", "PGI": "pgi"}
_MAIN_FOUR = ("ResNet + ERM", "ResNet + PGI", "OccamResNet + ERM", "OccamResNet + PGI")


def _named(row: str, data: str = _DIGITS) -> Experiment:
    network, method = row.split(" + ")
    return Experiment(data, _NETWORKS[network], _METHODS[method])


def _by_data(experiment: Experiment, *published: float) -> dict[str, Cell]:
    return {
        column: Cell(replace(experiment, data=data), figure)
        for (column, data), figure in zip(_DATA.items(), published, strict=False)
    }


def _occam(data: str = _DIGITS, **changes: object) -> Experiment:
    return replace(_named("OccamResNet + ERM", data), **changes)


def _methods() -> Table:
    published = {
        "ResNet + ERM": (36.8, 35.6, 51.3),
        "ResNet + SD": (37.1, 35.4, 51.3),
        "ResNet + Up Wt": (37.7, 35.2, 51.1),
        "ResNet + gDRO": (19.2, 35.3, 38.7),
        "ResNet + PGI": (48.6, 42.7, 53.6),
        "OccamResNet + ERM": (65.0, 43.4, 52.6),
        "OccamResNet + SD": (55.2, 39.4, 52.3),
        "OccamResNet + Up Wt": (65.7, 42.9, 52.2),
        "OccamResNet + gDRO": (29.8, 40.7, 52.9),
        "OccamResNet + PGI": (69.6, 43.6, 55.9),
    }
    return {row: _by_data(_named(row), *figures) for row, figures in published.items()}


def _ablations() -> Table:
    return {
        "One exit, at the end": _by_data(_occam(ablation="one_exit"), 35.9, 35.0),
        "Equal sample weights": _by_data(_occam(ablation="equal_weights"), 66.3, 40.8),
        "No suppression of class maps": _by_data(_occam(ablation="no_cam"), 48.2, 37.1),
        "Full OccamResNet": _by_data(_occam(), 65.0, 43.4),
    }


def _headline() -> Table:
    """One seed of the paper's main comparison, and of the ablation that costs it the most."""
    return {
        row: {"Biased MNIST": Cell(experiment, published, seeds=1)}
        for row, experiment, published in (
            ("ResNet + ERM", _named("ResNet + ERM"), 36.8),
            ("OccamResNet + ERM", _occam(), 65.0),
            ("No suppression of class maps", _occam(ablation="no_cam"), 48.2),
        )
    }


def _factors() -> Table:
    """For each of the main four models, the majority's accuracy and the minority's."""
    published = {
        "digit_scale": ((87.2, 31.3), (91.9, 43.8), (94.6, 61.7), (95.4, 66.7)),
        "digit_color": ((78.5, 32.1), (84.8, 44.6), (96.3, 61.5), (97.0, 66.5)),
        "texture": ((76.1, 32.4), (79.5, 45.1), (81.6, 63.1), (88.6, 67.4)),
        "texture_color": ((41.9, 36.3), (51.3, 48.3), (66.8, 64.8), (71.4, 69.4)),
        "letter": ((46.7, 35.7), (67.2, 46.5), (64.7, 65.1), (69.6, 69.6)),
        "letter_color": ((45.7, 35.9), (55.8, 47.9), (64.7, 65.1), (70.5, 69.5)),
    }
    return {
        f"{factor}, {side}": {
            model: Cell(_named(model), pair[i], ("test", "factors", factor, side))
            for model, pair in zip(_MAIN_FOUR, pairs, strict=True)
        }
        for factor, pairs in published.items()
        for i, side in enumerate(("majority", "minority"))
    }


def _coco_splits() -> Table:
    columns = {
        "Biased backgrounds": ("idtest", "accuracy"),
        "Unseen backgrounds": ("oodtest", "accuracy"),
        "Seen, not spurious": ("test", "accuracy"),
        "Anomaly precision": ("idtest", "anomaly_average_precision"),
    }
    published = (
        (84.9, 53.2, 35.6, 20.1),
        (77.5, 52.8, 42.7, 20.6),
        (84.0, 55.8, 43.4, 22.3),
        (82.8, 55.3, 43.6, 21.6),
    )
    return {
        model: {
            column: Cell(_named(model, _COCO), figure, keys)
            for (column, keys), figure in zip(columns.items(), figures, strict=True)
        }
        for model, figures in zip(_MAIN_FOUR, published, strict=True)
    }


def _exits() -> Table:
    """For each data set, at exits 1 to 3."""
    published = {
        ("leaving", "exit_rates"): ((59.8, 26.9, 13.3), (36.5, 13.9, 49.6), (23.7, 20.3, 55.9)),
        ("accuracy on those", "exited_accuracy"): (
            (68.1, 64.8, 52.1),
            (31.3, 50.8, 50.2),
            (55.0, 65.3, 46.6),
        ),
        ("accuracy on all", "exit_accuracy"): (
            (65.1, 65.5, 65.5),
            (42.4, 43.4, 41.4),
            (47.4, 52.3, 52.5),
        ),
    }
    return {
        f"Exit {j}, {title}": {
            column: Cell(_occam(data), figures[j - 1], ("test", key, j))
            for (column, data), figures in zip(_DATA.items(), by_data, strict=True)
        }
        for j in (1, 2, 3)
        for (title, key), by_data in published.items()
    }


def _widths() -> Table:
    return {
        "ResNet": _by_data(_named("ResNet + ERM"), 36.8, 35.6, 51.3),
        "OccamResNet": _by_data(_occam(), 65.0, 43.4, 52.6),
        "OccamResNet, wider": _by_data(_occam(network="occam_resnet18_w58"), 65.9, 43.8, 53.5),
    }


def _architectures() -> Table:
    published = {
        "resnet18": (36.8, 35.6),
        "occam_resnet18_w58": (65.9, 43.8),
        "efficientnet_b2": (34.4, 34.2),
        "occam_efficientnet_b2": (59.2, 39.2),
        "mobilenet_v3": (40.4, 34.9),
        "occam_mobilenet_v3": (49.9, 40.1),
    }
    return {name: _by_data(_occam(network=name), *figures) for name, figures in published.items()}


def _curves(setting: str, values: tuple[float, ...]) -> Table:
    """The paper draws these, and prints no figures."""
    return {
        model: {
            f"{setting} {value:g}": Cell(replace(_named(model), **{setting: value}), None)
            for value in values
        }
        for model in _MAIN_FOUR
    }


def _pgi_weights() -> Table:
    """Not in the paper: each network's published weight and a tenth of it, on validation images."""
    weights = {"ResNet": (10, 1), "OccamResNet": (5, 0.5)}
    return {
        network: {
            column: Cell(
                replace(_named(f"{network} + PGI"), strength=weight),
                published=None,
                figure=("val", "accuracy"),
                seeds=1,
            )
            for column, weight in zip(("The paper's weight", "A tenth of it"), pair, strict=True)
        }
        for network, pair in weights.items()
    }


TABLES: dict[str, Table] = {
    "headline": _headline(),
    "table1": _methods(),  # with Table 2
    "table3": _ablations(),
    "table4": _factors(),
    "table5": _coco_splits(),
    "table_a9": _exits(),
    "table_a12": _widths(),
    "table_a13": _architectures(),
    "figure_a6": _curves("share", (0.01, 0.05, 0.1, 0.25, 0.5, 1)),
    "figure_a7": _curves("p_bias", (0.75, 0.9, 0.95, 0.99)),
    "pgi_weights": _pgi_weights(),
}
