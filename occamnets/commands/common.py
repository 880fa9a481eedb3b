"""Options and checks that the commands share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from occamnets.data import preprocessing
from occamnets.data.images import MAX_PIXELS
from occamnets.data.samples import DataSource
from occamnets.sources.opening import Source

MAX_SIZE = math.isqrt(MAX_PIXELS)
MODEL_HELP = (
    "A timm model, torchvision/NAME, a Hugging Face id or folder, or a preset such as "
    "occam_resnet18."
)
_DATA_PANEL = "Reading the data"

Result = tuple[Any, object]  # of a command: what --json prints, and what is printed without it


def table_option(help: str, default: str, metavar: str = "NAME") -> Any:
    return typer.Option(
        metavar=metavar, help=help, show_default=default, rich_help_panel=_DATA_PANEL
    )


Data = Annotated[
    DataSource,
    typer.Argument(
        metavar="DATA",
        help="Class folders (bare, or under train/, val/, test/), a CSV or Parquet file with path "
        "and label columns, a Hugging Face image folder, or BAR, Biased MNISTv2, COCO-on-Places "
        "or CelebA as published.",
    ),
]
SkipBadFiles = Annotated[
    bool,
    typer.Option(
        "--skip-bad-files",
        help="Skip the images that are missing or unreadable, and list them.",
        rich_help_panel=_DATA_PANEL,
    ),
]
Fit = Annotated[
    preprocessing.Fit | None,
    typer.Option(
        help="How an image is made square. crop cuts off its ends; pad and squash keep all of it.",
        show_default="the model's own, usually crop",
    ),
]
Model = Annotated[
    Source,
    typer.Argument(
        metavar="MODEL",
        help="A folder that occamnets saved, a checkpoint of timm's train.py, or a Hugging Face id "
        "or folder. Or a timm model or torchvision/NAME, with --pretrained or --weights.",
    ),
]
Audit = Annotated[
    float,
    typer.Option(
        min=0, max=1, help="The share of a cascade's early answers to check against its last step."
    ),
]
TopK = Annotated[int, typer.Option(min=1, help="How many labels to give, most likely first.")]
SplitName = Literal["train", "val", "test", "all", "idtest", "oodtest", "validtest", "valoodtest"]
BatchSize = Annotated[int, typer.Option(min=1, help="The number of images in a batch.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed.")]
Size = Annotated[
    int | None,
    typer.Option(min=8, max=MAX_SIZE, help="Image side in pixels.", show_default="the model's own"),
]
Exits = Annotated[
    list[str] | None,
    typer.Option(
        help="The modules after which to put exits, separated by commas. `occamnets endpoints` "
        "lists the choices.",
        show_default="chosen by cost",
    ),
]
MaxHeadWidth = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="The most channels in an exit's head. Fewer make the exits faster.",
        show_default="a quarter of the channels that they read",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        help="The device to run on, such as cpu or cuda:1.", show_default="a GPU if there is one"
    ),
]
Compile = Annotated[bool, typer.Option("--compile", help="Run the model through torch.compile.")]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option(
        help="The floating-point type to run the model in.", show_default="the model's own"
    ),
]
CudaGraphs = Annotated[
    bool, typer.Option("--cuda-graphs", help="On a GPU, run each step as a CUDA graph.")
]
Pretrained = Annotated[
    bool, typer.Option("--pretrained", help="Use the model's published weights.")
]
Precision = Annotated[
    Literal["no", "bf16", "fp16"] | None,
    typer.Option(
        help="The mixed precision to train in. no is float32.",
        show_default="16 bits on CUDA",
    ),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue from the last finished epoch in --out, if any.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is saved in --out.")]
Workers = Annotated[int, typer.Option(min=0, help="The number of processes that read images.")]


def data_source(
    data: Path,
    path_column: Annotated[
        str | None, table_option("The table's column of image files.", "path, or file_name")
    ] = None,
    label_column: Annotated[
        str | None, table_option("The table's column of classes, or a CelebA attribute.", "label")
    ] = None,
    group_column: Annotated[
        str | None, table_option("The table's column of groups.", "group")
    ] = None,
    split_column: Annotated[
        str | None, table_option("The table's column of splits.", "split")
    ] = None,
    image_folder: Annotated[
        Path | None,
        table_option(
            "The folder that the table's paths are relative to.", "the table's folder", "FOLDER"
        ),
    ] = None,
    skip_bad_files: SkipBadFiles = False,
) -> DataSource:
    """Combine DATA with the options for reading it, which every command that takes it has."""
    named = {
        "path": path_column,
        "label": label_column,
        "group": group_column,
        "split": split_column,
    }
    columns = {role: name for role, name in named.items() if name is not None}
    return DataSource(data, columns, image_folder, skip_bad_files)


def _prepared(help: str, *names: str, **options: Any) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel="How the model's images were prepared", **options
    )


def model_source(
    source: str,
    pretrained: Pretrained = False,
    weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Your weights: safetensors, or a state dict as torch, timm or Lightning save it.",
        ),
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.txt",
            help="The model's class names, one to a line, in the order of its logits.",
            show_default="the model's own, or the photos' labels in sorted order",
        ),
    ] = None,
    exits: Exits = None,
    as_published: Annotated[
        bool,
        _prepared(
            "Prepare images as for MODEL's published weights. The options below override that.",
            "--as-published",
        ),
    ] = False,
    size: Annotated[int | None, _prepared("Image side in pixels.", min=8, max=MAX_SIZE)] = None,
    crop: Annotated[
        float | None,
        _prepared(
            "The share of the shorter side that is kept: 0.875 for Resize(256), CenterCrop(224).",
            min=0.1,
            max=1,
        ),
    ] = None,
    fit: Annotated[
        preprocessing.Fit | None,
        _prepared("How an image is made square: squash for Resize((224, 224))."),
    ] = None,
    mean: Annotated[
        str | None,
        _prepared(
            "The mean in Normalize, such as 0.485,0.456,0.406 or 0.5. Give 0 if there was none."
        ),
    ] = None,
    std: Annotated[str | None, _prepared("The std in Normalize. Give 1 if there was none.")] = None,
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "lanczos", "nearest"] | None,
        _prepared("The interpolation in Resize.", show_default="the model's own, else bilinear"),
    ] = None,
    transform_input: Annotated[
        bool | None, _prepared("Set transform_input on torchvision's GoogLeNet or Inception.")
    ] = None,
) -> Source:
    """Combine MODEL with the options for opening it, which every command that takes it has."""
    given: dict[str, Any] = dict(locals())
    given |= {"mean": _per_channel(mean, "--mean"), "std": _per_channel(std, "--std")}
    given["exits"] = comma_separated(exits)
    return Source(given.pop("source"), **given)


def _per_channel(text: str | None, option: str) -> tuple[float, ...] | None:
    if (numbers := parse_numbers(text, float, option, "0.485,0.456,0.406")) is None:
        return None
    if len(numbers) not in (1, 3) or not all(0 <= number <= 1 for number in numbers):
        raise ValueError(
            f"{option} takes one number or three, for pixels from 0 to 1, and not {text}. Divide "
            "any that are for pixels up to 255 by 255."
        )
    return tuple(numbers * 3)[:3]


def out_or_inside(out: Path | None, source: Source, name: str = "") -> Path:
    """Take `--out`, or else the file of that name in the model's folder."""
    if out is None and source.folder is None:
        raise ValueError(
            f"{source} is not a folder that occamnets saved. Say where to write, with --out."
        )
    return out or Path(source.model, name)


def read_like(data: DataSource, path: Path | None) -> DataSource | None:
    """Describe a second data set, which is read with the first's options if both are tables."""
    if path is None:
        return None
    if path.is_file() and data.path.is_file():
        return replace(data, path=path)
    return DataSource(path, skip_bad_files=data.skip_bad_files)


def comma_separated(values: Iterable[str] | None) -> list[str] | None:
    return [item for value in values or () for item in value.replace(",", " ").split()] or None


def parse_numbers(text: str | None, kind: type, option: str, example: str) -> list[Any] | None:
    try:
        return None if text is None else list(map(kind, text.split(",")))
    except ValueError:
        raise ValueError(f"{option} takes numbers such as {example}, not {text!r}.") from None


def parse_dtype(name: str | None) -> torch.dtype | None:
    return None if name is None else getattr(torch, name)


def check_file(file: Path, option: str, what: str, *examples: str) -> None:
    """Check that an option names a file with the extension of one of the `examples`."""
    if file.is_dir() or file.suffix.lower() not in [Path(name).suffix for name in examples]:
        raise ValueError(f"{option} names the {what} to write, such as {examples[0]}, not {file}.")


def check_picture(file: Path, option: str) -> None:
    check_file(
        file, option, "picture", *(f"picture.{kind}" for kind in ("png", "jpg", "pdf", "svg"))
    )


def format_rates(exit_rates: Sequence[float]) -> str:
    exits = "/".join(map(str, range(1, len(exit_rates))))
    return f"{'/'.join(f'{100 * rate:.0f}' for rate in exit_rates[1:])}% leave at exits {exits}"
