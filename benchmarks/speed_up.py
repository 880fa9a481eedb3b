"""Speed up a trained model, and set the cascade against plain float and int8 on unseen photos.

    python benchmarks/speed_up.py resnet50|resnet18|convnext|mobilenet|vit|dinov2 IMAGENET_20
    python benchmarks/speed_up.py resnet50_1000 ACUITY NIPS_2017
    python benchmarks/speed_up.py tables

Run it on an idle machine. The cascades go to runs/speed_up, and the figures to the results and the
docs. It fails if a target is missed.
"""

import json
import sys
from pathlib import Path
from typing import Any

from cascades import picture
from common import DOCS, RESULTS, cpu_name, fill_marked, markdown_table, write_results

MODELS = {
    "resnet50": "ResNet-50",
    "resnet50_1000": "ResNet-50, 1,000 classes",
    "resnet18": "ResNet-18",
    "convnext": "ConvNeXt-T",
    "mobilenet": "MobileNet-v3",
    "vit": "ViT-B/16",
    "dinov2": "DINOv2-small",
}
PAGE = DOCS / "speed.md"
ONE_POINT = 0.01 + 1e-4  # the results are rounded


def recorded() -> dict[str, Any]:
    files = {title: RESULTS / f"speed_up_{name}.json" for name, title in MODELS.items()}
    return {
        f"{title}, {name}" if name else title: case
        for title, file in files.items()
        if file.exists()
        for name, case in json.loads(file.read_text())["results"]["cases"].items()
    }


def speedup(case: dict[str, Any], baseline: str) -> float:
    test = case["test"]
    return (
        test[best_single(case) if baseline == "best single" else baseline]["ms"]
        / test["cascade"]["ms"]
    )


def best_single(case: dict[str, Any]) -> str:
    """The fastest plain model in ONNX Runtime that loses at most a point on the test photos."""
    test = case["test"]
    plain = [name for name in test if name.startswith(("int8", "float"))]
    safe = [name for name in plain if loss(case, name) <= ONE_POINT]
    return min(safe, key=lambda name: test[name]["ms"])


def loss(case: dict[str, Any], variant: str = "cascade") -> float:
    return case["test"]["float"]["accuracy"] - case["test"][variant]["accuracy"]


def misses(case: dict[str, Any]) -> list[str]:
    slow = [f"{x:g}x {name}" for name, x in case["targets"].items() if speedup(case, name) < x]
    return slow + ["the test loss"] * (loss(case) > ONE_POINT)


def table(kind: str) -> str:
    row = {"speeds": _speed_row, "losses": _loss_row, "steps": _step_row}[kind]
    return markdown_table([{"Case": name, **row(case)} for name, case in recorded().items()])


def _speed_row(case: dict[str, Any]) -> dict[str, str]:
    baselines = {"Float": "float", "int8": "int8", "OpenVINO int8": "OpenVINO int8"}
    row = {title: f"{speedup(case, name):.2f}x" for title, name in baselines.items()}
    row["Best single"] = f"{speedup(case, 'best single'):.2f}x ({best_single(case)})"
    row["Target"] = "; ".join(f"{x:g}x {name}" for name, x in case["targets"].items())
    return row | {"Missed": "; ".join(misses(case)) or "-"}


def _loss_row(case: dict[str, Any]) -> dict[str, str]:
    def cell(name: str) -> str:
        return "{accuracy:.1%} / {agreement:.1%}".format(**case["test"][name])

    return {
        "Original": f"{case['test']['float']['accuracy']:.1%}",
        "Cascade": cell("cascade"),
        "int8": cell("int8"),
        "OpenVINO int8": cell("OpenVINO int8"),
        "Points lost": f"{100 * loss(case):.1f}",
    }


def _step_row(case: dict[str, Any]) -> dict[str, str]:
    def describe(step: dict[str, Any]) -> str:
        parts = [f"{step['precision']} {step['size']} px", *["taught"] * step["taught"]]
        parts += [f"{step['float_layers']} in float"] * (step["float_layers"] > 0)
        return f"{', '.join(parts)}: {step['share']:.0%}"

    report = case["report"]
    return {
        "Steps, and the photos that each answers": "; ".join(map(describe, report["steps"])),
        "Predicted ms": f"{1e3 * report['cascade']['seconds']:.1f}",
        "Measured ms": f"{case['test']['cascade']['ms']:.1f}",
        "Minutes to make": f"{case['seconds_taken'] / 60:.1f}",
    }


def main(name: str, *paths: str) -> None:
    cases = {}
    if name != "tables":
        from cascades import contest, jobs

        cases = contest.contest(getattr(jobs, name)(*map(Path, paths)), Path("runs/speed_up", name))
        write_results(f"speed_up_{name}", {"cpu": cpu_name(), "cases": cases})
    PAGE.write_text(fill_marked(PAGE.read_text("utf-8"), table, "cascade "), "utf-8")
    picture.draw(recorded(), DOCS / "cascades.png")
    print(table("speeds"), table("losses"), table("steps"), sep="\n")
    if missed := {name: misses(case) for name, case in cases.items() if misses(case)}:
        sys.exit(f"Missed: {missed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
