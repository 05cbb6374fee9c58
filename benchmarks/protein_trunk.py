"""A whole folding trunk's error and time, patched against stock.

    python benchmarks/protein_trunk.py --json benchmarks/results/protein_trunk.json

ESMFold's trunk is its 48 blocks in fp32, and ESMFold2's is its 24 pair layers in bf16, each for one pass without
gradients. Weights and inputs are random. An error is the relative L2 error of the pair, against the stock trunk in
fp32 on the same weights. ESMFold2's transitions, and ESMFold's layers on the sequence, run as they are.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import steps
import torch
import typer
from torch import nn
from transformers import EsmFold2Config
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldingTrunk
from transformers.models.esmfold2.modeling_esmfold2 import EsmFold2PairUpdateStack

import fusewright
from fusewright import models
from fusewright.harness import environment

LENGTHS = 256, 512
ONE_FOR_EACH_LAYER = "trimul.triangle_multiplication", "pairformer.triangle_attention", "pairformer.pair_transition"

app = typer.Typer(add_completion=False)


class Trunk(NamedTuple):
    module: Any
    dtype: torch.dtype
    pair_dim: int
    run: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]  # of the module, the pair and the residues' mask


def esmfold(small: bool) -> Trunk:
    config = TrunkConfig(**(dict(num_blocks=2, sequence_state_dim=32, pairwise_state_dim=32) if small else {}))
    projection = torch.randn(config.pairwise_state_dim, config.sequence_state_dim) / config.pairwise_state_dim**0.5

    def run(blocks: Any, pair: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        single = pair[:, 0] @ projection
        for block in blocks:
            single, pair = block(single, pair, mask=mask, chunk_size=config.chunk_size)
        return pair

    return Trunk(EsmFoldingTrunk(config).blocks, torch.float32, config.pairwise_state_dim, run)


def esmfold2(small: bool) -> Trunk:
    sizes = dict(pairwise_hidden_size=32, pair_transition_intermediate_size=32, folding_trunk_num_hidden_layers=2)
    config = EsmFold2Config(**(sizes if small else {}))

    def run(stack: Any, pair: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return stack(pair, mask[:, None] * mask[:, :, None])

    stack = EsmFold2PairUpdateStack(config, config.folding_trunk_num_hidden_layers)
    return Trunk(stack, torch.bfloat16, config.pairwise_hidden_size, run)


TRUNKS = {"esmfold": esmfold, "esmfold2": esmfold2}


def prepare(trunk: Trunk, device: torch.device) -> None:
    """Some projections start at zero, which would hide a layer's error. Norms stay in fp32, as in the models."""
    for layer in trunk.module.to(device).eval().modules():
        if isinstance(layer, nn.Linear):
            nn.Linear.reset_parameters(layer)
            layer.to(trunk.dtype)


def measure(trunk: Trunk, length: int, device: torch.device, precision: str, turns: int) -> dict[str, Any]:
    stock, patched = trunk.module, copy.deepcopy(trunk.module)
    report = models.patch(patched, triangle_precision=precision)
    pair = torch.randn(1, length, length, trunk.pair_dim, device=device).to(trunk.dtype)
    mask = (torch.arange(length, device=device) < length - length // 16)[None].to(trunk.dtype)
    exact = trunk.run(copy.deepcopy(stock).float(), pair.float(), mask.float())
    calls = {name: partial(trunk.run, module, pair, mask) for name, module in (("stock", stock), ("patched", patched))}
    with fusewright.trace() as traced:
        errors = {name: ((call() - exact).norm() / exact.norm()).item() for name, call in calls.items()}
    served = [call for call in traced if call.operator in ONE_FOR_EACH_LAYER]
    if not served or len(served) != len(report.changed):
        raise SystemExit(f"{len(served)} fused layers ran, in a trunk where:\n{report}")
    sides = {name: {**figures, "error": errors[name]} for name, figures in steps.compare(calls, device, turns).items()}
    speedup = sides["stock"]["milliseconds"] / sides["patched"]["milliseconds"]
    return dict(dtype=str(trunk.dtype), backend=served[0].backend, fused_layers=len(served), speedup=speedup, **sides)


@app.command(help=__doc__)
def main(
    names: Annotated[list[str] | None, typer.Option("--trunk", help=f"Of {', '.join(TRUNKS)}. Default: both.")] = None,
    lengths: Annotated[list[int] | None, typer.Option("--length", min=1, help=f"Default: {LENGTHS}.")] = None,
    precision: Annotated[str, typer.Option(help="The triangle_precision of the patch.")] = "half",
    small: Annotated[bool, typer.Option(help="Tiny trunks, to try the script.")] = False,
    turns: Annotated[int, typer.Option(min=1)] = 3,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    if unknown := {*(names or ())} - {*TRUNKS}:
        raise typer.BadParameter(f"{unknown.pop()}; accepted: {', '.join(TRUNKS)}", param_hint="--trunk")
    device, cases = environment.default_device(), []
    forced = "reference" if device.type == "cpu" else "portable" if small else None  # else the stock code would run
    torch.manual_seed(0)
    for name in names or TRUNKS:
        with device:
            trunk = TRUNKS[name](small)
        prepare(trunk, device)
        for length in lengths or LENGTHS:
            with torch.no_grad(), fusewright.backend(forced) if forced else nullcontext():
                case = measure(trunk, length, device, precision, turns)
            sides = (
                "{} {milliseconds:.1f} ms, error {error:.1e}".format(key, **case[key]) for key in ("stock", "patched")
            )
            print(f"{name}, {length} residues: {'; '.join(sides)}; {case['speedup']:.2f}×", flush=True)
            cases.append(dict(trunk=name, length=length, **case))
            steps.save(json_file, device, dict(small=small, precision=precision, cases=cases))


if __name__ == "__main__":
    app()
