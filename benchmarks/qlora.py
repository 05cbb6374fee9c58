"""A QLoRA step of TRL's SFTTrainer on packed documents: its time and its peak memory, beside bitsandbytes'.

    python benchmarks/qlora.py --json benchmarks/results/qlora.json
    python benchmarks/qlora.py --model qwen3-30b --tokens 2048 --json benchmarks/results/qlora_moe.json

The weights are random. Every side has PEFT's LoRA of rank 16 on "all-linear", bf16 autocast, gradient checkpointing,
TRL's loss in chunks and fused AdamW, and no torch.compile. Ours has fp32 adapters. bitsandbytes has NF4 without double
quantisation and bf16 adapters, which spare it work. It runs once with FlexAttention, and once with our
attention and norms, which leaves only the linear layers to differ. It cannot quantise transformers' tables of experts.
"""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import datasets
import peft
import random_models
import steps
import tokenizers
import torch
import transformers
import trl
import typer

from fusewright import models
from fusewright.harness import environment
from fusewright.models.adapters import norms

SIZES = {"llama-8b": random_models.LLAMA_8B, "qwen3-30b": random_models.QWEN3_30B}
PEERS = "bitsandbytes, our attention and norms", "bitsandbytes, FlexAttention"
RANK, DOCUMENTS = 16, 8

app = typer.Typer(add_completion=False)


def with_bitsandbytes(sizes: dict[str, Any], device: torch.device) -> Any:
    """As `from_pretrained` makes it: the embedding and the head stay in bf16."""
    import bitsandbytes

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(random_models.config_of(sizes), dtype=torch.bfloat16)
    names = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    shapes = [model.model.get_submodule(name).weight.shape for name in names]
    for name in names:
        model.model.set_submodule(name, torch.nn.Identity())
    for name, weight in model.to_empty(device=device).requires_grad_(False).named_parameters():
        weight.fill_(1) if weight.dim() == 1 else weight.normal_(std=1 if "embed_tokens" in name else 0.02)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    packing = dict(compress_statistics=False, quant_type="nf4")
    for name, (rows, columns) in zip(names, shapes, strict=True):
        layer = bitsandbytes.nn.Linear4bit(columns, rows, False, torch.bfloat16, **packing, device="meta")
        dense = torch.empty(rows, columns, dtype=torch.bfloat16, device=device).normal_(std=0.02)
        layer.weight = bitsandbytes.nn.Params4bit(dense, requires_grad=False, module=layer, **packing).to(device)
        model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model


def prepared_step(model: Any, lengths: list[int], folder: str) -> Callable[[], torch.Tensor]:
    """The trainer takes two steps of its own, which set it up. The function returned takes one more."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    draw = random.Random(0)
    documents = [[draw.randrange(2, model.config.vocab_size) for _ in range(length)] for length in lengths]
    settings = trl.SFTConfig(
        folder, packing=True, max_length=sum(lengths), per_device_train_batch_size=1, max_steps=2, bf16=True,
        gradient_checkpointing=True, save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True,
        lr_scheduler_type="constant", use_cpu=model.device.type == "cpu",
    )  # fmt: skip
    trainer = trl.SFTTrainer(
        model, settings, train_dataset=datasets.Dataset.from_dict({"input_ids": documents}), processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )  # fmt: skip
    trainer.train()
    (batch,) = trainer.get_train_dataloader()
    if batch["input_ids"].shape != (1, sum(lengths)):
        raise SystemExit(f"The documents were packed as {list(batch['input_ids'].shape)}")

    def step() -> torch.Tensor:
        loss = trainer.training_step(trainer.model, dict(batch))
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), settings.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return loss

    return step


@app.command(help=__doc__)
def main(
    kind: Annotated[Literal["llama-8b", "qwen3-30b"], typer.Option("--model")] = "llama-8b",
    tokens: Annotated[int, typer.Option(min=128)] = 8192,
    layers: Annotated[int | None, typer.Option(min=1, help="Fewer than the model has.")] = None,
    peers: Annotated[bool, typer.Option(help="Run bitsandbytes too, if the model is dense.")] = True,
    turns: Annotated[int, typer.Option(min=1)] = 3,
    small: Annotated[bool, typer.Option(help="A tiny model, to try the script.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    device, sizes = environment.default_device(), SIZES[kind] | (random_models.SMALL if small else {})
    sizes |= {"num_hidden_layers": layers} if layers else {}
    cuts = torch.tensor([0, *sorted(random.Random(0).sample(range(1, tokens), DOCUMENTS - 1)), tokens])
    lengths, on_gpu = cuts.diff().tolist(), device.type == "cuda"
    sides = {"fusewright": random_models.packed}
    if peers and "num_experts" not in sizes:
        sides |= dict.fromkeys(PEERS, with_bitsandbytes)

    calls, resident = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in sides.items():
            torch.manual_seed(0)
            before, model = torch.cuda.memory_allocated() if on_gpu else 0, make(sizes, device)
            if "Flex" in name:
                model.set_attn_implementation("flex_attention")
            else:
                models.patch(model)
                norms.fuse(model)
            calls[name] = prepared_step(model, lengths, folder)
            resident[name] = torch.cuda.memory_allocated() - before if on_gpu else 0
    reserved = torch.cuda.max_memory_reserved() if on_gpu and len(sides) == 1 else None
    times = steps.compare(calls, device, turns)
    for name, side in times.items():
        side.update(peak_bytes=resident[name] + (side["peak_bytes"] or 0), loss=calls[name]().item())
        print(f"{name}: {side['milliseconds']:.0f} ms, {side['peak_bytes'] / 2**30:.2f} GiB, loss {side['loss']:.2f}")
    libraries = environment.versions(["peft", "trl", *(["bitsandbytes"] if len(sides) > 1 else [])])
    figures = dict(model=kind, sizes=sizes, lengths=lengths, rank=RANK, libraries=libraries, reserved_bytes=reserved)
    steps.save(json_file, device, figures | dict(sides=times))


if __name__ == "__main__":
    app()
