"""Find near copies, such as the frames of a video, by single-linkage clustering."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from occamnets._common.inputs import IGNORED

_NEIGHBOURS = 8
_ROWS = 256  # compared with all earlier rows at once

_SIDE = 32
_FREQUENCIES = 10  # along each axis
# Two images are compared on a central window of this share of the side, and of so many cells.
_WINDOW, _CELLS = 0.75, 12
_ZOOMS = (0.8, 0.9, 1.0, 1.11, 1.25)
_SHIFTS = range(-4, 5)  # in a thumbnail's pixels
_ALIGNED_ROWS = 32
_LEAST_DETAIL = 0.5  # a window with a smaller norm is nearly blank, and is like no other
_FEWEST_PIXELS = 16  # below which images are alike by chance
# A distance is the root of 1 less the correlation.
_NEAR, _UNRELATED = 0.5, 0.75
# A family's links are shorter than a share of the way to the nearest other image, and its tints
# have no more than some spread. Both are stricter for many images, as a whole class may look alike.
_MANY = 20
_GAP_AND_SPREAD, _GAP_AND_SPREAD_OF_MANY = (0.75, 0.9), (0.5, 0.3)
_OTHER_LABELS = 0.1  # the largest share of them in a family that holds most of the images


class Links(NamedTuple):
    """Pairs of rows and their distances, in three tensors of one shape. Every row is in `row`."""

    row: Tensor
    other: Tensor
    distance: Tensor


def nearest_earlier(points: Tensor) -> Links:
    """`(N, K)` links, from each point to its nearest earlier ones. They connect all the points.

    The first points, which have too few before them, are linked to themselves in the spare places.
    """
    count, squares = min(_NEIGHBOURS, len(points)), points.square().sum(dim=1)
    own, found = torch.arange(len(points), device="cpu")[:, None], []
    for start in range(0, len(points), _ROWS):
        end = start + _ROWS
        apart = torch.addmm(squares[:end], points[start:end], points[:end].T, alpha=-2)
        apart[:, start:].masked_fill_(own[start:end] <= own[start:end].T, torch.inf)
        found.append(apart.topk(count, largest=False))
    partial, rows = map(torch.cat, zip(*found, strict=True))
    distances = (partial + squares[:, None]).clamp(min=0).sqrt()
    return Links(own.expand_as(rows), rows.minimum(own), distances)


def first_of_family(links: Links, is_family: Callable[[Tensor, float, float], bool]) -> Tensor:
    """For each row, the first row of the largest family that it is in, or else its own.

    Rows are merged into clusters along the links, the shortest first. `is_family` is asked of each
    cluster, with its rows, the longest link that it needs to hold together, and the shortest that
    leaves it, which is infinite if there is none.
    """
    count = int(links.row.max()) + 1
    leader = list(range(count))  # the rows, and then each cluster that a merge makes
    parts: dict[int, tuple[int, int]] = {}
    size, inner, outer = [1] * count, {}, {}

    def cluster_of(node: int) -> int:
        while leader[node] != node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    order = links.distance.flatten().argsort(stable=True)
    for row, other, length in zip(*(each.flatten()[order].tolist() for each in links), strict=True):
        if (a := cluster_of(row)) != (b := cluster_of(other)):
            merged = leader[a] = leader[b] = len(leader)
            parts[merged] = a, b
            inner[merged] = outer[a] = outer[b] = length
            leader.append(merged)
            size.append(size[a] + size[b])

    # Lay the rows out so that every cluster is a slice.
    start, taken = {}, 0
    for node in reversed(range(len(leader))):  # every cluster before its parts
        if node not in start:
            start[node], taken = taken, taken + size[node]
        if node in parts:
            a, b = parts[node]
            start[a], start[b] = start[node], start[node] + size[a]
    laid_out = torch.tensor([start[row] for row in range(count)], device="cpu").argsort()

    first = torch.arange(count, device="cpu")
    waiting = [node for node in parts if node not in outer]
    while waiting:
        node = waiting.pop()
        rows = laid_out[start[node] : start[node] + size[node]]
        if is_family(rows, inner[node], outer.get(node, torch.inf)):
            first[rows] = rows.min()
        else:
            waiting += [part for part in parts[node] if part in parts]
    return first


class Thumbnails(NamedTuple):
    """What is kept of N images to compare them, on the CPU."""

    detail: Tensor  # (N, 32, 32)
    tints: Tensor  # (N, 2, C): how far each channel's mean and spread are from grey's, in contrasts
    labels: Tensor  # (N,), or IGNORED

    @classmethod
    def of(cls, images: Tensor, labels: Any = None) -> Thumbnails:
        """From a batch. Its labels are kept only if they are a tensor of class numbers."""
        pixels = images.detach().cpu().float()
        moments = torch.stack(torch.std_mean(pixels, dim=(2, 3), correction=0), dim=1)
        contrast = pixels.std(dim=(1, 2, 3), correction=0)[:, None, None]
        if not (isinstance(labels, Tensor) and labels.numel() == len(images)):
            labels = torch.full((len(images),), IGNORED, device="cpu")
        tints = (moments - moments.mean(dim=2, keepdim=True)) / contrast
        return cls(_detail(pixels), tints, labels.flatten().to("cpu", torch.long, copy=True))

    @classmethod
    def joined(cls, parts: Iterable[Thumbnails]) -> Thumbnails:
        return cls._make(map(torch.cat, zip(*parts, strict=True)))


class Copies(NamedTuple):
    first: Tensor  # (N,): the first image that each is a near copy of, or else itself
    distance: Tensor  # (N,): to the nearest earlier image


def near_copies(thumbnails: Thumbnails) -> Copies:
    """Find families of images that are close together, and stand apart from all the others.

    Closeness alone is not enough: handwritten digits are as close to each other as copies are.
    """

    def is_family(rows: Tensor, inner: float, outer: float) -> bool:
        few = len(rows) <= _MANY
        gap, spread = _GAP_AND_SPREAD if few else _GAP_AND_SPREAD_OF_MANY
        if inner >= min(_NEAR, gap * min(outer, _UNRELATED)):
            return False
        if thumbnails.tints[rows].std(dim=0).max() > spread:
            return False
        return few or not _only_share_a_backdrop(thumbnails.labels, rows)

    links = nearest_earlier(_spectra(thumbnails.detail))
    distances = _aligned_distances(thumbnails.detail, links.other).where(links.other < links.row, 1)
    first = first_of_family(links._replace(distance=distances), is_family)
    return Copies(first, distances.amin(dim=1))


def number_sources(
    checksums: Sequence[int], thumbnails: Thumbnails, names: Sequence[str | None] | None
) -> tuple[dict[int, int], Thumbnails]:
    """Join the images that are near copies, or have one name, into sources.

    Returns each different image's source by its checksum, and those images' thumbnails. The sources
    are numbered and listed in a random order that does not depend on the order of the images.
    """
    positions = dict(sorted({key: position for position, key in enumerate(checksums)}.items()))
    thumbnails = Thumbnails._make(each[list(positions.values())] for each in thumbnails)
    firsts = near_copies(thumbnails).first
    if names is not None:
        row_of = {key: row for row, key in enumerate(positions)}
        firsts = _with_names(firsts, [row_of[key] for key in checksums], names)
    families = defaultdict(list)
    for key, first in zip(positions, firsts.tolist(), strict=True):
        families[first].append(key)
    # By a sum, since the least checksum would put large families first.
    ordered = sorted(families.values(), key=lambda family: sum(family) % 2**32)
    return {key: number for number, family in enumerate(ordered) for key in family}, thumbnails


def _with_names(originals: Tensor, rows: list[int], names: Sequence[str | None]) -> Tensor:
    """Each row's first row, once the `rows` that share a name are joined too."""
    named = [(row, name) for row, name in zip(rows, names, strict=True) if name is not None]
    # Images that look alike and come from many named sources only share a backdrop.
    names_in = Counter(family for family, _ in {(int(originals[r]), name) for r, name in named})
    backdrops = originals.new_tensor([family for family in names_in if names_in[family] > _MANY])
    own = torch.arange(len(originals), device="cpu")
    links = own.where(torch.isin(originals, backdrops), originals).tolist()
    first_named: dict[str, int] = {}
    pairs = [*enumerate(links), *((r, first_named.setdefault(name, r)) for r, name in named)]
    row, other = own.new_tensor(pairs).T
    return first_of_family(Links(row, other, torch.zeros_like(row)), lambda *_: True)


def _only_share_a_backdrop(labels: Tensor, rows: Tensor) -> bool:
    """Whether these rows are most of the images and have mixed labels, as from a fixed camera."""
    known = labels[rows][labels[rows] != IGNORED]
    if 2 * len(known) <= (labels != IGNORED).sum():
        return False
    return bool((known != known.mode().values).double().mean() > _OTHER_LABELS)


def _detail(images: Tensor) -> Tensor:
    """The images made small, grey, high-pass filtered and even in contrast.

    A tint, a smooth background or one strong edge then does not make two images alike.
    """
    if images.shape[2:].numel() < _FEWEST_PIXELS:
        return images.new_zeros(len(images), _SIDE, _SIDE).half()
    grey = images.mean(dim=1, keepdim=True)
    small = F.interpolate(grey, (_SIDE, _SIDE), mode="bilinear", antialias=True)
    detail = small - F.avg_pool2d(small, 7, 1, 3, count_include_pad=False)
    detail = detail.where(detail.abs() > 1e-5 * small.abs(), 0)  # rounding is no detail
    contrast = F.avg_pool2d(detail.abs(), 5, 1, 2, count_include_pad=False)
    contrast += 0.3 * contrast.mean(dim=(2, 3), keepdim=True)
    return (detail / contrast).nan_to_num(0, 0, 0)[:, 0].half()


def _spectra(detail: Tensor) -> Tensor:
    """Fourier magnitudes, to find neighbours by: shifts, flips and turns hardly change them."""
    taper = torch.hann_window(_SIDE + 2, periodic=False, device="cpu")[1:-1].sqrt()
    parts = []
    for some in detail.split(1024):
        magnitudes = torch.fft.rfft2(some.float() * taper.outer(taper)).abs()
        low = (magnitudes + magnitudes.flip(1).roll(1, dims=1))[:, :_FREQUENCIES, :_FREQUENCIES]
        either_way = low.maximum(low.mT).triu() + low.minimum(low.mT).tril(-1)
        parts.append(F.normalize(either_way.flatten(1)))
    centred = (spectra := torch.cat(parts)) - spectra.mean(dim=0)
    return F.normalize(F.normalize(centred, dim=0))


def _aligned_distances(detail: Tensor, neighbours: Tensor) -> Tensor:
    """`(N, K)`: to each neighbour, at the shift, zoom, flip and quarter turn that suit best."""
    zoomed = [_windows(zoom) for zoom in _ZOOMS]
    central, correlations = _windows(1.0)[_SHIFTS.index(0)], []
    for some, rows in zip(
        detail.split(_ALIGNED_ROWS), neighbours.split(_ALIGNED_ROWS), strict=True
    ):
        others = central @ detail[rows].float() @ central.T
        turned = [each.rot90(k, (2, 3)) for each in (others, others.mT) for k in range(4)]
        others = F.normalize(torch.cat(turned, dim=1).flatten(2), dim=2, eps=_LEAST_DETAIL)
        best: list[Tensor] = []
        for windows in zoomed:
            views = torch.einsum("yih,nhw,xjw->nyxij", windows, some.float(), windows)
            views = F.normalize(views.flatten(3).flatten(1, 2), dim=2, eps=_LEAST_DETAIL)
            best += (views @ others.mT).amax(dim=1).chunk(len(turned), dim=1)
        correlations.append(torch.stack(best).amax(dim=0))
    return (1 - torch.cat(correlations)).clamp(min=0).sqrt()


def _windows(zoom: float) -> Tensor:
    """`(shifts, cells, pixels)`: Gaussian weights that resample one axis of a thumbnail."""
    cell = zoom * _WINDOW * _SIDE / _CELLS
    cells, pixels = (
        torch.arange(n, dtype=torch.float32, device="cpu") - (n - 1) / 2 for n in (_CELLS, _SIDE)
    )
    centres = cell * cells + cells.new_tensor(_SHIFTS)[:, None]
    return (-2 * ((pixels - centres[..., None]) / cell).square()).softmax(dim=2)
