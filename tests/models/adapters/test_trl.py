"""The real TRL on packed models, whose heads are packed too."""

import contextlib
import math

import pytest
import torch
from safetensors.torch import load_file

import fusewright
from fusewright import models

TEXTS = [" ".join(f"w{3 + (7 * text + 5 * word) % 90}" for word in range(4 + 3 * text)) for text in range(6)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def trainer_for(peft, folder_of, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from transformers import AutoTokenizer

    def make(kind, model, rows, **settings):
        settings = dict(
            output_dir=tmp_path, use_cpu=model.device.type == "cpu", bf16=False, learning_rate=1e-2, max_steps=4,
            logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, gradient_checkpointing=True,
        ) | settings  # fmt: skip
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            model, args=getattr(trl, f"{kind}Config")(**settings), train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=AutoTokenizer.from_pretrained(folder_of("llama")),
            peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
        )  # fmt: skip

    return make


def losses(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("patched, tied", [(False, True), (True, False)])
def test_sft_keeps_packed_documents_apart(trainer_for, load, dequantized, patched, tied):
    """Against the dequantised model on the same documents, one to a row. Each step has them all."""
    model = load(tie_word_embeddings=tied)
    expected = losses(trainer_for("SFT", dequantized(model), dict(text=TEXTS), per_device_train_batch_size=6))
    if patched:
        models.patch(model)
    trainer = trainer_for("SFT", model, dict(text=TEXTS), packing=True, max_length=128)
    assert len(trainer.train_dataset) == 1 and hasattr(model.lm_head, "packed")
    assert losses(trainer) == pytest.approx(expected, rel=1e-3) and expected[-1] < expected[0] - 0.1


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_next"])
def test_sft_in_bf16_resumes_exactly(trainer_for, load, tmp_path, device, model_type):
    def trainer():
        model = load(model_type, torch.bfloat16, device)
        models.patch(model)
        settings = dict(packing=True, max_length=40, per_device_train_batch_size=1, save_strategy="steps", save_steps=2)
        return trainer_for("SFT", model, dict(text=TEXTS), bf16=True, **settings)

    is_recurrent_on_cpu = model_type == "qwen3_next" and device.type == "cpu"  # transformers' delta net cannot pack
    with fusewright.backend("reference") if is_recurrent_on_cpu else contextlib.nullcontext():
        whole = losses(trainer())
        resumed = losses(second := trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert all(".lora_" in name for name in load_file(tmp_path / "checkpoint-2/adapter_model.safetensors"))
    assert resumed == (whole if device.type == "cpu" else pytest.approx(whole, rel=1e-2))  # its attention uses atomics
    assert models.generate(second.model, [3, 4], max_new_tokens=2).obstacle is None


def test_dpo_follows_the_dequantised_model(trainer_for, load, dequantized):
    rows = dict(prompt=["w3 w4 "] * 3, chosen=TEXTS[:3], rejected=TEXTS[3:])
    expected, found = (losses(trainer_for("DPO", model, rows)) for model in (dequantized(load()), load()))
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[0] == pytest.approx(math.log(2), rel=1e-3) and found[-1] < 0.5
