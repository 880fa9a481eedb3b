"""What every training command shares: claiming its folder, its checkpoint, and running epochs."""

import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from occamnets._common.copying import deep_copy
from occamnets._common.files import check_writable, claiming, reporting_damage, settle
from occamnets._common.probe import noise, probing
from occamnets.data.images import check_images_open
from occamnets.data.preprocessing import Preprocessing
from occamnets.data.samples import DataSource
from occamnets.evaluation.photos import inherited_hashes
from occamnets.sources.names import names_a_folder
from occamnets.store.formats import CHECKPOINT, Kind, SplitHashes, check_can_hold, check_free
from occamnets.training.loop import LoadedBatches, Trainer
from occamnets.training.options import STRENGTH_OPTIONS, Options, flag

Checkpoint = dict[str, Any]

# What an older checkpoint was trained with, if it does not record the option. Any other was None.
_UNRECORDED = {
    "recipe": "default",
    "plain": False,
    "method": "erm",
    "jtt": False,
    "select": "accuracy",
}


@dataclass
class Job:
    """One run of `occamnets train` or `occamnets pretrain`, in one of its processes."""

    options: Options
    data: DataSource
    out: Path
    accelerator: Accelerator
    workers: int
    fingerprint: int = field(init=False)  # of the data, by which a resume notices other images
    preprocessing: Preprocessing = field(init=False)  # set by `prepare`

    def __post_init__(self) -> None:
        self.checkpoint: Checkpoint | None = None  # the one to resume from
        # Of the images that the model has been trained and validated on, earlier runs' included.
        self.hashes = SplitHashes()
        if names_a_folder(self.options.model):
            self.hashes = inherited_hashes(Path(self.options.model), self.data)
        if committee := getattr(self.options, "committee", None):
            self.hashes = self.hashes.union(inherited_hashes(Path(committee), self.data))

    @contextmanager
    def claiming(self, kind: Kind, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other commands from writing to `out`, and read any checkpoint to resume from."""
        self.accelerator.wait_for_everyone()  # `out` may lie in the data that others are listing
        with claiming(self.out) if self.accelerator.is_main_process else nullcontext():
            self.accelerator.wait_for_everyone()
            self.checkpoint = self._read_checkpoint(kind, resume, overwrite)
            yield
            self.accelerator.wait_for_everyone()

    def check_resumes(self, checkpoint: Checkpoint, same_data: bool = True) -> None:
        """Refuse a checkpoint that was made with other options, other data or more epochs."""
        out, epochs = self.out, self.options.epochs
        started_with = _UNRECORDED | checkpoint["options"]
        if started_with["select"] == "unbiased":  # as older checkpoints name it
            started_with["select"] = "group-balanced"
        for name, value in vars(self.options).items():
            was = started_with.get(name)
            # A committee's folder may move, and its votes are compared with the data.
            may_differ = name == "epochs" or (name == "committee" and was and value)
            if value != was and not may_differ:
                option = STRENGTH_OPTIONS[self.options.method] if name == "strength" else name
                raise ValueError(
                    f"{out} was started with {flag(option)} = {was}, not {value}. Resume with the "
                    "same options; only --epochs may change."
                )
        if not same_data or checkpoint["data"] != self.fingerprint:
            raise ValueError(
                f"{out} was started on other images, labels or groups. Resume with the same data, "
                "or choose another --out."
            )
        if epochs < (done := checkpoint["trainer"]["epochs_done"]):
            raise ValueError(
                f"{out} has trained for {done} epochs already, which is more than --epochs "
                f"{epochs}. Ask for {done} or more, or start again with --overwrite."
            )

    def prepare(self, model: nn.Module, own: Preprocessing, paths: Sequence[Path]) -> None:
        """Check the disk and every image, and suit the model's `own` preprocessing to them."""
        if self.accelerator.is_main_process:
            # The model and a checkpoint with Adam's two moments, beside those that they replace.
            weights = sum(tensor.nbytes for tensor in model.state_dict().values())
            moments = 2 * sum(each.nbytes for each in model.parameters() if each.requires_grad)
            copies = 1 if (self.out / CHECKPOINT.name).exists() else 2
            check_writable(self.out, copies * (2 * weights + moments))
        check_images_open(paths, progress=self.accelerator.is_local_main_process)
        name, fit = self.options.model, self.options.fit
        if names_a_folder(name):  # weights that we trained keep what they were trained with
            if fit not in (None, own.fit):
                raise ValueError(f"{name} was trained with --fit {own.fit}. Drop --fit.")
            self.preprocessing = own
        elif self.checkpoint:  # version 0.1.0 recorded none, and always cropped
            recorded = self.checkpoint.get("preprocessing", {"fit": "crop"})
            self.preprocessing = replace(own, **recorded)
        else:
            self.preprocessing = own.suited_to(paths, fit)

    def shuffled(self, dataset: Any, workers: int) -> LoadedBatches:
        options = self.options
        return LoadedBatches(dataset, options.batch_size, options.seed, self.accelerator, workers)

    def epochs(self, trainer: Trainer) -> Iterator[float]:
        """Train for the epochs that remain, and yield each one's loss."""
        while trainer.epochs_done < self.options.epochs:
            if not math.isfinite(loss := trainer.train_epoch()):
                raise ValueError(f"The loss became {loss}. Start again with a lower --lr.")
            yield loss

    def checkpoint_of(self, trainer: Trainer) -> Checkpoint:
        return {
            "options": vars(self.options),
            "data": self.fingerprint,
            "preprocessing": asdict(self.preprocessing),
            "trainer": trainer.state_dict(),
        }

    def _read_checkpoint(self, kind: Kind, resume: bool, overwrite: bool) -> Checkpoint | None:
        """Return the checkpoint in `out`, or None after checking that a new run may go there."""
        out = self.out
        if resume and overwrite:
            raise ValueError("--resume continues a run and --overwrite replaces it. Choose one.")
        settle(out)
        can_resume = (out / CHECKPOINT.name).exists()
        if resume and can_resume:
            check_can_hold(out, kind)
            checkpoint = read_checkpoint(out)
            found = "trained model" if "history" in checkpoint else "pretrained backbone"
            if found != kind:
                raise FileExistsError(f"{out} holds a {found}. Choose another --out.")
            return checkpoint
        other_way = f" It has no {CHECKPOINT.name} to resume from." * resume
        check_free(out, kind, overwrite, " Or --resume it." if can_resume else other_way)
        return None


def takes_channels_last(model: nn.Module, size: int) -> bool:
    """Say whether the model runs in channels-last memory. One that calls `view` may not."""
    candidate, images = deep_copy(model), noise(model, (3, size, size))
    try:
        candidate.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with probing(candidate):
            candidate(images.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def write_checkpoint(draft: Path, state: Checkpoint) -> None:
    """Write the checkpoint into a draft folder that `writing` gave."""
    buffer = io.BytesIO()  # torch.save hides why a file could not be written
    torch.save({"format_version": CHECKPOINT.version, **state}, buffer)
    (draft / CHECKPOINT.name).write_bytes(buffer.getbuffer())


def read_checkpoint(folder: Path) -> Checkpoint:
    settle(folder)
    path = folder / CHECKPOINT.name
    with reporting_damage(path):
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("its checksum is wrong")
        state = dict(torch.load(path, map_location="cpu", weights_only=True))
    CHECKPOINT.check_version(folder, state)
    return state
