"""Set our recipes against a tuned plain model on shifted data, and fill in docs/results.md.

    python benchmarks/shift.py --bar BAR --styles Styles --imagenet20 ImageNet-20
    python benchmarks/shift.py --waterbirds waterbirds_v1.0
    python benchmarks/shift.py --scenes seg_train --cifar CIFAR-10/train --trashnet dataset-resized

It trains only what results/shift.json lacks, and skips a data set that is not given.
"""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from common import markdown_table
from recorded import SEEDS, Recorded, command
from shifted import photos
from shifted.refits import measure_plain, measure_refit, measure_two_lines

RATES = (0.003, 0.01, 0.03, 0.1, 0.3)  # of the plain model, which takes its best on shifted images
REFITS: dict[str, dict[str, Any]] = {
    "The default": {"strength": 0, "restyle": False},
    "`refit`": {},
}
WITH_GROUPS: dict[str, dict[str, Any]] = {
    "`refit`, with the groups": {"groups": True},
    "`refit`, with the balanced set": {"balanced": True},
}
LOOPS = {
    "A plain loop": partial(measure_plain, epochs=3),
    "The two changed lines": partial(measure_two_lines, epochs=3),
}
LOOPED = "waterbirds-resnet18"
SETS = {
    "waterbirds-resnet18": "Waterbirds",
    "waterbirds-resnet50": "Waterbirds, ResNet-50",
    "styles": "Styles",
    "watermark": "Watermark",
    "unmarked": "No shortcut",
    "bar": "BAR",
    "pasted": "Pasted CIFAR",
    "pasted-trash": "Pasted TrashNet",
}


def run(
    recorded: Recorded,
    work: Path,
    bar: Path | None,
    styles: Path | None,
    imagenet20: Path | None,
    waterbirds: Path | None,
    scenes: Path | None,
    cifar: Path | None,
    trashnet: Path | None,
) -> None:
    sets = [photos.styles(styles, work)] if styles else []
    sets += [photos.imagenet20(imagenet20, work, marked) for marked in (False, True) if imagenet20]
    sets += [photos.bar(bar, work)] if bar else []
    sets += [photos.waterbirds(waterbirds, work, f"resnet{n}") for n in (18, 50) if waterbirds]
    if scenes and cifar:
        sets.append(
            photos.pasted("pasted", cifar, scenes, work, side=0.4, following=0.95, size=128)
        )
    if scenes and trashnet:
        sets.append(
            photos.pasted("pasted-trash", trashnet, scenes, work, side=0.5, following=0.9, size=160)
        )
    for each in sets:
        recorded.tune_and_repeat(f"{each.name}, plain", RATES, partial(measure_plain, each))
        if imagenet20 and each.name == "watermark":
            measure = partial(measure_plain, each, taught=photos.imagenet20(imagenet20, work))
            recorded.tune_and_repeat(f"{each.name}, unmarked plain", RATES, measure)
        for (way, options), seed in product(ways_on(each.name).items(), SEEDS):
            recorded.run(f"{each.name}, {way}", seed, partial(measure_refit, each, **options))
    for each, (way, loop), seed in product(sets, LOOPS.items(), SEEDS):
        if each.name == LOOPED:
            recorded.run(f"{each.name}, {way}", seed, partial(loop, each, 0.001))


def ways_on(name: str) -> dict[str, dict[str, Any]]:
    return REFITS | WITH_GROUPS if name.startswith(("styles", "waterbirds")) else REFITS


def table(recorded: Recorded, _title: str) -> str:
    columns = {"Shifted test": "test", "Worst group": "test, worst group"}
    columns |= {"Familiar": "familiar", "leaving early": "familiar, early"}
    rows = []
    for name, title in SETS.items():
        rate = recorded.best(f"{name}, plain", RATES)
        ways = {f"Plain, tuned ({rate})": f"plain, {rate}"} | {way: way for way in ways_on(name)}
        ways |= {way: way for way in LOOPS if name == LOOPED}
        if name == "watermark":
            rate = recorded.best(f"{name}, unmarked plain", RATES)
            ways["Plain, trained without marks"] = f"unmarked plain, {rate}"
        for row, (label, way) in enumerate(ways.items()):
            cells = {c: recorded.cell(f"{name}, {way}", figure) for c, figure in columns.items()}
            rows.append({"Photos": "" if row else title, "Last layers": label} | cells)
    return markdown_table(rows)


if __name__ == "__main__":
    folders = ("bar", "styles", "imagenet20", "waterbirds", "scenes", "cifar", "trashnet")
    command(__doc__, "shift", run, table, Path("runs/shift"), folders)
