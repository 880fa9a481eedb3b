"""Knowledge distillation: train a model's exits, or a student for small images, on its answers."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.answers import NEVER, class_logits, probabilities, top_class
from occamnets._common.display import with_progress
from occamnets._common.inputs import check_batches, images_and_labels
from occamnets._common.probe import evaluating, placement, probing, tensors_in
from occamnets.backends.modules import StepModules
from occamnets.backends.segments import ExitLogits
from occamnets.backends.step import Step, precision_name
from occamnets.backends.views import Resize
from occamnets.data.preprocessing import shift_and_mirror
from occamnets.model.edits import batch_norms
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.risk.control import SAMPLE_SIZE, RiskTarget
from occamnets.risk.duplicates import Thumbnails, near_copies
from occamnets.risk.observations import effective_size
from occamnets.tune.measure import CLOCK, CalibrationSet, Sample, draw_sample

_ROWS = 32
_ANSWERING_SHARE = 1 / 3  # of the time, at most
_MOST_EPOCHS = 100
_TEMPERATURE = 2
_RATE, _DECAY = 1e-3, 0.05  # AdamW's
_WARM_UP = 0.15  # of the time
_EARLY_WEIGHT = 0.3  # of each early exit's loss
_SHIFT = 1 / 8  # of the side
_SAME_WHEN_FLIPPED = 0.8  # the share of answers that a flip must keep, as it does not of digits
_TEACHING_BYTES = 2**31

_KEPT_SHARE = 0.7  # of the sources stay in the calibration set, if there is no `teach_on`
_FEWEST_TO_TEACH = 32
# If many of `teach_on` are copies at a distance over `_FAINT`, others are too altered to be found.
# Many is `_MOST_FAINT` of the smaller set, plus the share of unrelated images that match by chance.
_FAINT, _MOST_FAINT, _BY_CHANCE = 0.28, 0.02, 0.005


def distill(
    model: OccamNet, batches: Any, *, epochs: int = 5, lr: float = 0.01, progress: bool = False
) -> list[float]:
    """Train an OccamNet's early exits by knowledge distillation from its own classifier.

    Examples:
        >>> import occamnets, timm
        >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6), keep_head=True)
        >>> len(distill(model, [torch.randn(4, 3, 32, 32)], epochs=2))
        2

    It needs no labels. The backbone, its BatchNorm statistics and its classifier do not change. The
    early exits stay shut until you call `calibrate`, on other images.

    Args:
        model: An OccamNet that kept its classifier, as `wrap(model, keep_head=True)` does.
        batches: A DataLoader or a list, of images like those that you will serve. Any labels are
            ignored.
        epochs: The number of epochs.
        lr: The peak learning rate of AdamW's one-cycle schedule.
        progress: Show a progress bar.

    Returns:
        Each epoch's mean loss.
    """
    check_occamnet(model, "distill")
    check_batches(batches)
    if not model.cut.keeps_classifier:
        raise ValueError("distill needs the model's own classifier. Wrap it with keep_head=True.")
    if _count(batches) == 0 or epochs < 1:
        raise ValueError("distill needs at least one batch and one epoch.")

    optimizer = torch.optim.AdamW(model.exits.parameters(), lr)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=epochs * len(batches))
    # Suppression would pull the exits away from the classifier that they are to stand in for.
    criterion = OccamLoss(cam_weight=0.0, tau_0=0.5)
    device, dtype = placement(model)
    means, shape = list[float](), model.cut.image_shape

    def losses(epoch: int) -> Iterator[Tensor]:
        nonlocal shape
        for batch in with_progress(batches, f"Epoch {epoch + 1}/{epochs}", show=progress):
            images = images_and_labels(batch)[0].to(device, dtype)
            output, shape = model.forward_exits(images), tuple(images.shape[1:])
            yield criterion.objective(output, probabilities(output.exit_logits[:, -1].detach()))
            schedule.step()

    with _only_exits_learning(model):
        for epoch in range(epochs):
            means.append(_descend(optimizer, losses(epoch)) / len(batches))
            if not math.isfinite(means[-1]):
                raise ValueError(
                    f"The loss became {means[-1]}, so the exits are back as they were. Check the "
                    "images for NaN, lower lr, or keep the model in float32."
                )
    model.shut_exits()
    model.served_shape = shape
    return means


class Teacher:
    """Distils a model into a student, which is a copy of it that takes small images.

    It uses as many of the `images` as the model can answer in a third of the `seconds`.

    Attributes:
        used: the checksums of the images that the student was trained on.
        spent: the seconds that distillation took.
    """

    def __init__(
        self, modules: StepModules, images: Mapping[int, Tensor], seconds: float, progress: bool
    ) -> None:
        self._modules, self._images = modules, images
        self._seconds, self._progress, self._now = seconds, progress, CLOCK.get().now
        self._device, self._dtype = placement(modules.model)
        self.used, self.spent = list[int](), 0.0

    @torch.inference_mode(False)
    def teach(self, step: Step) -> Step:
        """Train a student for the step's size, store it in `modules`, and return its step."""
        step, start = replace(step, taught=True), self._now()
        views, targets, flips = self._ask(step, deadline=start + _ANSWERING_SHARE * self._seconds)
        student = self._modules.student(step).float().requires_grad_()
        with torch.random.fork_rng([]):
            torch.random.default_generator.manual_seed(0)
            self._train(student, views, targets, flips, deadline=start + self._seconds)
        self._modules.taught[step.size] = student.to("cpu", self._dtype).state_dict()
        self.spent = self._now() - start
        return step

    def _ask(self, step: Step, deadline: float) -> tuple[Tensor, Tensor, bool]:
        """Return the small images, the teacher's probabilities, and whether mirroring is safe."""
        resize = Resize.of(self._modules.image_shape, step)
        assert resize is not None
        whole = replace(step, size=min(self._modules.image_shape[1:]), taught=False)
        model = self._modules.logits(replace(whole, precision=precision_name(self._dtype)))

        def answers(images: Tensor) -> Tensor:
            with probing(model), self._mixed_precision():
                logits = tensors_in(model(images.to(self._device, self._dtype, copy=True)))[-1]
            return probabilities(logits.float() / _TEMPERATURE).cpu()

        keys, views, targets = list(self._images), [], []
        for first in with_progress(
            range(0, len(keys), _ROWS), "Running the teacher", self._progress
        ):
            self.used += keys[first : first + _ROWS]
            images = torch.stack([self._images[key] for key in self.used[first:]]).float()
            views.append(resize(images))
            targets.append(answers(images))
            if first == 0:
                same = top_class(answers(images.flip(3))) == top_class(targets[0])
            if self._now() > deadline:
                break
        flips = bool(same.float().mean() >= _SAME_WHEN_FLIPPED)
        return torch.cat(views), torch.cat(targets), flips

    def _train(
        self, student: Any, views: Tensor, targets: Tensor, flips: bool, deadline: float
    ) -> None:
        """One cycle of AdamW, which ends at the deadline. The exits learn too, if there are any."""
        wrapped = self._modules.occamnet
        model = student if wrapped is None else ExitLogits(student, range(1, len(wrapped.exits)))
        norms = [norm.train() for norm in batch_norms(student)]
        # Without BatchNorm such a rate wrecks a model, so there it is relative to each weight.
        weights = list(student.parameters())
        peaks = [
            _RATE * (1 if norms else float(w.detach().square().mean().sqrt())) for w in weights
        ]
        groups = [{"params": each} for each in weights]
        optimizer = torch.optim.AdamW(groups, weight_decay=_DECAY * bool(norms), fused=True)
        start, most = self._now(), _MOST_EPOCHS * math.ceil(len(views) / _ROWS)
        seconds = max(deadline - start, 1e-9)

        def losses() -> Iterator[Tensor]:
            for update in with_progress(
                range(most), f"Distilling, {seconds:.0f} s", self._progress
            ):
                done = max((update + 0.5) / most, (self._now() - start) / seconds)
                if done >= 1:
                    return
                share = min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = share * peak
                rows = torch.randperm(len(views), device="cpu")[:_ROWS]
                images = shift_and_mirror(views[rows], int(_SHIFT * min(views.shape[2:])), flips)
                images = images.to(self._device).contiguous(memory_format=memory_format)
                with self._mixed_precision():
                    by_exit = tensors_in(model(images))
                target = targets[rows].to(self._device)
                softened = (class_logits(each.float()) / _TEMPERATURE for each in by_exit)
                *early, last = (F.cross_entropy(each, target) for each in softened)
                yield last + _EARLY_WEIGHT * sum(early)

        is_channels_last = self._modules.tuned[precision_name(self._dtype)].channels_last
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        _descend(optimizer, losses())

    def _mixed_precision(self) -> torch.autocast:
        """In bfloat16 where the device computes in it."""
        kind = self._device.type
        if kind == "cuda":
            return torch.autocast(kind, torch.bfloat16, torch.cuda.is_bf16_supported(False))
        return torch.autocast(kind, enabled=kind == "cpu" and torch.cpu._is_avx512_bf16_supported())


def teaching_images(
    sample: Sample,
    teach_on: Iterable[Any] | None,
    calibration: CalibrationSet,
    target: RiskTarget,
) -> dict[int, Tensor]:
    """Choose images for distillation, by their checksums and in a random order.

    They are those of `teach_on` that have no copy in the calibration set, or else part of that set.
    """
    most = max(_FEWEST_TO_TEACH, _TEACHING_BYTES // sample.images[0].nbytes)
    if teach_on is None:
        count, size = len(calibration.sources.unique()), effective_size(calibration.sources)
        kept = math.ceil(
            max(_KEPT_SHARE * size, SAMPLE_SIZE + target.images_to_test) * count / size
        )
        spare = {key: number for key, number in calibration.source_of.items() if number >= kept}
        images = draw_sample(calibration.batches, most, spare.get).drawn
    else:
        # The sample comes first, so that `draw_sample` holds the others to its shape.
        given = chain([sample.images], teach_on)
        images = draw_sample(given, most, lambda key: None if key in sample.keys else key).drawn
        is_copy = _are_copies(images.values(), calibration.thumbnails) if images else ()
        images = {key: images[key] for key, copy in zip(images, is_copy, strict=True) if not copy}
    if len(images) < _FEWEST_TO_TEACH:
        raise ValueError(
            f"Distillation needs at least {_FEWEST_TO_TEACH} images besides the calibration set "
            f"and its near copies, and has {len(images)}. Give other images as teach_on, such as "
            "the model's training images."
        )
    if not all(image.isfinite().all() for image in images.values()):
        raise ValueError("An image for distillation has a NaN or infinite pixel. Leave it out.")
    return images


def _are_copies(images: Collection[Tensor], others: Thumbnails) -> list[bool]:
    """For each image, whether it is a near copy of one of the others."""
    copies = near_copies(Thumbnails.joined([others, *(Thumbnails.of(x[None]) for x in images)]))
    tested = len(others.detail)
    is_copy = copies.first[tested:] < tested
    faint = int((is_copy & (copies.distance[tested:] > _FAINT)).sum())
    if faint > 1 + _MOST_FAINT * min(len(images), tested) + _BY_CHANCE * len(images):
        raise ValueError(
            "teach_on holds augmented copies of calibration images, and not all such copies can be "
            "detected and left out. Give other photos, or leave out teach_on."
        )
    return is_copy.tolist()


def _descend(optimizer: torch.optim.Optimizer, losses: Iterable[Tensor]) -> float:
    """Take one optimiser step on each loss. Returns their sum."""
    total = torch.zeros(())
    with torch.inference_mode(False), torch.enable_grad():
        for loss in losses:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
            total = total + loss.detach()
    return float(total)


def _count(batches: Any) -> int:
    try:
        return len(batches)
    except TypeError as error:
        raise TypeError(
            "distill goes over the batches in every epoch, and must know how many there are. Pass "
            "a DataLoader or a list that has a length."
        ) from error


@contextmanager
def _only_exits_learning(model: OccamNet) -> Iterator[None]:
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    before = copy.deepcopy(model.exits.state_dict())
    routing = {buffer: buffer.clone() for buffer in model.buffers(recurse=False)}
    model.set_gates(NEVER, read_margin=False)
    model.backbone.requires_grad_(False)
    model.exits.requires_grad_().zero_grad()
    if model.moved_layer:
        model.moved_layer.requires_grad_(False)
    try:
        with evaluating(model), torch.inference_mode(False):
            model.exits.train()
            yield
    except Exception:
        model.exits.load_state_dict(before)
        for buffer, value in routing.items():
            buffer.copy_(value)
        raise
    finally:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
