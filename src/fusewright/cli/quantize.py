"""`fusewright quantize`."""

import enum
import warnings
from pathlib import Path
from typing import Annotated

import torch
import typer

from fusewright.cli import common
from fusewright.models.checkpoints import api, shards

WIDTH_HELP = "Other bits for the modules that match, such as down_proj=6 or layers.0=8. May be repeated; the last wins."
CALIBRATE_HELP = "Fit the weights to the inputs that a short text gives them. It takes longer, and is more accurate."


class Dtype(str, enum.Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def _widths(options: list[str]) -> dict[str, int]:
    widths: dict[str, int] = {}
    for option in options:
        pattern, _, bits = option.rpartition("=")
        if not pattern or not bits.isdecimal():
            raise ValueError(f"--width is {option!r}; accepted: PATTERN=BITS, such as down_proj=6")
        widths.pop(pattern, None)
        widths[pattern] = int(bits)
    return widths


def quantize(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")],
    out: Annotated[Path, typer.Argument(file_okay=False, help="A folder that holds no checkpoint yet.")],
    bits: Annotated[int, typer.Option(help="1, 2, 3, 4, 5, 6 or 8; 16 leaves weights dense.")] = 4,
    group_size: Annotated[int, typer.Option(help="Columns that share a scale: 32, 64 or 128.")] = 64,
    width: Annotated[list[str] | None, typer.Option(metavar="PATTERN=BITS", help=WIDTH_HELP)] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Of scales and dense weights. Default: the model's.")] = None,
    device: Annotated[str | None, typer.Option(help="Where to compute. Default: a GPU if there is one.")] = None,
    revision: Annotated[str | None, typer.Option(help="The Hub's branch, tag or commit.")] = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help=CALIBRATE_HELP)] = False,
    calibration_text: Annotated[Path | None, typer.Option(help="Calibrate on this UTF-8 file instead.")] = None,
) -> None:
    """Quantise a model into a checkpoint in MLX's layout."""
    with common.user_errors(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **named: typer.echo(f"Warning: {message}", err=True)
        try:
            folder = api.quantize(
                model, out, bits=bits, group_size=group_size, widths=_widths(width or []), device=device,
                dtype=getattr(torch, dtype.value) if dtype else None, revision=revision,
                calibration=calibration_text or calibrate,
            )  # fmt: skip
        except ModuleNotFoundError as error:
            raise ValueError(str(error)) from error
    totals = shards.read_json(folder / shards.INDEX)["metadata"]
    size, count = totals["total_size"], totals["total_parameters"]
    common.say(f"Wrote {folder}: {count:,} weights in {size / 2**20:,.1f} MiB, {8 * size / count:.2f} bits each.")
