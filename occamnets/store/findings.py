"""What a biased committee made of a run's training images: its `committee.json`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from occamnets._common.files import reporting_damage
from occamnets.data.images import image_hash, image_hashes
from occamnets.data.samples import Sample
from occamnets.debias import Consensus
from occamnets.store.formats import COMMITTEE


@dataclass(frozen=True)
class Findings(Consensus):
    """A `Consensus`, with the image that each of its entries is about."""

    paths: list[str]
    """From the DATA folder, or from the CSV file's."""
    labels: list[str]
    hashes: list[int]
    """Of their content."""
    conflicting: list[bool] | None
    """Whether each goes against the bias, if the data told that of all of them."""

    def file_in(self, data: Path, row: int) -> Path | None:
        """None if DATA lacks that image, or has another by its name."""
        path = _root_of(data) / self.paths[row]
        with suppress(OSError, ValueError):
            if image_hash(path) == self.hashes[row]:
                return path
        return None

    def summary(self) -> dict[str, Any]:
        marks = self.conflicting if any(self.conflicting or ()) else None
        return {
            "members": self.members,
            "images": len(self.right),
            "hard_images": int(self.groups.sum()),
            "histogram": self.histogram().tolist(),
            "conflicting_histogram": marks and self.histogram(marks).tolist(),
            "enrichment": marks and self.enrichment(marks),
        }


class _Stored(TypedDict):
    right: list[int]
    members: int
    alpha: float
    paths: list[str]
    labels: list[str]
    hashes: list[int]
    conflicting: list[bool] | None


def write_findings(findings: Findings, draft: Path) -> None:
    COMMITTEE.write(draft, vars(findings) | {"right": findings.right.tolist()})


def read_findings(folder: Path) -> Findings:
    fields: Any = COMMITTEE.read(folder, _Stored)
    with reporting_damage(folder / COMMITTEE.name):
        if len({len(fields[key]) for key in ("right", "paths", "labels", "hashes")}) > 1:
            raise ValueError("its lists differ in length")
        return Findings(torch.tensor(fields.pop("right")), **fields)


def _root_of(data: Path) -> Path:
    return data if data.is_dir() else data.parent


def name_within(data: Path, path: Path) -> str:
    return Path(os.path.relpath(path, _root_of(data))).as_posix()


def consensus_on(samples: Sequence[Sample], data: Path, findings: Findings) -> Consensus:
    """In the order of `samples`."""
    seen = zip(findings.paths, findings.labels, findings.hashes, strict=True)
    positions = {key: i for i, key in enumerate(seen)}
    hashed = zip(samples, image_hashes([sample.path for sample in samples]), strict=True)
    keys = [(name_within(data, sample.path), sample.label, key) for sample, key in hashed]
    if unknown := [key for key in keys if key not in positions]:
        raise ValueError(
            f"The committee did not see {len(unknown):,} of the training images, such as "
            f"{unknown[0][0]} with the label {unknown[0][1]!r}. Train it on this DATA, with this "
            "--seed."
        )
    right = findings.right[[positions[key] for key in keys]]
    return Consensus(right, findings.members, findings.alpha)
