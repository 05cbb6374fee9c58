"""A model's perplexity and size at each width.

    python benchmarks/perplexity.py --json benchmarks/results/perplexity.json

Each width is quantised to a checkpoint and loaded from it. Activations are fp32, so only the weights differ.
Calibration reads the text that comes with the package. The text that is scored is another: the start of Query 31 in
Isaac Newton's Opticks (fourth edition, 1730), which is in the public domain. Suzanne Lybarger, Steve Harris, Josephine
Paolucci and the Online Distributed Proofreading Team transcribed it; here its lines are joined and its marks for
italics removed.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoTokenizer

from fusewright import models
from fusewright.harness import environment

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("opticks.txt")
WIDTHS = (16, 8, 6, 4, 3, 2)
MOST_CALIBRATED = 4  # bits


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """Windows [count, length] are scored apart. Each token but a window's first is predicted."""
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows[:, None].to(model.device)]
    return math.exp(sum(losses) / len(losses))


def measure(name: str, bits: int, windows: torch.Tensor, calibration: bool = False) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = models.quantize(name, scratch, bits=bits, calibration=calibration)
        totals = json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]
        score = perplexity(models.load(folder, dtype=torch.float32), windows)
    size, count = totals["total_size"], totals["total_parameters"]
    return dict(bits=bits, bytes=size, bits_per_weight=8 * size / count, perplexity=score)


def table_row(row: dict[str, float]) -> str:
    scores = (f"{row[name]:,.2f}" if name in row else "" for name in ("perplexity", "calibrated"))
    return f"| {row['bits']} | {row['bytes'] / 2**20:,.0f} | {row['bits_per_weight']:.2f} | {' | '.join(scores)} |"


def main(
    model: str = MODEL,
    bits: Annotated[list[int] | None, typer.Option(help="May be repeated. Default: 16, 8, 6, 4, 3 and 2.")] = None,
    windows: Annotated[int, typer.Option(min=1)] = 4,
    length: Annotated[int, typer.Option(min=2, help="Tokens in a window.")] = 1024,
    out: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results to this file.")] = None,
) -> None:
    ids = AutoTokenizer.from_pretrained(model)(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    if len(ids) < windows * length:
        raise typer.BadParameter(f"the text has {len(ids)} tokens, fewer than {windows} windows of {length}")
    scored = ids[: windows * length].view(windows, length)
    rows: list[dict[str, float]] = []
    record = dict(
        model=model, text=TEXT.name, windows=windows, length=length, commit=environment.commit(),
        device=environment.device_name(environment.default_device()), versions=environment.versions(["transformers"]),
        widths=rows,
    )  # fmt: skip
    typer.echo("| Bits | Size, MiB | Bits a weight | Perplexity | Calibrated |\n|---|---|---|---|---|")
    for width in bits or WIDTHS:
        rows.append(row := measure(model, width, scored))
        if width <= MOST_CALIBRATED:
            row["calibrated"] = measure(model, width, scored, calibration=True)["perplexity"]
        typer.echo(table_row(row))
        if out:
            out.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(main)
