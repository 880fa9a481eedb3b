"""What `EarlyExit` and `Cascade` share: an engine behind the interface of a module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from occamnets._common.batches import check_batches, check_images, given_images
from occamnets.serve.engine import Engine, Prediction, by_thresholds
from occamnets.serve.passes import Classifier
from occamnets.serve.pixels import Pixels
from occamnets.serve.stream import DEFAULT_WAIT, stream

Self = TypeVar("Self", bound="Router")


class Router(nn.Module):
    """Answers each image at the first step whose gate's probability meets its threshold."""

    _thresholds: tuple[float, ...]
    _engine: Engine
    _pixels: Pixels | None = None

    @property
    def thresholds(self) -> tuple[float, ...]:
        return self._thresholds

    @property
    def engine(self) -> Engine:
        return self._engine

    def forward(
        self, images: Tensor | None = None, *, pixel_values: Tensor | None = None
    ) -> Prediction:
        images = given_images(images, pixel_values)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            self.__prepare_scriptable__()
        return self._engine.route(images, by_thresholds(self._thresholds))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"{type(self).__name__} cannot be traced or scripted: every image would take the route "
            "that the example took. occamnets.export_onnx writes an OccamNet or a Cascade with its "
            "routing."
        )

    def stream(
        self, batches: Iterable[Any], *, max_wait: int = DEFAULT_WAIT
    ) -> Iterator[Prediction]:
        """One `Prediction` for each batch, in order. Survivors wait to fill the deep stages.

        Args:
            batches: of images, or of `(images, ...)` as a DataLoader gives them.
            max_wait: a batch's result comes before more than this many later batches have been
                read. It counts batches, not seconds, so give 0 where the source can stall.
        """
        check_batches(batches)
        if not isinstance(max_wait, int) or max_wait < 0:
            raise ValueError(f"max_wait is a number of batches, 0 or more, not {max_wait!r}.")
        return stream(self._engine, by_thresholds(self._thresholds), batches, max_wait)

    def as_classifier(self) -> nn.Module:
        """This router as a module that returns logits alone, for code such as `.argmax(1)`."""
        return Classifier(self)

    def accept_uint8(
        self: Self,
        mean: Sequence[float],
        std: Sequence[float],
        *,
        size: int | Sequence[int] | None = None,
        crop_share: float = 1.0,
        interpolation: str = "bilinear",
    ) -> Self:
        """From now on also take uint8 images, and prepare them on the device. Returns this router.

        Floating-point images are still taken as they are.

        Args:
            mean, std: for each channel, of pixels from 0 to 1, as in torchvision's `Normalize`.
            size: a side or `(height, width)`. The centre of each image is cropped to this shape
                and resized to it. By default a cascade's own size, and else there is no resizing.
            crop_share: the crop's sides, as a share of the largest that fit, such as 0.875.
            interpolation: `bilinear` or `bicubic`, antialiased.
        """
        if size is None and self._engine.image_shape is not None:
            size = self._engine.image_shape[1:]
        self._pixels = Pixels.of(mean, std, size, crop_share, interpolation)
        self._engine.pixels = self._pixels.to(self._engine.device)
        return self

    def warm_up(self: Self, images: Tensor) -> Self:
        """Compile and record now what batches like `images` will need. Returns this router.

        Every step runs on all of the rows, and on each smaller bucket, so give the largest batch
        that you will serve. What the images show does not matter.
        """
        check_images(images, uint8=True)
        if len(images) == 0:
            raise ValueError("warm_up needs images: the largest batch that you will serve.")
        self._engine.warm_up(images)
        return self

    def train(self, mode: bool = True) -> Router:
        """Stays in eval mode, even inside a module that trains."""
        return super().train(False)

    # Compiled code and graphs point at the weights, so a move, a load or a copy starts afresh.

    def _new_engine(self) -> Engine:
        raise NotImplementedError

    def _start_afresh(self) -> None:
        self._engine = self._new_engine()
        self._engine.pixels = self._pixels and self._pixels.to(self._engine.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with torch.inference_mode(False):
            super()._apply(fn, recurse)
        self._start_afresh()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_afresh()
