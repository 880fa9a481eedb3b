"""The README's picture: two models' cascades and their peers, on the test photos."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_PEERS = {
    "float": ("Float", "s", "black"),
    "int8": ("Plain int8", "D", "tab:blue"),
    "OpenVINO int8": ("OpenVINO int8", "v", "tab:cyan"),
}


def draw(cases: dict[str, Any], file: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2), ("ResNet-50", "DINOv2-small"), strict=True):
        own = {n: case["test"] for n, case in cases.items() if n.split(", taught")[0] == title}
        peers = next(iter(own.values()))
        smaller = [peers[name] for name in peers if name.startswith("int8 at")]
        axes.plot(
            *_points(*smaller, peers["int8"]), ".:", color="gray", label="int8, smaller images"
        )
        for name, (label, marker, color) in _PEERS.items():
            axes.plot(*_points(peers[name]), marker, color=color, label=label)
        cascades = [test["cascade"] for test in own.values()]
        axes.plot(*_points(*cascades), "*", color="tab:red", markersize=14, label="speed_up")
        for name, x, y in zip(own, *_points(*cascades), strict=True):
            target = name.removeprefix(title).removeprefix(", ")
            axes.annotate(
                target, (x, y), (0, 9), textcoords="offset points", ha="center", fontsize=8
            )
        axes.set(title=f"{title}, 20 classes", xlabel="Milliseconds for an image", xlim=(0, None))
        axes.set_ylabel("Test accuracy (%)")
        axes.margins(y=0.14)
        axes.grid(alpha=0.3)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(file, dpi=100)


def _points(*scores: dict[str, float]) -> tuple[list[float], list[float]]:
    return [score["ms"] for score in scores], [100 * score["accuracy"] for score in scores]
