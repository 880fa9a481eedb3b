"""The README's picture: the speed of each cascade and of plain int8, on the test photos."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(cases: dict[tuple[str, str], Any], file: Path) -> None:
    def over_float(variant: str) -> list[float]:
        return [x["test"]["original"]["ms"] / x["test"][variant]["ms"] for x in cases.values()]

    figure = Figure(figsize=(9, 1.2 + 0.28 * len(cases)), layout="constrained")
    axes, names = figure.subplots(), [": ".join(key) for key in cases]
    axes.barh(names, over_float("cascade"), color="skyblue", label="Cascade")
    axes.plot(over_float("int8"), names, "kD", markersize=5, label="Plain int8")
    axes.set_xlabel("Speed over the plain float model")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(file, dpi=100)
