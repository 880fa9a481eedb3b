"""The arguments that timm's train.py records. Some change a model without changing its keys."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import yaml
from timm.layers import to_2tuple

from occamnets._common.files import reporting_damage
from occamnets._common.modules import check_problem_type
from occamnets.data.preprocessing import TIMM_FITS, Preprocessing
from occamnets.model.blueprint import is_timm_name
from occamnets.training.hub import problem_type
from occamnets.training.models import is_from_hub

_ALWAYS_RECORDED = {"model", "img_size", "crop_pct", "mean", "std", "interpolation"}


@dataclass(frozen=True)
class TimmArguments:
    """Those that bear on the trained model or its input. One that is None was left to the model."""

    file: str
    model: str
    gp: str | None = None
    bn_eps: float | None = None
    bn_tf: bool | None = None  # older versions' name for an epsilon of 1e-3
    split_bn: bool | None = None
    model_kwargs: dict[str, Any] | None = None
    task: str | None = None
    class_map: Any = None
    img_size: int | None = None
    input_size: tuple[int, int, int] | None = None
    in_chans: int | None = None
    input_img_mode: str | None = None
    naflex_loader: bool | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def find(cls, checkpoint: Path, stored: Any) -> TimmArguments | None:
        """Those `stored` in the checkpoint or, if it has none, in the args.yaml beside it."""
        file = checkpoint
        if stored is None:
            with suppress(OSError, yaml.YAMLError):
                stored = yaml.safe_load((file := checkpoint.with_name("args.yaml")).read_bytes())
        values = getattr(stored, "__dict__", stored)
        if not (isinstance(values, Mapping) and values.keys() >= _ALWAYS_RECORDED):
            return None
        with reporting_damage(file):
            return msgspec.convert({**values, "file": file.name}, cls)

    def describe(self, *names: str) -> str:
        """For an error: those of these arguments that are set; by default, of the model's."""
        settings = [
            f"{name}={value!r:.200} (--{name.replace('_', '-')})"
            for name in names or ("model", "gp", "bn_eps", "bn_tf", "model_kwargs")
            if (value := getattr(self, name))
        ]
        return f"{self.file} records {', '.join(settings)}"

    def check_supported(self) -> None:
        check_problem_type(f"{self.describe('task')}, so this", problem_type(vars(self)))
        channels, height, width = self.input_size or (3, 1, 1)
        built_height, built_width = to_2tuple(self.options.get("img_size"))
        unsupported = {
            "input_size": channels != 3 or height != width,
            "model_kwargs": self.options.get("in_chans", 3) != 3 or built_height != built_width,
            "in_chans": self.in_chans not in (None, 3),
            "input_img_mode": self.input_img_mode not in (None, "RGB"),
            "crop_pct": (self.crop_pct or 1) > 1,
            "naflex_loader": self.naflex_loader,
            "split_bn": self.split_bn,  # some versions drop each norm's activation with it
        }
        if names := [name for name, is_unsupported in unsupported.items() if is_unsupported]:
            raise ValueError(
                f"{self.describe(*names)}, which the commands cannot reproduce: they give square "
                "RGB crops to a model of timm.create_model. Build the model and prepare its images "
                "in Python, and call occamnets.speed_up there."
            )

    def model_name(self, given: str) -> str:
        """The name of the model that was trained, which the `given` one must not contradict."""
        trained = self.model.removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")
        is_same = given.partition(".")[0] == trained.partition(".")[0]
        if is_timm_name(trained) and (is_same or is_from_hub(given)):
            return trained
        if ":" in trained and is_from_hub(given):  # we fetch only what the user names
            return given
        raise ValueError(
            f"{self.describe('model')}, and {given} is another model, even if the weights fit it. "
            "Name the one that was trained, or build it in Python and call occamnets.speed_up."
        )

    @property
    def options(self) -> dict[str, Any]:
        """What train.py passed to `timm.create_model`."""
        options = {"global_pool": self.gp, "bn_eps": self.bn_eps or (1e-3 if self.bn_tf else None)}
        return {k: v for k, v in (options | (self.model_kwargs or {})).items() if v is not None}

    @property
    def size(self) -> int | None:
        """The side of the images, if it is not the published one."""
        option = self.options.get
        takes_any = option("dynamic_img_size") or option("strict_img_size") is False
        built_for = None if takes_any else to_2tuple(option("img_size"))[0]
        return self.input_size[1] if self.input_size else self.img_size or built_for

    def preprocessing(self, published: Preprocessing) -> Preprocessing:
        """The `published` one, with whatever these arguments changed."""
        fields: dict[str, Any] = {
            "size": self.size,
            "mean": self.mean and (self.mean * 3)[:3],
            "std": self.std and (self.std * 3)[:3],
            "crop_share": self.crop_pct,
            "interpolation": self.interpolation,
            "fit": TIMM_FITS.get(self.crop_mode or ""),
        }
        return replace(published, **{name: value for name, value in fields.items() if value})
