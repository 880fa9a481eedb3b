"""Find near copies, such as the frames of a video, by single-linkage clustering."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_NEIGHBOURS = 8
_ROWS = 256  # compared with all earlier rows at once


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
