"""AWQ, GPTQ and compressed-tensors checkpoints, as those tools' own code packed them."""

import functools
import json

import pytest
import torch
from support import integers
from support.integers import CASES

from fusewright import models
from fusewright.models.checkpoints import reading

UP = "model.layers.0.mlp.up_proj"
GPTQ, AWQ = dict(quant_method="gptq", bits=4, group_size=128), dict(quant_method="awq", bits=4, group_size=128)


def compressed(weights=None, **outer):
    groups = dict(group_0=dict(weights=dict(num_bits=4, strategy="group", group_size=128) | (weights or {})))
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=groups) | outer


def load(folder, **options):
    return models.load(folder, **dict(device="cpu", progress=False) | options)


def packed_weights(model):
    return {name: module.packed for name, module in model.named_modules() if hasattr(module, "packed")}


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def written(transformers, tmp_path_factory):
    """The folders of a case, and of a dense checkpoint with its values."""
    return functools.cache(lambda name: integers.write(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", CASES)
def test_every_value_is_exact_and_stays_so_in_a_save(written, name, tmp_path, logits, distance):
    (folder, dense), case = written(name), CASES[name]
    model, expected = load(folder), load(dense, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    for each in model, load(tmp_path):
        weights = packed_weights(each)
        assert each.dtype == case.dtype and len(weights) == 7 + case.head
        for path, weight in weights.items():
            assert torch.equal(weight.dequantize(), expected.get_submodule(path).weight), path
            assert weight.bits == (path.endswith("down_proj") and case.down_bits or case.bits)
            assert weight.factors.dtype == (case.dtype if case.symmetric else torch.float32) or not case.group_size
    assert distance(logits(load(folder, dtype=torch.float32)), logits(expected)) < 1e-4


@pytest.mark.parametrize("name", ["awq", "autogptq", "gptq-experts", "compressed-int8", "compressed-zeros"])
def test_the_fused_step_runs_them_in_their_own_dtype(written, name, logits, distance, device):
    folder, dense = written(name)
    model, expected = load(folder, device=device), load(dense, dtype=torch.float32)
    assert distance(logits(model), logits(expected)) < 3e-2
    result = models.generate(model, [5, 17, 3], max_new_tokens=6, stop_tokens=())
    assert result.obstacle is None
    with torch.no_grad():
        scores = expected(torch.tensor([[5, 17, 3, *result.tokens[0]]])).logits[0, 2:-1]
    assert (scores.amax(1) - scores[range(6), result.tokens[0]]).max() < 0.05 * scores.std()


@pytest.mark.parametrize("name", ["awq-experts", "compressed-int8"])
def test_quantize_converts_one_for_mlx_lm(written, name, tmp_path, logits, mlx_logits, distance):
    folder, dense = written(name)
    out = models.quantize(folder, tmp_path, bits=CASES[name].bits, device="cpu", progress=False)
    assert distance(mlx_logits(out), logits(load(dense, dtype=torch.float32))) < 1e-4


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v3", "gemma3"])
def test_delta_nets_latents_and_towers(original, model_type, edited, logits, distance, tmp_path):
    """Every projection at 8 bits, where packing is a view, with scales that lose nothing of the dense copy."""

    def rounded(tensors, packed):
        for name in [name for name in tensors if name.endswith("_proj.weight") and tensors[name].shape[1] % 32 == 0]:
            codes = (tensors.pop(name).float() * 256).round().clamp(-128, 127)
            words, scales = (codes + 128).to(torch.uint8).view(torch.int32), torch.full((len(codes), 1), 1 / 256)
            tensors |= {f"{name}_packed": words, f"{name}_scale": scales} if packed else {name: codes / 256}

    dense = edited(original(model_type), functools.partial(rounded, packed=False)).rename(tmp_path / "dense")
    scheme = compressed(dict(num_bits=8, strategy="channel", group_size=None))
    folder = edited(original(model_type), functools.partial(rounded, packed=True), quantization_config=scheme)
    model, expected = (load(each, dtype=torch.float32) for each in (folder, dense))
    assert packed_weights(model) and distance(logits(model), logits(expected)) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved", dtype=torch.float32)), logits(model))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (GPTQ | dict(desc_act=True), "desc_act is true: this act-order"),
        (GPTQ | dict(dynamic={"+:.*o_proj": dict(desc_act=True)}), "desc_act is true"),
        (GPTQ | dict(group_size=16), "group_size is 16; accepted: a multiple of 32"),
        (GPTQ | dict(bits=5), "bits is 5"),
        (GPTQ | dict(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (GPTQ | dict(is_marlin_format=True), "format is 'marlin'"),
        (GPTQ | dict(format="gptq_p"), "format is 'gptq_p'"),
        (GPTQ | dict(pack_dtype="int16"), "pack_dtype is 'int16'"),
        (GPTQ | dict(rotation="hadamard"), "rotation is 'hadamard'"),
        (GPTQ | dict(dynamic=["o_proj"]), "dynamic is"),
        (AWQ | dict(version="GEMV"), "version is 'gemv'"),
        (AWQ | dict(backend="llm-awq"), "backend is 'llm-awq'"),
        (AWQ | dict(bits=8), "bits is 8"),
        (compressed(dict(actorder="group")), "actorder is 'group': this act-order"),
        (compressed(dict(actorder=True)), "actorder is True"),
        (compressed(dict(type="float"), format="nvfp4-pack-quantized"), "type is 'float'"),
        (compressed(dict(strategy="block")), "strategy is 'block'"),
        (compressed(dict(num_bits=7)), "num_bits is 7"),
        (compressed(format="marlin-24"), "format is 'marlin-24'"),
        (compressed(sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config is 'sparse-24-bitmask'"),
        (compressed(transform_config=dict(config_groups=dict(u={}))), "transform_config is set"),
        (compressed(config_groups={}), "quantises no weights"),
        (compressed(config_groups=None), "config_groups is None"),
    ],
)
def test_a_form_that_does_not_fit_is_refused_from_the_config(original, edited, scheme, message):
    folder = edited(original("llama"), quantization_config=scheme)
    (folder / "model.safetensors").unlink()
    for attempt in load, lambda folder: reading.vet(folder, None, None):
        with pytest.raises(ValueError, match=f"config.json: .*{message}"):
            attempt(folder)


@pytest.mark.parametrize("static", [dict(static_groups=True), dict(meta=dict(static_groups=True))])
def test_act_order_with_static_groups_fits(written, edited, static, logits):
    folder, _ = written("autogptq")
    same = edited(folder, quantization_config=scheme_of(folder) | dict(desc_act=True) | static)
    assert torch.equal(logits(load(same)), logits(load(folder)))


def test_experts_under_the_names_that_gptqmodel_saves(written, edited, logits):
    """With transformers 5 it keeps the model's own names, which are not those that Mixtral was published with."""

    def rename(tensors):
        for old, new in dict(block_sparse_moe="mlp", w1="gate_proj", w3="up_proj", w2="down_proj").items():
            tensors |= {name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name}

    folder, _ = written("gptq-experts")
    assert torch.equal(logits(load(edited(folder, rename))), logits(load(folder)))


def test_the_older_name_of_compressed_tensors_config(written, edited, logits):
    folder, _ = written("compressed-int8")
    older = load(edited(folder, quantization_config=None, compression_config=scheme_of(folder)))
    assert torch.equal(logits(older), logits(load(folder))) and not hasattr(older.config, "compression_config")


def changing(part, change):
    return lambda tensors: tensors.update({f"{UP}.{part}": change(tensors[f"{UP}.{part}"])})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-3-bit", changing("g_idx", lambda order: order.flip(0)), "g_idx is an act-order permutation"),
        ("awq", changing("scales", lambda scales: scales / 0), "scales holds a value that is NaN or infinite"),
        ("awq", changing("qweight", lambda words: words[1:]), r"qweight has shape \[63, 20\]; accepted: \[64, 20\]"),
        ("awq", changing("qzeros", lambda words: words[1:]), "qzeros has shape"),
        ("autogptq", changing("bias", lambda bias: bias + 1), "bias has no place"),
        ("autogptq", lambda tensors: tensors.pop(f"{UP}.qzeros"), "qzeros is missing"),
        ("autogptq", lambda tensors: tensors.update({f"{UP}.weight": torch.ones(256, 64)}), "up_proj"),
        ("compressed-zeros", lambda tensors: tensors.pop(f"{UP}.weight_zero_point"), "weight_zero_point is missing"),
        ("compressed-int8", changing("weight_scale", lambda scales: scales.repeat(1, 2)), "scale has 2 groups"),
    ],
)
def test_a_faulty_tensor_is_named(written, edited, name, change, message):
    with pytest.raises(ValueError, match=message):
        load(edited(written(name)[0], change))


def test_a_config_that_names_the_wrong_version_of_gptq_is_caught(written, edited):
    folder, _ = written("gptq-experts")
    with pytest.raises(ValueError, match="qzeros holds other zero points than 8.*'gptq_v2', is wrong"):
        load(edited(folder, quantization_config=scheme_of(folder) | dict(checkpoint_format="gptq_v2")))


@pytest.mark.parametrize("name", ["awq", "compressed-experts"])
def test_they_are_not_quantised_again(written, name):
    folder, _ = written(name)
    assert packed_weights(load(folder, bits=4)).keys() == packed_weights(load(folder)).keys()
    with pytest.raises(ValueError, match="already quantised, to 4 bits"):
        load(folder, bits=3)
