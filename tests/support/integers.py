"""Tiny AWQ, GPTQ and compressed-tensors checkpoints.

Their values are drawn here. `tools/pack_with_other_tools.py` has the tools' own code pack them, and keeps the tensors
and configs that it wrote in `packed_by_tools`, since two of the tools no longer import beside today's transformers.
"""

import json
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from support.checkpoints import write_tiny

FOLDER = Path(__file__).with_name("packed_by_tools")
SMALL = dict(num_hidden_layers=1, hidden_size=64, head_dim=32)
SIZES = dict(
    llama=SMALL | dict(intermediate_size=256, attention_bias=False, mlp_bias=False, tie_word_embeddings=False),
    qwen2=SMALL | dict(intermediate_size=160, layer_types=["full_attention"], tie_word_embeddings=True),
    mixtral=SMALL | dict(intermediate_size=64, num_local_experts=3),
)


class Case(NamedTuple):
    """`group_size` is -1 for a whole row, and None for the whole matrix. `down_bits` are those of `down_proj`."""

    tool: str
    model_type: str
    bits: int
    group_size: int | None
    symmetric: bool
    form: str | None = None
    dtype: torch.dtype = torch.float16
    head: bool = False
    down_bits: int | None = None


CASES = {
    "awq": Case("autoawq", "qwen2", 4, 32, False),
    "awq-experts": Case("autoawq", "mixtral", 4, 64, False),
    "autogptq": Case("auto-gptq", "llama", 4, 128, False),
    "autogptq-3-bit": Case("auto-gptq", "qwen2", 3, -1, False),
    "gptq-experts": Case("gptqmodel", "mixtral", 4, 32, True, "gptq"),
    "gptq-short-last-group": Case("gptqmodel", "qwen2", 4, 64, False, "gptq"),
    "gptq-2-and-8-bit": Case("gptqmodel", "qwen2", 2, 32, False, "gptq", down_bits=8),
    "gptq-3-bit": Case("gptqmodel", "qwen2", 3, 32, False, "gptq"),
    "gptq-v2": Case("gptqmodel", "llama", 4, 256, False, "gptq_v2", head=True),
    "compressed-experts": Case("compressed-tensors", "mixtral", 4, 32, True, "pack-quantized", torch.bfloat16),
    "compressed-zeros": Case("compressed-tensors", "llama", 4, 64, False, "pack-quantized", torch.bfloat16, True, 3),
    "compressed-int8": Case("compressed-tensors", "qwen2", 8, -1, True, "int-quantized", torch.bfloat16),
    "compressed-one-scale": Case("compressed-tensors", "qwen2", 4, None, False, "pack-quantized"),
}


class Drawn(NamedTuple):
    """`values` is (code − zero point) × scale, exactly. The zero points count from the lowest code."""

    bits: int
    values: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor


def draw(case, path, shape):
    random = numpy.random.RandomState(zlib.crc32(path.encode()))  # its stream never changes
    (rows, columns), bits = shape, path.endswith("down_proj") and case.down_bits or case.bits
    span = columns if case.group_size in (-1, None) else case.group_size
    groups = (rows if case.group_size else 1, -(-columns // span))
    scales = torch.from_numpy(random.uniform(1, 3, groups) / 2**bits / columns**0.5).to(case.dtype)
    zeros = torch.from_numpy(random.randint(case.tool == "auto-gptq", 2**bits, groups))  # it cannot store 0
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if case.symmetric else zeros
    of_column = torch.arange(columns) // span
    values = (torch.from_numpy(random.randint(0, 2**bits, shape)) - zeros[:, of_column]) * scales[:, of_column].float()
    return Drawn(bits, values, scales, zeros)


def write_dense(folder, case):
    """Writes the model that the case quantises. Returns its tensors, and what was drawn for each linear layer."""
    from safetensors.torch import load_file, save_file

    write_tiny(folder, case.model_type, **SIZES[case.model_type])
    tensors = {name: tensor.to(case.dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    ends = ("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight", *["lm_head.weight"] * case.head)
    paths = [name.removesuffix(".weight") for name in tensors if name.endswith(ends)]
    drawn = {path: draw(case, path, tensors[f"{path}.weight"].shape) for path in paths}
    save_file(tensors | {f"{path}.weight": each.values for path, each in drawn.items()}, folder / "model.safetensors")
    return tensors, drawn


def write(root, name):
    """The folders of a case's checkpoint, and of a dense one with exactly its values."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    tensors, drawn = write_dense(dense := root / "dense", CASES[name])
    packed, file = shutil.copytree(dense, root / "packed"), FOLDER / f"{name}.safetensors"
    rest = {key: tensor for key, tensor in tensors.items() if key.removesuffix(".weight") not in drawn}
    save_file(load_file(file) | rest, packed / "model.safetensors", {"format": "pt"})
    settings = json.loads((dense / "config.json").read_text())
    settings["quantization_config"] = json.loads(safe_open(file, "pt").metadata()["quantization_config"])
    (packed / "config.json").write_text(json.dumps(settings))
    return packed, dense
