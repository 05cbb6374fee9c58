"""Against mlx-lm: we run what it converts, and it runs what we save."""

import json
import warnings
import zlib

import pytest
import torch

from fusewright import models, moe
from fusewright.models import architectures

EXACT = 1e-4  # fp32 on the same stored values
every_architecture = pytest.mark.parametrize("model_type", architectures.registry())


def mixed(path, module):
    """Another width and group for each module. Some stay dense, and some have null for a group or no mode."""
    draw = zlib.crc32(path.encode())
    if path.endswith("0.self_attn.o_proj"):
        return False
    if path.endswith("1.self_attn.o_proj"):
        return dict(bits=4, group_size=32, mode="mxfp4")
    groups = [size for size in (32, 64, 128) if module.weight.shape[-1] % size == 0]
    return dict(bits=(2, 3, 4, 5, 6, 8)[draw % 6], group_size=[*groups, None][draw // 6 % (len(groups) + 1)])


def packings(model):
    return {(m.packed.bits, m.packed.group_size, m.packed.mode) for m in model.modules() if hasattr(m, "packed")}


@pytest.fixture
def convert(mlx_lm, transformers, original, edited, monkeypatch, tmp_path):
    def run(model_type, **options):
        if model_type not in transformers.CONFIG_MAPPING:  # beside its config, a tokenizer needs the publisher's code
            tokenizer = mlx_lm.utils.load_tokenizer(original("llama"))
            monkeypatch.setattr(mlx_lm.utils, "load_tokenizer", lambda *given, **named: tokenizer)
        source = original(model_type)
        if architectures.get(model_type).mlx_prefix:  # mlx-lm takes it under the multimodal model's type
            source = edited(source, model_type=model_type.removesuffix("_text"))
        mlx_lm.convert(str(source), str(tmp_path / "mlx"), **{"quantize": True} | options)
        return tmp_path / "mlx"

    return run


@pytest.fixture
def agree(mlx_logits, logits, distance):
    def check(folder):
        model = models.load(folder, device="cpu", dtype=torch.float32)
        assert distance(logits(model), mlx_logits(folder)) < EXACT
        return model

    return check


@every_architecture
def test_what_mlx_lm_converted(model_type, convert, agree):
    model = agree(convert(model_type, quant_predicate=mixed))
    assert isinstance(model.get_input_embeddings(), moe.Embedding) and len(packings(model)) > 4


def test_mlx_lms_usual_conversion(model_type, convert, agree):
    assert (4, 64, "affine") in packings(agree(convert(model_type)))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", dict(q_mode="mxfp4")),
        ("mixtral", dict(quant_predicate="mixed_3_6", dtype="float16")),
        ("deepseek_v3", dict(q_group_size=128)),  # too wide for the keys' table and the experts' down
        ("deepseek_v3", dict(quantize=False)),
        ("qwen3_next", dict(quantize=False)),
    ],
)
def test_other_conversions(model_type, options, convert, agree):
    folder = convert(model_type, **options)
    agree(folder)
    assert models.load(folder, device="cpu").dtype == getattr(torch, options.get("dtype", "bfloat16"))


@pytest.mark.parametrize("mode", ["mxfp8", "nvfp4"])
def test_other_modes_raise_by_name(mode, convert):
    with pytest.raises(ValueError, match=rf"model.safetensors: model.embed_tokens.weight .*{mode}"):
        models.load(convert("llama", q_mode=mode))


def test_saving_a_conversion_gives_back_its_tensors(model_type, convert, tmp_path):
    from safetensors.torch import load_file

    folder = convert(model_type, quant_predicate=mixed)
    models.load(folder, device="cpu").save_pretrained(tmp_path / "saved")
    theirs, ours = (load_file(place / "model.safetensors") for place in (folder, tmp_path / "saved"))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].dtype == tensor.dtype and ours[name].tolist() == tensor.tolist(), name


@every_architecture
def test_mlx_lm_runs_what_we_quantised(model_type, make_checkpoint, agree, tmp_path):
    make_checkpoint(tmp_path / "dense", model_type)
    model = models.load(tmp_path / "dense", bits=3, widths={"down_proj": 6, "layers.0": 5, "o_proj": 16})
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    assert {3, 5, 6} <= {bits for bits, _, _ in packings(agree(tmp_path))}


@pytest.mark.parametrize("bits", [16, 4])
def test_mlx_lm_runs_the_mxfp4_experts_that_we_kept(bits, original, agree, tmp_path):
    assert (4, 32, "mxfp4") in packings(agree(models.quantize(original("gpt_oss"), tmp_path, bits=bits)))


@pytest.mark.parametrize("model_type", [name for name, each in architectures.registry().items() if not each.runs_as])
def test_mlx_lm_runs_a_model_whose_config_transformers_5_wrote(model_type, make_checkpoint, agree, tmp_path):
    """Such a config has other keys, such as for RoPE. Some models have no tied head in mlx-lm, or no plain RoPE."""
    plain = {} if "rope_parameters" in architectures.get(model_type).tiny else dict(rope_scaling=dict(type="default"))
    model = make_checkpoint(tmp_path / "new", model_type, tie_word_embeddings=True, **plain)
    model.config.save_pretrained(tmp_path / "new")
    assert "rope_parameters" in json.loads((tmp_path / "new/config.json").read_text())
    loaded = agree(models.quantize(tmp_path / "new", tmp_path / "out"))
    assert loaded.config.rope_parameters.get("full_attention", loaded.config.rope_parameters)["rope_theta"] == 500


YARN = dict(rope_type="yarn", factor=6.0, original_max_position_embeddings=40)
LONG_ROPE = dict(rope_type="longrope", original_max_position_embeddings=80)
LONG_ROPE |= dict.fromkeys(("short_factor", "long_factor"), [2.0] * 32)
LINEAR, PLAIN = dict(rope_type="linear", factor=4.0), dict(rope_type="default")
IRREGULAR = ["sliding_attention", "full_attention", "full_attention"]
GEMMA_ROPES = dict(full_attention=LINEAR | dict(rope_theta=500.0), sliding_attention=LINEAR | dict(rope_theta=50.0))


@pytest.fixture
def save_with(make_checkpoint, logits, distance, tmp_path):
    """Saves a model with these settings into `tmp_path`, which must be transformers' model here. Gives its logits."""

    def save(model_type, changes):
        stock = make_checkpoint(tmp_path / "source", model_type, **changes)
        stock = type(stock).from_pretrained(tmp_path / "source", config=stock.config, dtype=torch.float32)
        ours = logits(models.load(models.quantize(tmp_path / "source", tmp_path, bits=16), dtype=torch.float32))
        assert distance(ours, logits(stock)) < EXACT
        return ours

    return save


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("deepseek_v2", dict(rope_scaling=LINEAR), "rope_type"),
        ("minicpm3", dict(rope_scaling=LINEAR), "rope_type"),
        ("qwen3_moe", dict(rope_scaling=LINEAR), "rope_scaling"),
        ("deepseek_v3", dict(num_experts_per_tok=1), "norm_topk_prob"),
        ("glm4_moe_lite", dict(rms_norm_eps=0.02), "latent_norm_eps"),
        ("gemma3_text", dict(layer_types=IRREGULAR, num_hidden_layers=3), "layer_types"),
        ("gemma3_text", dict(rope_scaling=None, rope_parameters=GEMMA_ROPES), "rope_type"),
        ("llama", dict(rope_scaling=YARN | dict(mscale=0.5)), "attention_factor"),
        ("llama", dict(rope_scaling=YARN | dict(attention_factor=1.5)), "attention_factor"),
        ("llama", dict(rope_scaling=LONG_ROPE | dict(factor=9.0)), "attention_factor"),
        ("llama", dict(hidden_act="gelu"), "hidden_act"),
        ("llama", dict(is_causal=False), "is_causal"),
    ],
)
def test_mlx_lm_refuses_a_save_that_it_would_run_wrongly(
    model_type, changes, name, save_with, mlx_logits, distance, tmp_path
):
    with pytest.warns(UserWarning, match=f"mlx-lm ignores {name}=.*refuse"):
        ours = save_with(model_type, changes)
    with pytest.raises(ValueError, match=f"mlx-lm ignores this model's {name}"):
        mlx_logits(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | dict(model_file=None)))
    assert distance(ours, mlx_logits(tmp_path)) > 100 * EXACT


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("mistral", dict(sliding_window=4), "sliding_window"),
        ("gpt_oss", dict(rope_scaling=YARN | dict(truncate=False)), "truncate"),
        ("llama", dict(rope_scaling=LONG_ROPE | dict(short_factor=[1.0] * 32)), "short_factor"),
    ],
)
def test_mlx_lm_runs_a_published_form_as_it_runs_the_original(
    model_type, changes, name, save_with, mlx_logits, distance, tmp_path
):
    with pytest.warns(UserWarning, match=f"mlx-lm ignores {name}=.*differ"):
        ours = save_with(model_type, changes)
    assert distance(ours, theirs := mlx_logits(tmp_path)) > 10 * EXACT
    if model_type != "gpt_oss":  # whose dense experts mlx-lm does not read
        assert distance(theirs, mlx_logits(tmp_path / "source")) < EXACT


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v2", dict(rope_scaling=PLAIN, partial_rotary_factor=0.5)),
        ("minicpm3", dict(rope_scaling=PLAIN, partial_rotary_factor=0.5)),
        ("deepseek_v3", dict(rope_scaling=LINEAR)),
        ("llama", dict(rope_scaling=YARN | dict(mscale=1.3, mscale_all_dim=0.5))),
        ("llama", dict(rope_scaling=LONG_ROPE | dict(factor=4.0))),
    ],
)
def test_what_mlx_lm_honours_is_saved_without_complaint(model_type, changes, save_with, mlx_logits, distance, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlx-lm")
        assert distance(save_with(model_type, changes), mlx_logits(tmp_path)) < EXACT


def test_experts_that_were_packed_one_by_one(convert, edited, agree):
    """Early conversions of Mixtral did not stack them."""

    def unstack(tensors):
        for name in [name for name in tensors if "switch_mlp" in name]:
            block, _, projection, part = name.rsplit(".", 3)
            alias = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
            tensors |= {f"{block}.experts.{e}.{alias}.{part}": one for e, one in enumerate(tensors.pop(name))}

    assert isinstance(agree(edited(convert("mixtral"), unstack)).model.layers[0].mlp.switch_mlp, moe.Experts)
