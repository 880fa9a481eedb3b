"""The sizes, precisions and runtimes that `speed_up` may try."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from occamnets.serve.passes import ONNX_RUNTIME, TORCH

PRECISIONS = {ONNX_RUNTIME: ("float32", "int8"), TORCH: ("float32", "bfloat16", "float16")}


@dataclass(frozen=True)
class Space:
    """`speed_up`'s arguments of these names."""

    sizes: Sequence[int] | None = None
    precisions: Sequence[str | torch.dtype] | None = None
    runtimes: Sequence[str] | None = None
    crop: bool = True

    def __post_init__(self) -> None:
        if self.sizes is not None and not _all_in(self.sizes, range(1, 2**16)):
            raise ValueError(f"sizes is a list of sides such as [96, 160], not {self.sizes!r}.")
        if isinstance(self.precisions, list | tuple):
            object.__setattr__(
                self, "precisions", [precision_name(each) for each in self.precisions]
            )
        known = {"precisions": ("int8", *PRECISIONS[TORCH]), "runtimes": tuple(PRECISIONS)}
        for name, choices in known.items():
            given = getattr(self, name)
            if given is not None and not (_all_in(given, choices) and given):
                raise ValueError(f"{name} is a list of some of {list(choices)}, not {given!r}.")


def _all_in(values: Any, choices: Sequence[Any]) -> bool:
    return isinstance(values, list | tuple | range) and all(value in choices for value in values)


def precision_name(precision: str | torch.dtype) -> str:
    name = str(precision).removeprefix("torch.")
    return {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(
        name, name
    )
