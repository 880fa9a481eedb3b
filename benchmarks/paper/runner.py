"""Train and score one experiment with one seed, in a folder from which it can resume."""

import json
import math
import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from occamnets._common.devices import make_accelerator
from occamnets._common.files import writing
from occamnets._common.inputs import Groups
from occamnets.evaluation import evaluate
from occamnets.sources.names import copy_matching_weights
from occamnets.store.formats import CHECKPOINT, Format
from occamnets.training.backprop import infer_groups
from occamnets.training.job import read_checkpoint, write_checkpoint
from occamnets.training.loop import Trainer, build_objective
from occamnets.training.options import TrainingRecipe
from paper.experiment import Experiment, Scale
from paper.networks import build_loss, build_network
from paper.tasks import Sources, Task, load_task

_RESULT = Format("result.json", 1)
_CHECKPOINT_SECONDS = 30  # on a GPU, writing one takes a good part of an epoch's time


class OutOfTimeError(Exception):
    """The last finished epoch is saved."""


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    seed: int
    scale: Scale
    sources: Sources
    work: Path
    compile: bool = False

    @property
    def folder(self) -> Path:
        return self.work / self.scale.name / self.experiment.name / f"seed{self.seed}"

    @property
    def recipe(self) -> TrainingRecipe:
        return self.scale.recipes[self.experiment.data]

    @property
    def settings(self) -> dict[str, Any]:
        """As JSON holds them."""
        recipe = self.recipe
        settings = asdict(recipe.schedule) | {"batch_size": recipe.batch_size, "size": recipe.size}
        settings |= {"tau": recipe.tau, "method": asdict(self.scale.method(self.experiment))}
        if self.experiment.data == "biased_mnist":
            settings["p_bias"] = self.experiment.p_bias or self.scale.p_bias
            settings["images"] = "published" if self.sources.archive else "generated"
        return json.loads(json.dumps(settings))

    @property
    def pretraining(self) -> "Job | None":
        """The paper starts every BAR run of a network from the same ImageNet-100 weights."""
        if (self.scale.name, self.experiment.data) != ("paper", "bar"):
            return None
        return replace(self, experiment=Experiment("imagenet100", self.experiment.network), seed=0)

    @property
    def prerequisites(self) -> list["Job"]:
        needs_groups = self.scale.method(self.experiment).needs_groups
        return list(filter(None, [self.pretraining, needs_groups and self._plain.pretraining]))

    def result(self) -> dict[str, Any] | None:
        if not (self.folder / _RESULT.name).exists():
            return None
        return self._checked(_RESULT.read(self.folder, dict))

    def run(
        self, deadline: float = math.inf, on_epoch: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        """The last epoch is the one scored, so no data chooses a checkpoint."""
        torch.compiler.reset()  # or the models of earlier runs would use up its recompilations
        accelerator = make_accelerator()
        task = load_task(self.experiment, self.scale, self.sources, self.seed, accelerator)
        state: dict[str, Any] = {"settings": self.settings, "seconds": 0.0, "losses": []}
        if (self.folder / CHECKPOINT.name).exists():
            state = self._checked(read_checkpoint(self.folder))
        groups = task.groups
        if groups is None and self.scale.method(self.experiment).needs_groups:
            if "hard" not in state:
                state["hard"] = self._infer_groups(task, accelerator).minority
            groups = Groups.of_two(state["hard"])
        model = self._network(task)
        trainer = self._trainer(model, task, groups, accelerator)
        if "trainer" in state:
            trainer.load_state_dict(state["trainer"])
        epochs, saved_at = self.recipe.schedule.epochs, time.monotonic()
        while trainer.epochs_done < epochs:
            start, title = time.monotonic(), f"{self.experiment.name}, seed {self.seed}, epoch"
            state["losses"].append(trainer.train_epoch(title))
            state["seconds"] += (now := time.monotonic()) - start
            if now > min(deadline, saved_at + _CHECKPOINT_SECONDS) or trainer.epochs_done == epochs:
                with writing(self.folder) as draft:
                    write_checkpoint(draft, state | {"trainer": trainer.state_dict()})
                saved_at = now
            if on_epoch is not None:
                on_epoch({name: state[name] for name in ("settings", "seconds", "losses")})
            if now > deadline:
                raise OutOfTimeError
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # all are scored in float32
        result = {
            "seed": self.seed,
            "settings": self.settings,
            "device": _describe(accelerator.device),
            "seconds": state["seconds"],
            "last_loss": state["losses"][-1],
            "scores": {
                split: evaluate(model, classes=task.classes, **arguments).to_dict()
                for split, arguments in task.evaluations.items()
            },
        }
        with writing(self.folder) as draft:
            _RESULT.write(draft, result)

    def _network(self, task: Task) -> nn.Module:
        torch.manual_seed(self.seed)
        model = build_network(self.experiment, self.scale, len(task.classes), self.recipe.size)
        if self.pretraining:
            copy_matching_weights(
                read_checkpoint(self.pretraining.folder)["trainer"]["model"], model
            )
        return model

    def _trainer(
        self, model: nn.Module, task: Task, groups: Groups | None, accelerator: Accelerator
    ) -> Trainer:
        schedule = self.recipe.schedule
        objective = build_objective(
            self.scale.method(self.experiment),
            model,
            build_loss(self.experiment, self.recipe.tau),
            groups,
            total_steps=schedule.epochs * len(task.batches),
            record_gate_targets=self.recipe.tau is not None,
        )
        trainer = Trainer(model, objective, task.batches, schedule, accelerator, seed=self.seed)
        if self.compile:  # as CUDA graphs, since a small model's step is spent launching kernels
            mode = "reduce-overhead" if accelerator.device.type == "cuda" else None
            trainer.loss = torch.compile(trainer.loss, mode=mode, dynamic=False)
        return trainer

    def _infer_groups(self, task: Task, accelerator: Accelerator) -> Groups:
        plain = self._plain._network(task)
        return infer_groups(
            plain, task.batches, task.in_order, self.recipe.schedule, accelerator, self.seed
        )

    @property
    def _plain(self) -> "Job":
        return replace(self, experiment=Experiment(self.experiment.data, "resnet18"))

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        if saved["settings"] != self.settings:
            raise ValueError(
                f"{self.folder} was started with {saved['settings']}, not {self.settings}. Choose "
                "another --work folder."
            )
        return saved


def _describe(device: torch.device) -> str:
    name = f"{platform.machine()} {device.type}, {torch.get_num_threads()} thread(s)"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else name
    return f"{name}, torch {torch.__version__}"
