"""A training step on packed documents: patched, against one of transformers' own attention backends.

    python benchmarks/packed_training.py --json benchmarks/results/packed_training.json
    python benchmarks/packed_training.py --model qwen3.5 --short --tokens 16384 --documents 1 --against sdpa \\
        --json benchmarks/results/packed_training_qwen.json

The model has the shape of Llama 3.2 1B or Qwen3.5-0.8B, and random bf16 weights. A step makes the mask, runs forward
and backward, and applies AdamW. Both sides compute the loss in chunks, because the whole logits would take most of the
GPU. Documents are cut at random places. Before any timing, the two sides' losses and gradients are compared. The stock
Qwen3.5 takes flash-linear-attention and causal-conv1d if they are installed, and the results say which were.
"""

import copy
import importlib.util
import random
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import random_models
import steps
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

import fusewright
from fusewright import models
from fusewright.harness import environment
from fusewright.runtime.sizes import padded

ONE_BILLION = dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8,
    vocab_size=128_256,
)  # fmt: skip
QWEN35_SMALLEST = random_models.DELTA_NET | dict(
    hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8, num_key_value_heads=2,
    linear_num_value_heads=16, vocab_size=248_320,
)  # fmt: skip
# The type, the sizes, and the operator that the patched model must use.
MODELS = {
    "llama": ("llama", ONE_BILLION, "attention.attention"),
    "qwen3.5": ("qwen3_5_text", QWEN35_SMALLEST, "gdn.chunk"),
}
SMALL = dict(
    hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
    vocab_size=256, full_attention_interval=2,
)  # fmt: skip
DOCUMENTS, LOSS_LOGITS = (32, 8, 2), 2**29
MAX_GRADIENT_GAP = 0.1  # between two bf16 runs through every layer

app = typer.Typer(add_completion=False)


def backpropagate(model: Any, ids: torch.Tensor, positions: torch.Tensor, **bounds: torch.Tensor) -> torch.Tensor:
    hidden = model.model(input_ids=ids[None], position_ids=positions[None], use_cache=False, **bounds)[0][0]
    labels = ids.masked_fill(positions == 0, -100).roll(-1)
    count, total, gradients = (labels >= 0).sum(), torch.zeros((), device=ids.device), []
    size = LOSS_LOGITS // padded(model.config.vocab_size)
    for rows, wanted in zip(hidden.detach().split(size), labels.split(size), strict=True):
        logits = model.lm_head(rows.requires_grad_()).float()
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum") / count
        loss.backward()
        total += loss.detach()
        gradients.append(rows.grad)
    hidden.backward(torch.cat(gradients))
    return total


def step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> None:
    backpropagate(model, **batch)
    optimizer.step()
    optimizer.zero_grad()


def agreement(stock: Any, patched: Any, batch: dict[str, torch.Tensor], operator: str) -> dict[str, Any]:
    patched.load_state_dict(stock.state_dict())
    with fusewright.trace() as calls:
        losses = [backpropagate(model, **batch).item() for model in (stock, patched)]
    pairs = [(a.grad, b.grad) for a, b in zip(stock.parameters(), patched.parameters(), strict=True)]
    gap = torch.stack([(a - b).float().norm() for a, b in pairs]).norm()
    gap /= torch.stack([a.float().norm() for a, _ in pairs]).norm()
    stock.zero_grad()
    patched.zero_grad()
    served = sorted({call.backend for call in calls if call.operator == operator})
    if not served or not gap <= MAX_GRADIENT_GAP:
        raise SystemExit(f"The gradients differ by {gap:.1e}" if served else f"{operator} never ran")
    return dict(backends=served, losses=losses, gradient_gap=gap.item())


@app.command(help=__doc__)
def main(
    kind: Annotated[Literal["llama", "qwen3.5"], typer.Option("--model")] = "llama",
    tokens: Annotated[int, typer.Option(min=128)] = 32_768,
    documents: Annotated[list[int] | None, typer.Option(min=1, help=f"May be repeated. Default: {DOCUMENTS}.")] = None,
    against: Annotated[str, typer.Option(help="FlexAttention has no backward on a CPU.")] = "flex_attention",
    checkpointing: Annotated[bool, typer.Option(help="Each layer's forward runs again in the backward.")] = True,
    small: Annotated[bool, typer.Option(help="A tiny model, to try the script.")] = False,
    short: Annotated[bool, typer.Option(help="Four layers, and a vocabulary of 4,096.")] = False,
    turns: Annotated[int, typer.Option(min=1)] = 5,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    if max(documents := documents or list(DOCUMENTS)) >= tokens:
        raise typer.BadParameter(f"{max(documents)}; accepted: fewer than the tokens", param_hint="--documents")
    device, (model_type, sizes, operator) = environment.default_device(), MODELS[kind]
    sizes = SMALL if small else sizes | dict(num_hidden_layers=4, vocab_size=4096) if short else sizes
    forced = "reference" if device.type == "cpu" else "portable" if small else None  # else the stock kernel would run
    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(
            model_type, **sizes | dict(max_position_embeddings=tokens, tie_word_embeddings=True)
        )
        patched = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    sides = {"stock": copy.deepcopy(patched), "patched": patched}
    sides["stock"].set_attn_implementation(against)
    models.patch(patched)
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for name, model in sides.items()}
    for model in sides.values() if checkpointing else ():
        model.gradient_checkpointing_enable({"use_reentrant": False})

    ids, cases = torch.randint(config.vocab_size, (tokens,), device=device), []
    for count in documents:
        lengths = torch.tensor([0, *sorted(random.Random(0).sample(range(1, tokens), count - 1)), tokens]).diff()
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        batch = dict(ids=ids, positions=positions)
        if kind != "llama" and count > 1:  # a stock delta net reads no positions
            offsets = torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32, device=device)
            batch |= dict(cu_seq_lens_q=offsets, seq_idx=(positions == 0).cumsum(0, dtype=torch.int32)[None] - 1)
        with fusewright.backend(forced) if forced else nullcontext():
            agreed = agreement(*sides.values(), batch, operator)
            calls = {name: partial(step, model, optimizers[name], batch) for name, model in sides.items()}
            times = steps.compare(calls, device, turns)
        theirs, ours = (each["milliseconds"] for each in times.values())
        print(f"{count} documents: {against} {theirs:.1f} ms, patched {ours:.1f} ms, {theirs / ours:.3f}×", flush=True)
        cases.append(dict(lengths=lengths.tolist(), speedup=theirs / ours, **times, **agreed))
        figures = dict(model=sizes, tokens=tokens, against=against, checkpointing=checkpointing, cases=cases)
        if kind != "llama":
            figures["stock_packages"] = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
        steps.save(json_file, device, figures)


if __name__ == "__main__":
    app()
