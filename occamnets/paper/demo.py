"""The paper's biased digits at work: the demo, and the archive that `generate` writes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from occamnets._common.answers import choose_exits, top_class
from occamnets._common.devices import make_accelerator
from occamnets._common.display import note, with_progress
from occamnets._common.files import check_writable
from occamnets._common.probe import evaluating, placement
from occamnets.data import BiasedDigits
from occamnets.data.biased_digits import UNBIASED, biased_digits, font_glyphs, mnist_glyphs
from occamnets.evaluation.metrics import evaluate
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet
from occamnets.model.paper_backbones import NarrowResNet
from occamnets.model.wrap import wrap
from occamnets.training.loop import LoadedBatches, Objective, Schedule, Trainer
from occamnets.tune.benchmark import benchmark

P_BIAS = 0.75
_SIZE = 64
_TEST_IMAGES = 5000
_BATCH_SIZE = 128
# Chosen for both models on unbiased validation images.
_LEARNING_RATE = 0.05
_HEAD_WIDTH = 16  # the default would outweigh so small a backbone
_EXITS = ("layer1", "layer2", "layer3", "layer4")


def run_demo(
    mnist: Path | None, picture: Path, seed: int, epochs: int, images: int, device: str | None
) -> dict[str, Any]:
    """Train a plain ResNet and its OccamNet on biased digits, and score both on unbiased ones."""
    accelerators = [make_accelerator(device_name=device) for _ in range(2)]
    note(
        f"In training, colour, size, texture and letters each give the digit away {P_BIAS:.0%} "
        "of the time. In the test they do not."
    )
    check_writable(picture.parent)
    training = _draw(mnist, "train", images, P_BIAS, 2 * seed)
    test = _draw(mnist, "t10k", min(images, _TEST_IMAGES), UNBIASED, 2 * seed + 1)
    test_images = test.images / 255
    test_batches = list(zip(test_images.split(250), test.labels.split(250), strict=True))

    torch.manual_seed(seed)
    plain = NarrowResNet(num_classes=10, width=16, blocks=1, stem="light")
    occam = wrap(plain, _EXITS, example_input=test_images, min_head_width=_HEAD_WIDTH)
    schedule = Schedule(epochs, _LEARNING_RATE)
    for title, model, criterion, accelerator in (
        ("Plain ResNet, epoch", plain, nn.CrossEntropyLoss(), accelerators[0]),
        ("OccamNet, epoch", occam, OccamLoss(), accelerators[1]),
    ):
        batches = LoadedBatches(training, _BATCH_SIZE, seed, accelerator)
        trainer = Trainer(model, Objective(criterion), batches, schedule, accelerator, seed=seed)
        for _ in range(epochs):
            trainer.train_epoch(title)

    scores = evaluate(occam, test_batches)
    timing = benchmark(occam, test_images[:256], repeats=15)
    _draw_class_maps(occam, test_images[:10], test.labels[:10], picture)
    figures = {name: getattr(scores, name) for name in ("accuracy", "exit_rates", "exit_accuracy")}
    figures |= {"speedup": timing.speedup, "speedup_over_eager": timing.speedup_over_eager}
    return {
        "digits": "fonts" if mnist is None else "mnist",
        "p_bias": P_BIAS,
        "seed": seed,
        "erm": {"accuracy": evaluate(plain, test_batches).accuracy},
        "occam": figures,
        "picture": str(picture),
    }


def _draw(mnist: Path | None, part: str, count: int, p_bias: float, seed: int) -> BiasedDigits:
    glyphs = mnist_glyphs(mnist, part) if mnist else font_glyphs("0123456789", count, seed)
    return biased_digits(glyphs.take(0, count), p_bias, _SIZE, seed)


def _draw_class_maps(model: OccamNet, images: Tensor, labels: Tensor, file: Path) -> None:
    """Draw a column for each image: the image, then each exit's map for the class that it gave."""
    with evaluating(model), torch.no_grad():
        output = model.forward_exits(images.to(*placement(model)))
    answers = top_class(output.exit_logits)
    taken = choose_exits(output.gate_logits, model.thresholds)
    rows, columns = 1 + len(model.exits), len(images)

    figure = Figure(figsize=(1.3 * columns + 0.5, 1.5 * rows + 0.4), layout="constrained")
    figure.suptitle("Each exit's map for the class it answers. A frame marks the exit taken.")
    axes = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    axes[0, 0].set_ylabel("image")
    for i, image in enumerate(images):
        axes[0, i].imshow(image.permute(1, 2, 0).numpy())
        axes[0, i].set_title(f"label {labels[i]}", fontsize=10)
    for j, row in enumerate(axes[1:]):
        row[0].set_ylabel(f"exit {j}" if j else "exit 0 (biased)")
        maps = output.cam(j, answers[:, j]).float().cpu().clamp(min=0).numpy()
        for i, axis in enumerate(row):
            box = (0, 1, 0, 1)
            axis.imshow(images[i].amax(dim=0).numpy(), cmap="gray", extent=box)
            axis.imshow(maps[i], cmap="inferno", alpha=0.6, interpolation="bilinear", extent=box)
            right = int(answers[i, j]) == int(labels[i])
            title = f"{answers[i, j]}" if right else f"{answers[i, j]}, wrong"
            axis.set_title(title, fontsize=10, color="black" if right else "firebrick")
            if taken[i] == j:
                axis.spines[:].set(color="deepskyblue", linewidth=4)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def write_archive(root: Path, splits: Mapping[str, BiasedDigits], p_bias: float) -> None:
    """Write the train, val and test splits in the layout in which Biased MNISTv2 is published."""
    train, val, level = splits["train"], splits["val"], f"full_{p_bias:g}"
    test = _write_images(root / "full/test", splits["test"])
    records = _write_images(root / level / "trainval", train)
    records += _write_images(root / level / "trainval", val, first=len(train))
    for name, content in {
        "full/test": test,
        "train_ixs": list(range(len(train))),
        "val_ixs": list(range(len(train), len(records))),
        f"{level}/trainval": records,  # last, as it is what marks an archive
    }.items():
        (root / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")


def _write_images(folder: Path, digits: BiasedDigits, first: int = 0) -> list[dict[str, int]]:
    """Write the images and their masks, numbered from `first`, and return their records."""
    masks, records = folder.with_name(f"{folder.name}_masks"), []
    for each in (folder, masks):
        each.mkdir(parents=True, exist_ok=True)
    for row in with_progress(range(len(digits)), "Writing images"):
        image = Image.fromarray(digits.images[row].permute(1, 2, 0).numpy())
        image.save(folder / f"{first + row}.jpg", quality=98, subsampling=0)
        Image.fromarray(digits.masks[row].numpy()).save(masks / f"{first + row}.png")
        factors = {f"{name}_ix": int(values[row]) for name, values in digits.factors.items()}
        records.append({"index": first + row, "digit": int(digits.labels[row]), **factors})
    return records
