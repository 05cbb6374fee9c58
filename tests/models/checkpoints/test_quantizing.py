"""Checkpoints in transformers' layouts, against transformers' own model."""

import subprocess
import sys

import pytest
import torch

from fusewright import models, moe
from fusewright.models import layers
from fusewright.models.checkpoints import converting


def rounded(dense, bits, group_size=64):
    return moe.PackedWeight.quantize(dense.bfloat16(), bits, group_size).dequantize()


def stock(transformers, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)


def bits_of(model):
    return {name: module.packed.bits for name, module in model.named_modules() if hasattr(module, "packed")}


def same_weights(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(one[name].tolist() == other[name].tolist() for name in one)


def test_without_bits_it_is_the_stock_model(model_type, original, transformers, logits, distance, ids):
    model = models.load(original(model_type), device="cpu", dtype=torch.float32)
    theirs = stock(transformers, original(model_type))
    assert isinstance(model, type(theirs)) and not bits_of(model) and not model.training
    assert distance(logits(model), logits(theirs)) < 1e-4
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert model.generate(ids, **options).tolist() == theirs.generate(ids, **options).tolist()


def test_with_bits_it_is_the_stock_model_on_rounded_weights(
    model_type, original, transformers, logits, distance, tmp_path
):
    theirs = stock(transformers, original(model_type))
    before = logits(theirs)
    for name, weight in theirs.named_parameters():
        is_router = name.endswith(("gate.weight", "router.weight"))
        if model_type == "qwen3_next" and name.endswith("norm.weight") and "linear_attn" not in name:
            weight.data = (weight.bfloat16() + 1).float() - 1
        elif model_type == "deepseek_v3" and "kv_b_proj" in name:
            keys, values = weight.view(2, 96, 128).split([64, 32], 1)
            weight.data = torch.cat([rounded(keys.mT, 4).mT, rounded(values, 4)], 1).flatten(0, 1)
        elif weight.dim() > 1 and "conv1d" not in name and not (is_router and "deepseek" in model_type):
            weight.data = rounded(weight, 8 if is_router else 4)
    folder = models.quantize(original(model_type), tmp_path, bits=4, device="cpu")
    ours = logits(models.load(folder, device="cpu", dtype=torch.float32))
    assert distance(ours, logits(theirs)) < 1e-4 < 1e-2 < distance(ours, before)
    assert same_weights(models.load(original(model_type), bits=4, device="cpu"), models.load(folder, device="cpu"))


@pytest.mark.parametrize("saving", [dict(save_original_format=False), dict(max_shard_size="50KB")], ids=str)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "granitemoe"])
def test_fused_experts_and_shards(model_type, saving, make_checkpoint, original, tmp_path):
    make_checkpoint(tmp_path, model_type, saving)
    assert same_weights(models.load(tmp_path, bits=4), models.load(original(model_type), bits=4))


@pytest.mark.parametrize("block", [(128, 128), (48, 80)])
def test_block_fp8(block, original, edited, monkeypatch, tmp_path):
    from safetensors.torch import save_file

    dense = {}

    def to_fp8(tensors):
        dense.update(tensors)
        for name in [name for name in tensors if "proj" in name]:
            (rows, columns), (height, width) = tensors[name].shape, block
            scales = torch.rand(-(-rows // height), -(-columns // width)) / 100 + 0.002
            spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            dense[name] = (tensors[name].float() * spread).bfloat16()
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)  # the layer that predicts a second token

    scheme = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=block)
    folder = edited(original("deepseek_v3"), to_fp8, quantization_config=scheme, num_nextn_predict_layers=1)
    with pytest.raises(ValueError, match="is in FP8; give bits"):
        models.load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(converting, "CPU_RUN", 5000)  # runs that start inside a block
        ours = models.load(folder, bits=4)
    assert not hasattr(ours.config, "quantization_config")
    save_file(dense, folder / "model.safetensors")
    assert same_weights(ours, models.load(folder, bits=4))


def test_widths_by_projection_and_layer(original):
    widths = {"down_proj": 6, "layers.0": 5, "layers.1.*.q_proj": 2, "lm_head": 16, "block_sparse_moe.gate": 4}
    bits = bits_of(models.load(original("mixtral"), bits=3, widths=widths))
    assert "lm_head" not in bits and bits["model.embed_tokens"] == 6
    names = "mlp.switch_mlp.down_proj", "mlp.switch_mlp.up_proj", "self_attn.q_proj", "mlp.gate"
    found = [[bits[f"model.layers.{layer}.{name}"] for name in names] for layer in (0, 1)]
    assert found == [[5, 5, 5, 4], [6, 3, 2, 4]]


@pytest.mark.parametrize(
    "model_type, chosen",
    [
        ("mixtral", "3 bits: mlp.switch_mlp; 6 bits: embed_tokens, self_attn, lm_head; 8 bits: mlp.gate"),
        ("mistral", "3 bits: embed_tokens, mlp; 4 bits: self_attn; 6 bits: lm_head"),
    ],
)
def test_below_4_bits_some_matrices_get_more_and_it_is_said(model_type, chosen, original, tmp_path, caplog):
    folder = models.quantize(original(model_type), tmp_path, bits=3)
    assert caplog.messages[0].endswith(f"Chosen: {chosen}")
    bits = bits_of(models.load(folder, bits=3))
    assert (bits["lm_head"], bits["model.layers.0.self_attn.q_proj"]) == (6, 6 if model_type == "mixtral" else 4)
    assert set(bits_of(models.load(original(model_type), bits=3, widths={"*": 3})).values()) == {3}
    caplog.clear()
    assert set(bits_of(models.load(original(model_type), bits=4)).values()) <= {4, 8} and not caplog.messages


def test_columns_that_the_group_does_not_divide(make_checkpoint, logits, distance, tmp_path):
    theirs = make_checkpoint(tmp_path, "qwen3_moe", intermediate_size=96, moe_intermediate_size=40, num_experts=2)
    model = models.load(tmp_path, bits=8, group_size=128, device="cpu", dtype=torch.float32)
    dense, sparse = (layer.mlp for layer in model.model.layers)
    assert (dense.up_proj.packed.group_size, dense.down_proj.packed.group_size) == (128, 32)
    assert isinstance(sparse.switch_mlp.down_proj, layers.DenseTable) and sparse.switch_mlp.up_proj.packed.bits == 8
    assert distance(logits(model), logits(theirs.float())) < 0.05


@pytest.mark.parametrize(
    ("stated", "head", "tied"),
    [(True, "same", True), (True, "other", False), (None, None, True), (False, "same", False)],
)
def test_whether_the_head_is_tied(stated, head, tied, original, edited):
    def add_head(tensors):
        if head:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if head == "same" else 2)

    folder = edited(original("qwen3"), add_head, tie_word_embeddings=bool(stated))
    if stated is None:
        (folder / "config.json").write_text((folder / "config.json").read_text().replace("tie_word_embeddings", "x"))
    model = models.load(folder, bits=4)
    assert isinstance(model.lm_head, layers.TiedHead) == model.config.tie_word_embeddings == tied


MEASURE = """
import re, sys
from pathlib import Path
from fusewright import models

def status(field):
    return 1024 * int(re.search(rf"{field}:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

models.load(sys.argv[1], bits=2, device="cpu")
before = status("VmRSS")
models.load(sys.argv[2], bits=2, device="cpu")
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads Linux's peak memory on a CPU")
def test_the_16_bit_model_is_never_in_memory(make_checkpoint, original, tmp_path):
    make_checkpoint(tmp_path, "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=12)
    run = subprocess.run([sys.executable, "-c", MEASURE, original("llama"), tmp_path], capture_output=True, check=True)
    assert int(run.stdout) < (tmp_path / "model.safetensors").stat().st_size / 2
