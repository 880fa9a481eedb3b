"""Wrap every timm and torchvision architecture on the meta device, and write the docs' table.

    python benchmarks/coverage.py [FAMILY ...]

With families named, only their rows of results/coverage.json are made anew.
"""

import json
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from common import DOCS, fill_marked, markdown_table
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import occamnets
from occamnets.model.blueprint import torchvision_names

RESULTS = Path(__file__).parent / "results/coverage.json"
PAGE = DOCS / "training.md"
CNN_FAMILIES = """
    alexnet byobnet convmixer convnext cspnet cspnext densenet dla dpn efficientnet fasternet
    focalnet ghostnet googlenet hardcorenas hgnet hrnet inception inception_next
    inception_resnet_v2 inception_v3 inception_v4 lcnetv2 mambaout mnasnet mobilenetv2
    mobilenetv3 nasnet nfnet pnasnet rdnet regnet repghost repvit res2net resnest resnet
    resnetv2 rexnet selecsls senet shufflenetv2 sknet squeezenet starnet tresnet vgg vovnet
    xception xception_aligned
""".split()  # noqa: SIM905

# For each "library/family", for each architecture, why it is refused or else None.
Results = dict[str, dict[str, str | None]]


class RememberedShapes(TorchDispatchMode):
    """Meta kernels are slow Python, and a sweep asks them the same things over and over."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func.is_view
            or torch.Tag.inplace_view in func.tags
            or not (args and isinstance(args[0], Tensor) and args[0].is_meta)
        ):
            return func(*args, **kwargs)
        key = repr((func, [_describe(argument) for argument in args], kwargs))
        if key not in self._known:
            self._known[key] = func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0]
        return tree_map_only(Tensor, _blank_like, self._known[key])


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return list(map(_describe, value)) if isinstance(value, list) else value


def _blank_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def architectures() -> dict[str, list[str]]:
    families = defaultdict(list)
    for module in timm.list_modules():
        families[f"timm/{module}"] = timm.list_models(module=module)
    for name in torchvision_names():
        module = torchvision.models.get_model_builder(name).__module__
        families[f"torchvision/{module.rpartition('.')[2]}"].append(name)
    return families


def build(family: str, name: str) -> nn.Module:
    builder = timm.create_model if family.startswith("timm/") else torchvision.models.get_model
    # torchvision's RegNet works out its widths with tensors, which must hold numbers.
    with (
        torch.device("cpu" if family == "torchvision/regnet" else "meta"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        return builder(name).to("meta")


def refusal(family: str, name: str) -> str | None:
    backbone = build(family, name)
    try:
        occamnets.wrap(backbone, num_classes=10)
    except ValueError as error:
        return summary(str(error))
    return None


def summary(reason: str) -> str:
    return re.sub(r"^\S+ (cannot be cut at \[.*?\]: )?", "", reason).split(". ")[0].split("\n")[0]


def table(results: Results) -> str:
    rows = []
    for title, is_cnn in (("CNNs", True), ("Transformers and hybrids", False)):
        families = {
            name: list(reasons.values())
            for name, reasons in results.items()
            if (name.split("/")[1] in CNN_FAMILIES) == is_cnn
        }
        reasons = [reason for family in families.values() for reason in family]
        refused = [
            f"{len(family) - family.count(None)} of {len(family)} in `{name}`"
            for name, family in sorted(families.items())
            if any(family)
        ]
        wrapped = f"{reasons.count(None)} of {len(reasons)}"
        rows.append({"Kind": title, "Wrapped": wrapped, "Refused": ", ".join(refused) or "None"})
    return markdown_table(rows)


def main(chosen: list[str]) -> None:
    torch.set_num_threads(1)
    results: Results = json.loads(RESULTS.read_text()) if chosen and RESULTS.exists() else {}
    for family, names in tqdm(architectures().items()):
        if names and (not chosen or family.split("/")[1] in chosen):
            with RememberedShapes():
                results[family] = {name: refusal(family, name) for name in names}
            RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    page = fill_marked(PAGE.read_text("utf-8"), lambda _: table(results), "coverage ")
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
