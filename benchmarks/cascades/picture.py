"""The README's picture: each cascade's speed over plain int8, on the test photos."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw(cases: dict[tuple[str, str], Any], file: Path) -> None:
    shown = {key: case["test"] for key, case in cases.items()}
    figure = Figure(figsize=(9, 1 + 0.28 * len(shown)), layout="constrained")
    axes = figure.subplots()
    speeds = [test["int8"]["ms"] / test["cascade"]["ms"] for test in shown.values()]
    gains = [test["cascade"]["accuracy"] - test["original"]["accuracy"] for test in shown.values()]
    colors = ["tab:red" if "distillation" in name else "tab:blue" for _, name in shown]
    bars = axes.barh([": ".join(key) for key in shown], speeds, color=colors)
    labels = [f"{x:.2f}x, {100 * gain:+.1f} points" for x, gain in zip(speeds, gains, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Speed over plain int8 in ONNX Runtime", xlim=(0, 1.4 * max(speeds)))
    axes.invert_yaxis()
    figure.savefig(file, dpi=100)
