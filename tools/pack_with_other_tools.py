"""Makes tests/support/packed_by_tools with the packing code of AutoAWQ, AutoGPTQ, GPTQModel and compressed-tensors.

    pip install gptqmodel==7.7.0 compressed-tensors==0.20.0
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
    PYTHONPATH=tests python tools/pack_with_other_tools.py

Each tool packs known values, and its own unpacking must give them back.
"""

import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from support.integers import CASES, FOLDER, write_dense
from torch import nn


def without_models(package):
    """Skips the package's `__init__.py`, which imports models that need transformers 4."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def linear(drawn):
    layer = nn.Linear(*drawn.values.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(drawn.values)
    return layer


def check(unpacked, drawn):
    """The tools round each product to 16 bits."""
    torch.testing.assert_close(unpacked.float(), drawn.values, rtol=2**-7, atol=0)


def named(path, module):
    return {f"{path}.{name}": tensor.clone() for name, tensor in module.state_dict().items()}


def autoawq(case, matrices):
    without_models("awq")
    without_models("awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = {}
    for path, drawn in matrices.items():
        factors = dict(scales=drawn.scales.T.float().contiguous(), zeros=drawn.zeros.T)
        module = WQLinear_GEMM.from_linear(linear(drawn), case.bits, case.group_size, **factors)
        check(dequantize_gemm(module.qweight, module.qzeros, module.scales, case.bits, case.group_size).T, drawn)
        tensors |= named(path, module)
    return tensors, AwqConfig(q_group_size=case.group_size, w_bit=case.bits).to_transformers_dict()


def auto_gptq(case, matrices):
    """With a bias for every layer, as in the many checkpoints that its earlier releases wrote."""
    without_models("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from transformers import GPTQConfig

    tensors = {}
    for path, drawn in matrices.items():
        rows, columns = drawn.values.shape
        module = QuantLinear(drawn.bits, case.group_size, columns, rows, bias=True)
        module.pack(linear(drawn), drawn.scales.float(), drawn.zeros.float(), module.g_idx)
        check(module(torch.eye(columns)).T, drawn)
        tensors |= named(path, module.half())
    config = GPTQConfig(case.bits, group_size=case.group_size, sym=case.symmetric, desc_act=case.group_size == -1)
    return tensors, config.to_dict()


def gptqmodel(case, matrices):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dynamic = {r"+:.*\.down_proj": dict(bits=case.down_bits)} if case.down_bits else None
    shared = dict(group_size=case.group_size, sym=case.symmetric, desc_act=False)
    config = QuantizeConfig(
        bits=case.bits, format=case.form, lm_head=case.head, dynamic=dynamic, offload_to_disk=False, **shared
    )
    tensors = {}
    for path, drawn in matrices.items():
        rows, columns = drawn.values.shape
        module = TorchLinear(bits=drawn.bits, in_features=columns, out_features=rows, register_buffers=True, **shared)
        module.pack_original(linear(drawn), drawn.scales.float(), drawn.zeros.float(), module.g_idx)
        module.post_init()
        check(module.dequantize_weight().T[:rows, :columns], drawn)
        if case.form == "gptq":
            convert_gptq_v2_to_v1_format_module(module, config)
        tensors |= named(path, module)
    return tensors, config.to_dict()


def compressed_tensors(case, matrices):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = nn.Module()
    for path, drawn in matrices.items():
        *parents, leaf = path.split(".")
        owner = model
        for name in parents:
            owner = owner._modules.setdefault(name, nn.Module())
        owner.add_module(leaf, linear(drawn))
    strategy = {None: "tensor", -1: "channel"}.get(case.group_size, "group")
    weights = dict(num_bits=case.bits, symmetric=case.symmetric, strategy=strategy)
    weights |= dict(group_size=case.group_size, actorder="weight") if strategy == "group" else {}
    groups = dict(group_0=dict(targets=["Linear"], weights=weights))
    if case.form == "int-quantized":
        groups["group_0"]["input_activations"] = dict(num_bits=8, strategy="tensor")
    if case.down_bits:
        groups["group_1"] = dict(targets=["re:.*down_proj"], weights=weights | dict(num_bits=case.down_bits))
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for path, drawn in matrices.items():
        layer = model.get_submodule(path)
        layer.weight_scale.data = drawn.scales.view_as(layer.weight_scale)
        layer.weight_zero_point.copy_((drawn.zeros - 2 ** (drawn.bits - 1)).view_as(layer.weight_zero_point))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.5)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    assert config["format"] == case.form
    compressor.decompress_model(model)
    for path, drawn in matrices.items():
        check(model.get_submodule(path).weight, drawn)
    return tensors, config


def main():
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            _, matrices = write_dense(Path(folder), case)
        pack = dict(autoawq=autoawq, auto_gptq=auto_gptq, gptqmodel=gptqmodel, compressed_tensors=compressed_tensors)
        tensors, config = pack[case.tool.replace("-", "_")](case, matrices)
        tool = f"{case.tool} {importlib.metadata.version(case.tool)}"
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, FOLDER / f"{name}.safetensors", dict(tool=tool, quantization_config=json.dumps(config)))
        print(name, "by", tool)


if __name__ == "__main__":
    main()
