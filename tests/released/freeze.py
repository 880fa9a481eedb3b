"""Write a release's folder: run `python -m tests.released.freeze FOLDER` with it installed."""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

import occamnets
from occamnets import debias
from occamnets.evaluation import evaluate
from occamnets.tune.measure import CLOCK
from tests.cli import figures
from tests.clocks import PricedSteps
from tests.helpers import (
    COLORS,
    LAYERS,
    as_if_trained,
    images,
    labels,
    spread_over_exits,
    write_photo,
)
from tests.released import COMMANDS, TRAINING
from tests.serve.patterns import PatternNet, batched, patterns

BATCH = images(6, 32)


def write_folders(out):
    photos, results = out / "photos", {}
    for name, color in COLORS.items():
        for i in range(5):
            write_photo(photos / name / f"{i}.png", color, seed=i, size=(8, 8))
    for name, (command, *options) in COMMANDS.items():
        figures(command, photos, *options, *TRAINING, "--epochs", 2, "--out", out / name)
        with tempfile.TemporaryDirectory() as twin:
            shutil.copytree(out / name, twin, dirs_exist_ok=True)
            again = [*options, *TRAINING, "--epochs", 3, "--out", twin, "--resume"]
            result = figures(command, photos, *again)
        results[name] = {key: "" if value == twin else value for key, value in result.items()}
    figures("calibrate", out / "occamnet-run", photos, "--max-accuracy-drop", 0.5, "--workers", 0)
    (out / "occamnet-run" / "calibration.png").unlink()
    lwbc = ["--method", "lwbc", "--model", out / "backbone", "--epochs", 5, "--members", 3]
    figures("train", photos, *lwbc, "--workers", 0, "--out", out / "committee-run")
    (out / "resumed.json").write_text(json.dumps(results, indent=1) + "\n")

    runs = {folder.name: occamnets.load_run(folder) for folder in out.glob("*-run")}
    with torch.no_grad():
        save_file({name: run.model(BATCH) for name, run in runs.items()}, out / "runs.safetensors")
    return runs


def write_pickles(out, runs):
    def wrapped(**options):
        backbone = timm.create_model("frozen_resnet", num_classes=5)
        model = as_if_trained(occamnets.wrap(backbone, LAYERS, max_head_width=8, **options), BATCH)
        spread_over_exits(model, BATCH)
        return model

    model, batches = wrapped(), [(BATCH, labels(6))]
    loss = occamnets.OccamLoss()
    loss(model.forward_exits(BATCH), labels(6), index=torch.arange(6))
    lwbc = debias.LWBC(BATCH.mean(dim=(2, 3)), labels(6), members=3, epochs=5).fit()
    models = {"OccamNet": model, "kept head": wrapped(keep_head=True).freeze_backbone()}
    models |= {"EarlyExit": occamnets.EarlyExit(model), "committee": runs["committee-run"].model}
    with torch.no_grad():
        outputs = {name: each(BATCH) for name, each in models.items()}
        outputs["exits"] = model.forward_exits(BATCH)
    losses = {
        "OccamLoss": loss,
        "GroupDRO": debias.GroupDRO([4, 2]),
        "SpectralDecoupling": debias.SpectralDecoupling([0.1, 0.2]),
        "Upweighting": debias.Upweighting([4, 2]),
    }
    states = {name: each.state_dict() for name, each in (models | losses).items()}
    torch.save(states, out / "state-dicts.pt")
    results = {
        "Benchmark": occamnets.benchmark(model, BATCH, repeats=1),
        "Endpoints": occamnets.endpoints(timm.create_model("frozen_resnet")),
        "Evaluation": evaluate(model, batches),
        "LWBC": lwbc,
        "OperatingPoint": occamnets.calibrate(wrapped(), batches),
        "Run": runs["committee-run"],
    }
    pickles = {"models": models, "outputs": outputs, "losses": losses, "results": results}
    pickles["preset"] = occamnets.occam_resnet18(5, width=8).to("meta")  # its weights are large
    torch.save(pickles, out / "pickles.pt")


def write_tuned(out):
    """Cascades, and models with linear heads."""
    photos, truth, hard = patterns(400)
    options = {"sizes": [16], "groups": hard, "max_accuracy_drop": 0.05}
    in_torch = {"runtimes": ["torch"], "precisions": ["float32"]}
    refitted = occamnets.wrap(timm.create_model("frozen_resnet", num_classes=3), LAYERS)
    batches = batched(photos, truth)
    features = debias.FrozenFeatures.of(as_if_trained(refitted, photos), batches)
    results = {"FrozenFeatures": features, "Refitted": debias.refit(refitted, features, strength=0)}
    results["OperatingPoint"] = occamnets.calibrate(copy.deepcopy(refitted), batches, groups=hard)
    CLOCK.set(PricedSteps())
    models = {
        "cascade": occamnets.speed_up(PatternNet(), batches, **options),
        "cascade-of-exits": occamnets.speed_up(refitted, batches, **options, **in_torch),
        "linear-heads": refitted,
    }
    for name, model in models.items():
        occamnets.save(model, out / name) if model is refitted else model.save(out / name)
    with torch.no_grad():
        outputs = {name: model(photos[:8]) for name, model in models.items()}
    pickles = {"models": models, "outputs": outputs, "results": results}
    torch.save(pickles | {"state": refitted.state_dict()}, out / "tuned.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(sys.argv[1])
    write_pickles(folder, write_folders(folder))
    write_tuned(folder)
