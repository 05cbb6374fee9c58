"""Damaged checkpoints and wrong options, and the untidy ones that must still open."""

import json
import os
import shutil

import pytest
import torch

from fusewright import models

UP = "model.layers.1.mlp.up_proj"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.fixture(scope="module")
def packed(original, tmp_path_factory):
    return models.quantize(original("llama"), tmp_path_factory.mktemp("packed"))


@pytest.fixture
def sharded(make_checkpoint, tmp_path):
    """A folder, and its file for each tensor."""
    make_checkpoint(tmp_path, "llama", dict(max_shard_size="100KB"))
    return tmp_path, json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]


def test_a_truncated_file_names_the_tensor_that_is_cut(sharded):
    folder, files = sharded
    file = folder / files[f"{UP}.weight"]
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(ValueError, match=f"{file} is truncated") as error:
        models.load(folder, bits=4)
    assert any(name in str(error.value) for name in files if files[name] == file.name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is truncated"),
        ((500).to_bytes(8, "little") + b'{"model', "is truncated.*header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "is not a safetensors file"),
        ((8).to_bytes(8, "little") + b'{"a": 1}', "a is described as 1"),
    ],
)
def test_a_file_that_is_something_else(content, message, packed, edited):
    folder = edited(packed)
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=f"model.safetensors:? {message}"):
        models.load(folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(has_index, sharded):
    folder, files = sharded
    (folder / (file := files[f"{UP}.weight"])).unlink()
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match=f"{file} is missing; it {'holds model.' if has_index else 'is shard'}"):
        models.load(folder, bits=4)


def replaced(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replaced(f"{UP}.weight", lambda t: t[:-1]), rf"{UP}.weight has shape \[127, 16\]"),
        (replaced(f"{UP}.weight", lambda t: t[:, :-1]), rf"{UP}.weight has shape \[128, 15\]"),
        (replaced(f"{UP}.scales", lambda t: t.repeat(1, 3)), rf"{UP}.scales has shape \[128, 6\]"),
        (replaced(f"{UP}.biases", lambda t: t[:, :1]), rf"{UP}.biases has shape \[128, 1\]"),
        (replaced(f"{UP}.biases", lambda t: t.float()), f"{UP}.biases has dtype torch.float32"),
        (replaced("model.norm.weight", lambda t: t[:5]), r"model.norm.weight has shape \[5\]; accepted: \[128\]"),
        (lambda tensors: tensors.pop(f"{UP}.scales"), f"{UP}.scales is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (replaced("model.layers.2.bias", lambda _: torch.ones(1)), "model.layers.2.bias has no place"),
    ],
)
def test_a_wrong_packed_tensor(change, message, packed, edited):
    with pytest.raises(ValueError, match=f"edited/model.safetensors: {message}"):
        models.load(edited(packed, change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replaced(EXPERT, lambda t: t.T.contiguous()), rf"{EXPERT} has shape \[128, 64\]; accepted: \[64, 128\]"),
        (replaced(EXPERT, lambda t: t.to(torch.int8)), f"{EXPERT} has dtype torch.int8"),
        (replaced(EXPERT, lambda t: t.to(torch.float8_e4m3fn)), f"{EXPERT}_scale_inv is missing"),
        (replaced(EXPERT, lambda t: t.index_fill(0, torch.tensor(9), torch.nan)), f"{EXPERT} holds .* NaN"),
        (lambda tensors: tensors.pop(EXPERT), f"{EXPERT} is missing"),
    ],
)
def test_a_wrong_expert_leaves_no_output(change, message, original, edited, tmp_path):
    with pytest.raises(ValueError, match=f"edited/model.safetensors: {message}"):
        models.quantize(edited(original("qwen3_moe"), change), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(model_type="gpt2"), "model_type is 'gpt2'; accepted: .*'llama'"),
        (dict(hidden_size="wide"), "hidden_size"),
        (dict(quantization_config=dict(quant_method="hqq")), "quant_method is 'hqq'"),
    ],
)
def test_a_config_that_is_not_supported(settings, message, original, edited):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        models.load(edited(original("llama"), **settings), bits=4)


def test_pickles_and_remote_code_are_not_run(original, edited):
    folder = edited(original("llama"), auto_map={"AutoModelForCausalLM": "remote.Model"}, model_file="remote.py")
    (folder / "remote.py").write_text("raise SystemExit")
    assert type(models.load(folder, bits=4)).__name__ == "LlamaForCausalLM"
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights .* are not read"):
        models.load(folder, bits=4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(bits=7), ValueError, "bits is 7"),
        (dict(bits="4"), TypeError, "bits is a str"),
        (dict(bits=4, group_size=48), ValueError, "group_size is 48"),
        (dict(bits=4, widths={"down": 6}), ValueError, "'down' matches no matrix.*mlp.down_proj"),
        (dict(bits=4, widths={"down_proj": 7}), ValueError, "the width of 'down_proj' is 7"),
        (dict(widths={"down_proj": 6}), ValueError, "widths is given without bits"),
        (dict(dtype=torch.int8), ValueError, "dtype is torch.int8"),
        (dict(device="auto"), ValueError, "device is 'auto'"),
        (dict(device="cuda:99"), ValueError, "PyTorch finds"),
    ],
)
def test_a_wrong_option(options, error, message, original):
    with pytest.raises(error, match=message):
        models.load(original("llama"), **options)


def test_a_packed_checkpoint_is_not_quantised_again(packed):
    assert models.load(packed, bits=4).lm_head.packed.bits == 4
    with pytest.raises(ValueError, match="already quantised, to 4 bits"):
        models.load(packed, bits=3)


def test_a_wrong_path(packed, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        models.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="config.json is missing"):
        models.load(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file; accepted: the folder"):
        models.load(packed / "model.safetensors")


def test_an_untidy_folder_opens(sharded, original, logits):
    """A byte-order mark, an index for other files, other weights beside the model's, and generation settings."""
    folder, files = sharded
    config = folder / "config.json"
    config.write_text(config.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(files, "gone")}))
    (folder / "consolidated.safetensors").write_bytes(b"not read")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 5], "temperature": 0.6}')
    model = models.load(str(folder), bits=4, device="cpu")
    assert torch.equal(logits(model), logits(models.load(original("llama"), bits=4, device="cpu")))
    model.save_pretrained(folder / "out")
    assert models.load(folder / "out").generation_config.eos_token_id == [2, 5]


def test_a_name_on_the_hub_opens_from_the_cache_when_offline(packed, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(packed, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert models.load("someone/tiny").name_or_path == "someone/tiny"
    with pytest.raises(FileNotFoundError, match="someone/other is no folder, and the Hub gave no config.json"):
        models.load("someone/other")
