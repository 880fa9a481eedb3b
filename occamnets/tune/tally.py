"""Count images as evidence, when those of one source are not independent."""

from __future__ import annotations

import torch
from torch import Tensor


class Tally:
    """Counts within each part of the images, scaled to the part's effective sample size.

    Every image weighs the same, so shares are those of the images that will be served. But the
    images of a source may all go wrong together, so a part is worth only Kish's effective size:
    the number of its sources if they are equally large, and fewer if they are not.

    >>> Tally(torch.tensor([5, 5, 8, 8])).sizes.tolist(), Tally(torch.arange(4) // 3).sizes.tolist()
    ([2.0], [1.6])

    Args:
        sources: `(N,)`: a number for each image's source.
        parts: `(N,)`, from 0, or -1 for an image that is in none. By default all are in one.
        rows: those to count.

    Attributes:
        images, sizes: `(P,)`: each part's number of images, and its effective size.
    """

    def __init__(
        self, sources: Tensor, parts: Tensor | None = None, rows: slice = slice(None)
    ) -> None:
        parts = torch.zeros_like(sources) if parts is None else parts
        self._bins, self._length, self._rows = parts[rows] + 1, int(parts.max()) + 2, rows
        cells = sources * self._length + parts + 1
        _, cell, counts = cells.unique(return_inverse=True, return_counts=True)
        self.images = self.plain(torch.ones_like(sources))
        self._squares = self.plain(counts[cell]).clamp(min=1)
        self.sizes = self(torch.ones_like(sources))

    def __call__(self, amounts: Tensor) -> Tensor:
        """`(P,)`: each part's sum of these `(N,)` amounts, scaled to its effective size."""
        return self.plain(amounts) * self.images / self._squares

    def plain(self, amounts: Tensor) -> Tensor:
        """The same, unscaled."""
        return self._bins.bincount(amounts[self._rows].double(), self._length)[1:].double()


def effective_size(sources: Tensor) -> int:
    """The number of independent images that those of these `(N,)` sources are worth."""
    return int(Tally(sources).sizes)
