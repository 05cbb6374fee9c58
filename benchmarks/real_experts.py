"""One real expert layer, on real hidden states and routing, against MLX on the same packed weights.

    python benchmarks/real_experts.py capture layer.safetensors
    python benchmarks/real_experts.py measure layer.safetensors --json errors.json

Capturing needs transformers, MLX and the network. Measuring needs none of them: the file holds the weights as MLX
packed them, and MLX's own output.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import rich
import torch
import typer
from rich.table import Table
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

import fusewright
from fusewright import moe
from fusewright.formats.affine import BITS, GROUP_SIZES
from fusewright.harness import accuracy, environment

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parents[1] / "LICENSE"
MATRICES, PARTS = ("gate", "up", "down"), ("weight", "scales", "biases")
BATCHES = (1, 16, 64)

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


def through_mlx(seen: dict[str, torch.Tensor], dense: list[torch.Tensor], **packing: int) -> dict[str, torch.Tensor]:
    """MLX packs the bf16 matrices, and runs the layer on them in fp32: its 16-bit path rounds each weight twice."""
    import mlx.core as mx
    import numpy

    def to_torch(array: Any) -> torch.Tensor:
        return torch.from_numpy(numpy.array(array))

    def product(x: Any, matrix: list[Any]) -> Any:
        return mx.gather_qmm(x, *matrix, rhs_indices=mx.array(seen["expert_ids"].numpy()), transpose=True, **packing)

    tensors, matrices = {}, []
    for name, matrix in zip(MATRICES, dense, strict=True):
        words, *factors = mx.quantize(mx.array(matrix.float().numpy()).astype(mx.bfloat16), **packing)
        factors = [factor.astype(mx.float32) for factor in factors]
        matrices.append([words, *factors])
        stored = to_torch(words).view(torch.int32), *(to_torch(factor).bfloat16() for factor in factors)
        tensors |= {f"{name}.{part}": tensor for part, tensor in zip(PARTS, stored, strict=True)}
    x = mx.array(seen["x"].float().numpy())[:, None, None]
    gate, up = product(x, matrices[0]), product(x, matrices[1])
    parts = product(gate * mx.sigmoid(gate) * up, matrices[2])[:, :, 0]
    return tensors | {"mlx_out": to_torch((parts * mx.array(seen["weights"].float().numpy())[..., None]).sum(1))}


@app.command()
def capture(
    file: Annotated[Path, typer.Argument(dir_okay=False)],
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False)] = TEXT,
    tokens: Annotated[int, typer.Option(min=1, help="The most that are read from the text.")] = 512,
    layer: Annotated[int, typer.Option(min=0)] = 12,
    bits: int = 4,
    group_size: int = 64,
    model: Annotated[str, typer.Option(help="The name or folder of a GraniteMoe model.")] = MODEL,
) -> None:
    """Downloads the model, runs it in bf16 on the CPU, and saves one layer with its inputs and MLX's output."""
    from transformers import AutoModel, AutoTokenizer

    if bits not in BITS or group_size not in GROUP_SIZES:
        raise typer.BadParameter(f"accepted: bits among {BITS}, and a group size among {GROUP_SIZES}")
    words = text.read_text(encoding="utf-8").split()  # indentation and line breaks would be much of the tokens
    if not words:
        raise typer.BadParameter(f"{text} holds no text", param_hint="--text")
    ids = AutoTokenizer.from_pretrained(model)(" ".join(words), return_tensors="pt").input_ids[:, :tokens]
    network = AutoModel.from_pretrained(model, dtype=torch.bfloat16).requires_grad_(False)
    if layer >= len(network.layers):
        raise typer.BadParameter(f"{layer}; accepted: 0 to {len(network.layers) - 1}", param_hint="--layer")
    del network.layers[layer + 1 :]

    block, seen = network.layers[layer].block_sparse_moe, {}

    def record(module: Any, given: Any, out: Any) -> None:
        logits, weights, chosen = out if out[0].is_floating_point() else out[::-1]  # as in transformers 5.17
        seen.update(x=given[0], expert_ids=chosen.int(), weights=weights, logits=logits)

    block.router.register_forward_hook(record)
    block.register_forward_hook(lambda module, given, out: seen.update(model_out=out[0]))
    network(ids, use_cache=False)

    dense = [*block.experts.gate_up_proj.chunk(2, dim=1), block.experts.down_proj]
    tensors = seen | through_mlx(seen, dense, bits=bits, group_size=group_size)
    source = dict(model=model, text=text.name, tokens=ids.shape[1], layer=layer, bits=bits, group_size=group_size)
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: part.contiguous() for name, part in tensors.items()}, file, {"source": json.dumps(source)})
    print(f"Saved layer {layer} on {ids.shape[1]} tokens to {file}")


def load(file: Path, device: torch.device) -> tuple[dict[str, Any], list[moe.PackedWeight], dict[str, torch.Tensor]]:
    try:
        with safe_open(file, "pt") as saved:
            source = json.loads((saved.metadata() or {})["source"])
            stored = [[saved.get_tensor(f"{name}.{part}").to(device) for part in PARTS] for name in MATRICES]
            names = "x", "logits", "expert_ids", "weights", "model_out", "mlx_out"
            seen = {name: saved.get_tensor(name).to(device) for name in names}
            return source, [moe.PackedWeight.from_mlx(*parts, bits=source["bits"]) for parts in stored], seen
    except (KeyError, SafetensorError) as error:
        raise typer.BadParameter(f"{file} was not written by the capture command") from error


def spread(errors: torch.Tensor) -> dict[str, float]:
    return dict(median=errors.median().item(), worst=errors.max().item())


def summarize(matrices: list[moe.PackedWeight], seen: dict[str, torch.Tensor], tokens: int) -> dict[str, Any]:
    """Of one call on the last tokens."""
    last = {name: tensor[-tokens:] for name, tensor in seen.items()}
    with fusewright.trace() as calls:
        out = moe.experts(last["x"], *matrices, last["expert_ids"], last["weights"])
    return dict(
        backend=calls[0].backend,
        kernel=calls[0].kernel,
        against_mlx=spread(accuracy.relative_error(out, last["mlx_out"])),
        against_model=spread(accuracy.relative_error(out, last["model_out"])),
    )


def routes_alike(seen: dict[str, torch.Tensor]) -> bool:
    """Compares the chosen logits, since the model may break a tie either way. Its weights are rounded to bf16."""
    logits, theirs = seen["logits"], seen["expert_ids"]
    ours, weights = moe.route(logits, theirs.shape[1], scoring="top_k_softmax")
    close = accuracy.relative_error(weights, seen["weights"]).max() <= accuracy.PRODUCT
    return torch.equal(logits.gather(1, ours.long()), logits.gather(1, theirs.long())) and bool(close)


def table(report: dict[str, Any]) -> Table:
    title = "Layer {layer} of {model} at {bits} bits, on {device}".format(**report)
    caption = "Relative L2 error of a token's output, against MLX on the same weights and the unquantised model"
    columns = "tokens", "backend", "MLX,\nmedian", "MLX,\nworst", "model,\nmedian", "model,\nworst"
    shown = Table(*columns, title=title, caption=caption)
    for tokens, row in report["batches"].items():
        figures = *row["against_mlx"].values(), *row["against_model"].values()
        shown.add_row(str(tokens), row["backend"], *(f"{figure:.1e}" for figure in figures))
    return shown


@app.command()
def measure(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures.")] = None,
) -> None:
    """Runs a captured layer at several batch sizes, with no network. Fails if it disagrees with MLX."""
    device = environment.default_device()
    source, matrices, seen = load(file, device)
    sizes = [*(tokens for tokens in BATCHES if tokens < source["tokens"]), source["tokens"]]
    batches = {tokens: summarize(matrices, seen, tokens) for tokens in sizes}
    counts = seen["expert_ids"].flatten().bincount(minlength=matrices[0].shape[0])
    routing = dict(routes_alike=routes_alike(seen), routes_by_expert=sorted(counts.tolist(), reverse=True))
    machine = dict(device=environment.device_name(device), versions=environment.versions(), commit=environment.commit())
    report = {**source, **machine, **routing, "batches": batches}
    rich.print(table(report))
    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(json.dumps(report, indent=2) + "\n")
    if failed := [str(tokens) for tokens, row in batches.items() if not row["against_mlx"]["worst"] <= accuracy.CHAIN]:
        raise SystemExit(f"The error against MLX is over {accuracy.CHAIN} at {', '.join(failed)} tokens")
    if not report["routes_alike"]:
        raise SystemExit("moe.route does not choose as the model did")


if __name__ == "__main__":
    app()
