"""A safetensors file that can tell when it is damaged, or given to the wrong model."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from occamnets._common.files import reporting_damage
from occamnets._common.ownership import safetensors_metadata


def write_weights(
    path: Path,
    state: dict[str, Tensor],
    signature: Tensor | None = None,
    exit_signatures: Sequence[Tensor] = (),
) -> None:
    """To a path from `replacing`, or in a folder from `writing`."""
    # Copies, because safetensors refuses tied and channels-last tensors.
    state = {key: value.to("cpu", copy=True).contiguous() for key, value in state.items()}
    numbers = [] if signature is None else signature.tolist()
    metadata = {"crc32": checksum(state), "signature": json.dumps(numbers)}
    if exit_signatures:
        metadata["exit_signatures"] = json.dumps([each.tolist() for each in exit_signatures])
    path.write_bytes(safetensors.torch.save(state, metadata))


def read_weights(path: Path) -> tuple[dict[str, Tensor], Tensor | None]:
    """The state and the signature. A file that another tool wrote has no metadata to check."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. Copy the whole folder.")
    with reporting_damage(path):
        # Not by its path: safetensors would map the file, and opens no path that is not UTF-8.
        state = safetensors.torch.load(path.read_bytes())
        metadata = safetensors_metadata(path) or {}
        if "crc32" not in metadata:
            return state, None
        if metadata["crc32"] != checksum(state):
            raise ValueError("its checksum is wrong")
        return state, torch.tensor(json.loads(metadata["signature"]))


def read_signatures(path: Path) -> list[Tensor]:
    """The model's signature and then its exits', as far as the file has them."""
    metadata = safetensors_metadata(path) or {}
    with reporting_damage(path):
        whole = [json.loads(metadata["signature"])] if "crc32" in metadata else []
        return list(map(torch.tensor, whole + json.loads(metadata.get("exit_signatures", "[]"))))


def load_weights(model: nn.Module, path: Path) -> nn.Module:
    """The model, with the file's weights and in eval mode."""
    state, _ = read_weights(path)
    with reporting_damage(path):
        model.load_state_dict(state)
    return model.eval()


def checksum(state: dict[str, Tensor]) -> str:
    crc = 0
    for key in sorted(state):
        crc = zlib.crc32(state[key].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
