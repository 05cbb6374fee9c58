"""One layer of Boltz-2's Pairformer: patched, against Boltz with cuEquivariance's kernels. It needs both packages.

    python benchmarks/pairformer_layer.py --json benchmarks/results/pairformer_layer.json

The pair is fp32 under bf16 autocast, as in Boltz. Weights and inputs are random, and a sixteenth of the residues are
padding. Training is a forward and a backward, with dropout. GPU time is taken behind a sleeping kernel, which leaves
the host's time out; wall time includes it. An error is the relative L2 error of the layer's change to the pair, in
inference at the shorter length, against the stock code in fp32.
"""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import steps
import torch
import typer
from torch import Tensor, nn

from fusewright import models
from fusewright.harness import timing

CASES = ("inference", 384), ("inference", 1024), ("training", 384)
SINGLE, PAIR = 384, 128
EXACT_CHUNK, MAX_EXACT_LENGTH = 16, 512  # the stock code needs much memory in fp32
CYCLES_IN_A_MILLISECOND = 2_000_000

app = typer.Typer(add_completion=False)


@dataclass
class GpuStopwatch:
    call: Callable[[], Any]
    wait: float  # milliseconds, in which the host queues the whole call

    def lap(self) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(self.wait * CYCLES_IN_A_MILLISECOND))
        start.record()
        self.call()
        end.record()
        end.synchronize()
        return lambda: start.elapsed_time(end)


def boltz_layer(device: torch.device) -> nn.Module:
    from boltz.model.layers.pairformer import PairformerLayer

    layer = PairformerLayer(SINGLE, PAIR, v2=True).to(device)
    for part in layer.modules():
        if isinstance(part, nn.Linear):
            nn.Linear.reset_parameters(part)  # some start at zero
    return layer


def run(layer: nn.Module, inputs: tuple[Tensor, ...], use_kernels: bool) -> Any:
    with torch.set_grad_enabled(layer.training), torch.autocast(inputs[0].device.type, torch.bfloat16):
        results = layer(*inputs, use_kernels=use_kernels)
    if layer.training:
        return torch.autograd.grad(results, [*inputs[:2], *layer.parameters()], [each.detach() for each in inputs[:2]])
    return results[1]


def measure(stock: nn.Module, mode: str, length: int, device: torch.device, turns: int) -> dict[str, Any]:
    patched = copy.deepcopy(stock.train(mode == "training"))
    models.patch(patched)
    single, pair = (torch.randn(1, *shape, device=device) for shape in ((length, SINGLE), (length, length, PAIR)))
    mask = (torch.arange(length, device=device) < length - length // 16)[None].float()
    inputs = single.requires_grad_(), pair.requires_grad_(), mask, mask[:, None] * mask[:, :, None]
    calls = {"cuequivariance": partial(run, stock, inputs, True), "patched": partial(run, patched, inputs, False)}
    for call in calls.values():
        call()
    wall = steps.compare(calls, device, turns, settle=True)
    waits = {name: GpuStopwatch(call, 10 + 2 * wall[name]["milliseconds"]) for name, call in calls.items()}
    sides = {
        name: dict(gpu_milliseconds=statistics.median(laps), gpu_turns=laps, **wall[name])
        for name, laps in timing.in_turns(waits, turns).items()
    }
    if mode == "inference" and length <= MAX_EXACT_LENGTH:
        with torch.no_grad():
            exact = stock(*inputs, chunk_size_tri_attn=EXACT_CHUNK)[1]
            for name, call in calls.items():
                sides[name]["error"] = (torch.dist(call(), exact) / torch.dist(exact, pair)).item()
    speedup = sides["cuequivariance"]["gpu_milliseconds"] / sides["patched"]["gpu_milliseconds"]
    return dict(mode=mode, length=length, speedup=speedup, **sides)


@app.command(help=__doc__)
def main(
    turns: Annotated[int, typer.Option(min=1)] = 3,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    torch.manual_seed(0)
    device, cases = torch.device("cuda"), []
    layer = boltz_layer(device)
    for mode, length in CASES:
        cases.append(case := measure(layer, mode, length, device, turns))
        sides = (
            "{} {gpu_milliseconds:.2f} ms, wall {milliseconds:.2f}, {peak_bytes:,} bytes".format(name, **case[name])
            for name in ("cuequivariance", "patched")
        )
        print(f"{mode}, {length} residues: {'; '.join(sides)}; {case['speedup']:.2f}×", flush=True)
        steps.save(json_file, device, dict(cases=cases))


if __name__ == "__main__":
    app()
