from dataclasses import asdict
from typing import Annotated

import torch
import typer

from occamnets._common.table import Table
from occamnets.backbone.defaults import default_sites
from occamnets.backbone.survey import Survey
from occamnets.commands import common
from occamnets.training.models import PRESETS, build_backbone


def endpoints(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A timm model, torchvision/NAME, or a Hugging Face id or folder."
        ),
    ],
    size: common.Size = None,
    as_json: common.Json = False,
) -> None:
    """List the modules of a model after which an exit can go."""
    if name in PRESETS:
        raise ValueError(f"{name} has the paper's exits already. Name a timm or torchvision model.")
    backbone, preprocessing = build_backbone(name, size=size)
    survey = Survey(backbone, torch.empty(1, 3, preprocessing.size, preprocessing.size))
    defaults = default_sites(survey)
    rows = [asdict(site.endpoint) | {"default": site in defaults} for site in survey.blocks()]
    cells: list[tuple[str, ...]] = [
        (
            *(str(row[key]) for key in ("name", "channels", "stride")),
            f"{row['cost']:.0%}",
            "default exit" if row["default"] else "",
        )
        for row in rows
    ]
    common.show(rows, Table(("name", "channels", "stride", "cost", ""), cells), as_json)
