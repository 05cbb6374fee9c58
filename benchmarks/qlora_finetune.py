"""A short QLoRA fine-tune with TRL's SFTTrainer, against the same adapter on transformers' model, dequantised.

    python benchmarks/qlora_finetune.py --json benchmarks/results/qlora_finetune.json

The documents are the sentences of a text, packed, and every tenth is held out. Both runs have bf16 autocast, gradient
checkpointing and the same seed. The adapter is then merged, and the merged layers are also rounded back to 4 bits.
"""

import re
import tempfile
from pathlib import Path
from typing import Annotated, Any

import datasets
import peft
import steps
import torch
import transformers
import trl
import typer

from fusewright import models, moe
from fusewright.harness import environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("opticks.txt")
BITS, RANK, LEARNING_RATE = 4, 16, 5e-4
TOLERANCE = 1e-2  # of each step's loss, relative

app = typer.Typer(add_completion=False)


def dequantized(packed: Any) -> Any:
    with packed.device:
        model = transformers.AutoModelForCausalLM.from_config(packed.config, dtype=packed.dtype)
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        weight.data.copy_(getattr(packed.get_submodule(path), leaf))
    return model


def train(model: Any, tokenizer: Any, texts: list[str], count: int, tokens: int) -> tuple[Any, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, packing=True, max_length=tokens, per_device_train_batch_size=1, max_steps=count, bf16=True,
            learning_rate=LEARNING_RATE, gradient_checkpointing=True, logging_steps=1, save_strategy="no",
            report_to="none", disable_tqdm=True, use_cpu=model.device.type == "cpu",
        )  # fmt: skip
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            model, settings, train_dataset=datasets.Dataset.from_dict({"text": texts}), processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        )  # fmt: skip
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@app.command(help=__doc__)
def main(
    name: Annotated[str, typer.Option("--model", help="A name on the Hub, or a folder.")] = MODEL,
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False)] = TEXT,
    count: Annotated[int, typer.Option("--steps", min=1)] = 20,
    tokens: Annotated[int, typer.Option(min=16, help="In each step.")] = 1024,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    device, tokenizer = environment.default_device(), transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sentences = re.split(r"(?<=[a-z]{2}[.?]) ", " ".join(text.read_text(encoding="utf-8").split()))
    texts = [each for index, each in enumerate(sentences) if index % 10]
    held_out = tokenizer(sentences[::10], padding=True, padding_side="right", return_tensors="pt").to(device)
    labels = held_out.input_ids.masked_fill(held_out.attention_mask == 0, -100)

    @torch.no_grad()
    def loss_of(model: Any) -> float:
        return model(held_out.input_ids, labels=labels, use_cache=False).loss.item()

    packed = models.load(name, bits=BITS, device=device)
    held = {"before": loss_of(packed)}
    stock, expected = train(dequantized(packed), tokenizer, texts, count, tokens)
    models.patch(packed)
    adapted, found = train(packed, tokenizer, texts, count, tokens)
    held |= {"dequantised, with its adapter": loss_of(stock), "packed, with its adapter": loss_of(adapted)}
    held["merged"] = loss_of(merged := adapted.merge_and_unload())
    for path, layer in list(merged.named_modules()):
        if isinstance(layer, moe.Linear) and layer.packed.bits > BITS:
            rounded = moe.PackedWeight.quantize(layer.packed.dequantize(layer.dtype), BITS, layer.packed.group_size)
            merged.set_submodule(path, moe.Linear(rounded, layer.bias))
    held[f"merged, and rounded to {BITS} bits"] = loss_of(merged)

    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True))
    for label, losses in ("dequantised", expected), ("packed", found):
        print(f"{label:12}", *(f"{loss:.3f}" for loss in losses))
    print(f"The largest relative gap in a step's loss is {gap:.1e}. On held-out text:")
    print(*(f"{loss:.4f} {label}" for label, loss in held.items()), sep="\n")
    source = dict(model=name, bits=BITS, text=text.name, tokens=tokens, rank=RANK, learning_rate=LEARNING_RATE)
    figures = dict(largest_gap=gap, held_out_losses=held, losses=dict(dequantised=expected, packed=found))
    steps.save(json_file, device, source | dict(libraries=environment.versions(["peft", "trl"])) | figures)
    if not gap <= TOLERANCE:
        raise SystemExit(f"The gap is over {TOLERANCE}")


if __name__ == "__main__":
    app()
