"""The GEMM of a packed layer's gradient at 4 bits, against the portable kernel and against PyTorch's on bf16 weights.

    python benchmarks/packed_gradients.py --json benchmarks/results/packed_gradients.json

PyTorch's is `matmul`, or for a table `grouped_mm` on rows that are already sorted by expert.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import steps
import torch
import typer

import fusewright
from fusewright import moe
from fusewright.harness import accuracy, environment, timing
from fusewright.moe.gemm import api

# The experts of a table, the matrix's rows and columns, and the rows of the gradient.
CASES = [
    *((0, 14_336, 4096, tokens) for tokens in (128, 512, 8192)),
    (0, 4096, 14_336, 8192),
    *((128, *sides, pairs) for sides in ((768, 2048), (2048, 768)) for pairs in (4096, 16_384)),
]
SMALL = [(0, 64, 128, 24), (4, 64, 128, 24)]

app = typer.Typer(add_completion=False)


def contenders(experts: int, rows: int, columns: int, count: int, device: torch.device, backends: list[str]) -> Any:
    dense = torch.randn(max(experts, 1), rows, columns, dtype=torch.bfloat16, device=device) / rows**0.5
    weight, gradient = moe.PackedWeight.quantize(dense), dense.new_empty(count, rows).normal_()
    dense, ids = weight.dequantize(dense.dtype), None
    calls = {"bf16": partial(torch.matmul, gradient, dense[0])}
    if experts:
        ids = torch.randint(experts, (count,), device=device).sort()[0]
        ends = ids.bincount(minlength=experts).cumsum(0, dtype=torch.int32)
        calls["bf16"] = partial(torch.nn.functional.grouped_mm, gradient, dense, offs=ends)
    call = api.LinearCall(gradient, ids, None, weight.codes, weight.factors, None, rows, columns, True, dense.dtype)

    def on(backend: str) -> torch.Tensor:
        with fusewright.backend(backend):
            return api._linear(call)[0]

    calls |= {backend: partial(on, backend) for backend in backends}
    for backend in backends:
        if not (error := accuracy.relative_error(on(backend), calls["bf16"]().float()).max()) <= accuracy.CHAIN:
            raise SystemExit(f"{backend} differs from PyTorch by {error:.1e}")
    return {name: timing.stopwatch([each], "graph", device) for name, each in calls.items()}


@app.command(help=__doc__)
def main(
    backends: Annotated[list[str] | None, typer.Option("--backend", help="The first is ours in the speed-ups.")] = None,
    small: Annotated[bool, typer.Option(help="Tiny sizes, to try the script.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    device, backends, rows = environment.default_device(), backends or ["hopper", "ampere", "portable"], []
    torch.manual_seed(0)
    for experts, *sides, count in SMALL if small else CASES:
        laps = timing.in_turns(contenders(experts, *sides, count, device, backends), 3)
        times = {name: statistics.median(each) for name, each in laps.items()}
        row = {"Weight": " × ".join(f"{size:,}" for size in (experts, *sides) if size), "Rows": count}
        row |= {f"`{name}`, µs": times[name] for name in backends} | {"bf16, µs": times["bf16"]}
        rows.append(row | {"Speed-up over bf16": times["bf16"] / times[backends[0]]})
        print(rows[-1], flush=True)
    title = "The gradient of x through weights of 4 bits, against PyTorch on bf16 weights:"
    steps.save(json_file, device, dict(tables=[dict(title=title, rows=rows)]))


if __name__ == "__main__":
    app()
