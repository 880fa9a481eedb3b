"""Knowledge distillation: train a model's exits, or its small steps, on its own answers."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from occamnets._common.answers import NEVER, probabilities
from occamnets._common.display import with_progress
from occamnets._common.inputs import check_batches, images_and_labels
from occamnets._common.probe import evaluating, placement, probing
from occamnets.backends.pytorch import Classifier, Resize, StepModules
from occamnets.backends.step import Step
from occamnets.model.loss import OccamLoss
from occamnets.model.net import OccamNet, check_occamnet
from occamnets.risk.control import SAMPLE_SIZE, RiskTarget
from occamnets.risk.duplicates import Thumbnails, near_copies
from occamnets.risk.observations import effective_size
from occamnets.tune.measure import BYTES_IN_MEMORY, CLOCK, CalibrationSet, Sample, draw_sample

_ROWS = 16
_ANSWERING_SHARE = 1 / 3  # of the time, at most
_MOST_EPOCHS = 20
_RATE = 1e-3  # Adam's at its peak, as a share of each tensor's typical weight
_WARM_UP = 0.1
_SHIFT = 1 / 16  # of the side. Any flip or crop could change what the original would answer.
_LEAST_LEARNED = 0.95  # teaching must cut the distance from the original to this share

_KEPT_SHARE = 0.7  # of the sources, where the others teach
_FEWEST_TO_TEACH = 32
# If many images to teach on are copies at this distance or more, others are too far to be found.
# Many is this share of the smaller set, beyond the share of strangers that look so by chance.
_FAINT, _MOST_FAINT, _BY_CHANCE = 0.28, 0.02, 0.005


def distill(
    model: OccamNet, batches: Any, *, epochs: int = 5, lr: float = 0.01, progress: bool = False
) -> list[float]:
    """Train the exits and gates to follow the model's own classifier. It needs no labels.

    >>> import occamnets, timm
    >>> model = occamnets.wrap(timm.create_model("resnet10t", num_classes=6), keep_head=True)
    >>> len(distill(model, [torch.randn(4, 3, 32, 32)], epochs=2))
    2

    The backbone and its classifier do not change, nor do their statistics. The exits stay shut
    until you call `calibrate`, on other images. Returns each epoch's mean loss.

    Args:
        model: from `wrap(..., keep_head=True)`.
        batches: a DataLoader or a list, of images like those that you will serve. Any labels are
            ignored.
        epochs: passes over the batches.
        lr: the peak of AdamW's one-cycle schedule.
        progress: show a progress bar.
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
            yield criterion(output, probabilities(output.exit_logits[:, -1].detach().float()))
            schedule.step()

    with _only_exits_learning(model):
        for epoch in range(epochs):
            means.append(_descend(optimizer, losses(epoch))[0] / len(batches))
            if not math.isfinite(means[-1]):
                raise ValueError(
                    f"The loss became {means[-1]}, so the exits are back as they were. Check the "
                    "images for NaN, lower lr, or keep the model in float32."
                )
    model.shut_exits()
    model.served_shape = shape
    return means


class Teacher:
    """Trains copies of a model on small images, to answer as it does on the whole ones.

    It teaches on as many of `images` as the model answers in a third of the `seconds`.

    Attributes:
        used: those images, once it has taught.
        spent: the seconds spent on answering and teaching.
    """

    def __init__(
        self, modules: StepModules, images: Tensor, seconds: float, progress: bool
    ) -> None:
        self._modules, self._images = modules, images
        self._seconds, self._progress, self._now = seconds, progress, CLOCK.get().now
        self._answers: list[Tensor] = []
        self.used, self.spent = images[:0], 0.0

    def teach(self, step: Step, share: float, distance: Callable[[Step], float]) -> Step:
        """Teach `step` for that share of the time that is left, and return the taught step.

        Raises ValueError unless that lowers its `distance` from the original on other images.
        """
        least, kept, taught = distance(step), None, replace(step, taught=True)
        student = self._modules.student(step)
        start = copy.deepcopy(student).cpu().state_dict()
        updates = self._train(student, step, share)
        end = student.to("cpu", placement(self._modules.model)[1]).state_dict()
        # Halfway is often best: a few images make a model forget the others.
        halfway = {k: v if v.equal(end[k]) else (v + end[k]) / 2 for k, v in start.items()}
        for weights in (halfway, end):
            self._modules.taught[step.size] = weights
            if (found := distance(taught)) < _LEAST_LEARNED * least:
                least, kept = found, weights
        if kept is None:
            raise ValueError(
                f"{updates} step(s) brought the answers no nearer to the original's, so it "
                "stopped. More minutes or more images may help."
            )
        self._modules.taught[step.size] = kept
        return taught

    @torch.inference_mode(False)
    def _train(self, student: nn.Module, step: Step, share: float) -> int:
        """Returns the number of updates. `student` ends in float32."""
        if not self._answers:
            self._ask()
        start, seconds = self._now(), share * (self._seconds - self.spent)
        device, resize = placement(student)[0], Resize.of(self._modules.image_shape, step)
        assert resize is not None
        view = resize.to(device, torch.float32)
        weights = [each.requires_grad_() for each in student.float().parameters()]
        peaks = [_RATE * float(each.detach().square().mean().sqrt()) for each in weights]
        optimizer = torch.optim.Adam([{"params": each} for each in weights], fused=True)
        generator = torch.Generator().manual_seed(0)
        most = _MOST_EPOCHS * math.ceil(len(self.used) / _ROWS)
        title = f"Teaching for up to {max(seconds, 0):.0f} s"

        def losses() -> Iterator[Tensor]:
            for update in with_progress(range(most), title, self._progress):
                done = max((update + 0.5) / most, (self._now() - start) / max(seconds, 1e-9))
                if done >= 1:
                    return
                for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                    group["lr"] = peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
                rows = torch.randperm(len(self.used), generator=generator, device="cpu")[:_ROWS]
                images = view(_shifted(self.used[rows].to(device).float(), generator))
                yield self._loss(_answer(student, images), rows)

        with torch.autocast(device.type, enabled=False):
            _, updates = _descend(optimizer, losses())
        self.spent += self._now() - start
        return updates

    def _ask(self) -> None:
        start, answers, model = self._now(), [], self._modules.model
        batches = with_progress(self._images.split(_ROWS), "Asking the original", self._progress)
        with probing(model):
            for rows in batches:
                found = _answer(Classifier(model), rows.to(*placement(model), copy=True))
                answers.append([each.float().cpu() for each in found])
                if self._now() - start > _ANSWERING_SHARE * self._seconds:
                    break
        self._answers = [torch.cat(each) for each in zip(*answers, strict=True)]
        self.used, self.spent = self._images[: len(self._answers[0])], self._now() - start

    def _loss(self, answers: Sequence[Tensor], rows: Tensor) -> Tensor:
        """The negative cosine similarity with the original's logits and features.

        Under a squared error or a cross-entropy, a CNN learns first to shrink its features, and
        ends worse than it began.
        """
        pairs = zip(answers, self._answers, strict=True)
        return -torch.stack([F.cosine_similarity(a, b[rows].to(a)).mean() for a, b in pairs]).sum()


def teaching_images(
    sample: Sample,
    teach_on: Iterable[Any] | None,
    calibration: CalibrationSet,
    target: RiskTarget,
) -> Tensor:
    """The images of `teach_on` that have no copy in the calibration set, or else part of that."""
    most = max(_FEWEST_TO_TEACH, BYTES_IN_MEMORY // sample.images[0].nbytes)
    if teach_on is None:
        count, size = len(calibration.sources.unique()), effective_size(calibration.sources)
        kept = math.ceil(
            max(_KEPT_SHARE * size, SAMPLE_SIZE + target.images_to_test) * count / size
        )
        spare = {key: number for key, number in calibration.source_of.items() if number >= kept}
        images = draw_sample(calibration.batches, most, spare.get).images
    else:
        # The sample comes first, so that `draw_sample` holds the others to its shape.
        given = chain([sample.images], teach_on)
        images = draw_sample(given, most, lambda key: None if key in sample.keys else key).images
        images = images[~_are_copies(images, calibration.thumbnails)] if len(images) else images
    if len(images) < _FEWEST_TO_TEACH:
        raise ValueError(
            f"Teaching needs at least {_FEWEST_TO_TEACH} images beside those that test the "
            f"promise and their near copies, and has {len(images)}. Give others to teach on, such "
            "as those that the model was trained on."
        )
    if not all(image.isfinite().all() for image in images):
        raise ValueError("An image to teach on has a NaN or infinite pixel. Leave it out.")
    return images


def _are_copies(images: Tensor, others: Thumbnails) -> Tensor:
    """For each image, whether it is a near copy of one of the others."""
    copies = near_copies(Thumbnails.joined([others, *map(Thumbnails.of, images.split(64))]))
    tested = len(others.detail)
    is_copy = copies.first[tested:] < tested
    faint = int((is_copy & (copies.distance[tested:] > _FAINT)).sum())
    if faint > 1 + _MOST_FAINT * min(len(images), tested) + _BY_CHANCE * len(images):
        raise ValueError(
            "teach_on holds altered views of the images that test the promise, and not all such "
            "views can be recognised. Teach on other photos, or leave out teach_on."
        )
    return is_copy


def _descend(optimizer: torch.optim.Optimizer, losses: Iterable[Tensor]) -> tuple[float, int]:
    """Take one optimiser step on each loss. Returns their sum and their number."""
    total, count = torch.zeros(()), 0
    with torch.inference_mode(False), torch.enable_grad():
        for loss in losses:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.clear_autocast_cache()  # or a caller's autocast would keep the first weights
            total, count = total + loss.detach(), count + 1
    return float(total), count


def _answer(classifier: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """The centred logits, and the vectors that the last linear layer read, or else the logits."""
    read: dict[int, Tensor] = {}  # by their number of axes
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: read.update({t.ndim: t for t in inputs}))
        for layer in classifier.modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        logits = classifier(images)
    finally:
        for hook in hooks:
            hook.remove()
    return logits - logits.mean(dim=1, keepdim=True), read.get(2, logits)


def _shifted(images: Tensor, generator: torch.Generator) -> Tensor:
    most = round(_SHIFT * min(images.shape[2:]))
    shifts = torch.randint(-most, most + 1, (len(images), 2), generator=generator, device="cpu")
    pairs = zip(images, shifts.tolist(), strict=True)
    return torch.stack([image.roll(shift, dims=(1, 2)) for image, shift in pairs])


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
