"""Multimodal checkpoints, MXFP4 and FP8 as they are published, and settings that an architecture does not honour."""

import json

import pytest
import torch
from support.checkpoints import stock_model, tiny_settings, write_published

from fusewright import models, moe
from fusewright.models import architectures, layers
from fusewright.models.checkpoints import published
from fusewright.models.checkpoints.reading import Checkpoint
from fusewright.models.generation.decoders import make_decoder

CPU = torch.device("cpu")


def exact(folder, **options):
    return models.load(folder, device="cpu", dtype=torch.float32, **options)


def formats(model):
    return {name: (m.packed.bits, m.packed.mode) for name, m in model.named_modules() if hasattr(m, "packed")}


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_vl_moe"])
def test_experts_in_the_publishers_layout(model_type, transformers, logits, distance, tmp_path):
    stock = write_published(tmp_path, model_type).float()
    assert distance(logits(exact(tmp_path)), logits(stock)) < 1e-4


def test_bits_quantise_what_mxfp4_left_dense(original, tmp_path):
    plain, packed = exact(original("gpt_oss")), exact(models.quantize(original("gpt_oss"), tmp_path, bits=8))
    assert set(formats(plain).values()) == {(4, "mxfp4")} and len(formats(plain)) == 6
    assert formats(plain).items() < formats(packed).items() and formats(packed)["lm_head"] == (8, "affine")
    assert isinstance(packed.model.layers[0].mlp.switch_mlp, moe.Experts)
    assert torch.equal(*(m.state_dict()["model.layers.1.mlp.switch_mlp.up_proj.scales"] for m in (plain, packed)))
    with pytest.raises(ValueError, match="'up_proj' matches no matrix that can be packed"):
        exact(original("gpt_oss"), bits=4, widths={"up_proj": 8})


def test_mxfp4_blocks_of_another_shape_are_refused(original, edited):
    name = "model.layers.1.mlp.experts.down_proj_blocks"
    folder = edited(original("gpt_oss"), lambda tensors: tensors.update({name: tensors[name].flatten(-2)}))
    with pytest.raises(ValueError, match=rf"{name} has shape \[8, 128, 32\]; accepted: \[8, 128, 2, 16\]"):
        exact(folder)


def test_an_mxfp4_scale_that_is_nan_is_refused(original, edited):
    name = "model.layers.1.mlp.experts.gate_up_proj_scales"
    folder = edited(original("gpt_oss"), lambda tensors: tensors[name][3, 5].fill_(255))
    with pytest.raises(ValueError, match=f"{name} holds a value that is NaN"):
        exact(folder)


@pytest.mark.parametrize(
    ("model_type", "block"),
    [("minimax_m2", (128, 128)), ("kimi_k2", (128, 128)), ("qwen3_vl_moe", (48, 80)), ("mistral3", None)],
)
def test_fp8_by_blocks_or_with_one_scale(model_type, block, original, edited, logits):
    from safetensors.torch import save_file

    dense, generator = {}, torch.Generator().manual_seed(0)

    def to_fp8(tensors):
        dense.update(tensors)
        for name in [name for name in tensors if ".layers." in name and "vision" not in name]:
            if tensors[name].dim() < 2 or name.endswith(".gate.weight"):
                continue
            *outer, rows, columns = tensors[name].shape
            height, width = block or (rows, columns)
            scales = torch.rand(*outer, -(-rows // height), -(-columns // width), generator=generator) / 100 + 0.002
            spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales if block else scales.view(())
            tensors |= {} if block else {name.replace(".weight", ".activation_scale"): torch.tensor(0.5)}
            dense[name] = tensors[name].float() * spread

    scheme = dict(quant_method="fp8", weight_block_size=block)
    folder = edited(original(model_type), to_fp8, quantization_config=scheme)
    with pytest.raises(ValueError, match="is in FP8; give bits"):
        exact(folder)
    ours = [logits(exact(folder, bits=bits)) for bits in (4, 16)]
    save_file(dense, folder / "model.safetensors")
    assert all(map(torch.equal, ours, [logits(exact(folder, bits=bits)) for bits in (4, 16)]))


def test_towers_are_skipped_aloud_and_the_text_model_is_saved(original, caplog, tmp_path):
    settings = json.loads((models.quantize(original("gemma3"), tmp_path) / "config.json").read_text())
    assert "is multimodal" in caplog.text and "skipped: multi_modal_projector, vision_tower" in caplog.text
    assert (settings["model_type"], settings["architectures"]) == ("gemma3_text", ["Gemma3ForCausalLM"])
    caplog.clear()
    exact(tmp_path)
    assert not caplog.text


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_vl_moe", "gpt_oss"])
def test_the_commands_take_them(model_type, original, tmp_path):
    from typer.testing import CliRunner

    from fusewright.cli import app

    source, options = str(original(model_type)), ["-p", "w5 w6", "-n", "3"]
    commands = ["generate", source, "--bits", "4", *options], ["quantize", source, str(tmp_path)]
    direct, _, saved = results = [
        CliRunner().invoke(app, [*command, "--device", "cpu"])
        for command in (*commands, ["generate", str(tmp_path), *options])
    ]
    assert [result.exit_code for result in results] == [0, 0, 0], [result.output for result in results]
    assert direct.stdout == saved.stdout and "w" in saved.stdout


@pytest.mark.filterwarnings("always:mlx-lm ignores")
def test_the_command_warns_in_one_line(original, edited, tmp_path):
    from typer.testing import CliRunner

    from fusewright.cli import app

    result = CliRunner().invoke(app, ["quantize", str(edited(original("llama"), hidden_act="gelu")), str(tmp_path)])
    assert result.exit_code == 0
    assert "Warning: mlx-lm ignores hidden_act='gelu', so this save is marked for it to refuse" in result.stderr
    assert "UserWarning" not in result.stderr


def test_a_tensor_of_no_known_tower_is_refused(original, edited):
    folder = edited(original("gemma3"), lambda tensors: tensors.update({"audio_tower.weight": torch.ones(2)}))
    with pytest.raises(ValueError, match="audio_tower.weight has no place"):
        exact(folder)


def test_the_outer_config_names_the_tokens_that_end_a_text(original, edited):
    folder = edited(original("gemma3"), eos_token_id=[2, 7])
    assert exact(folder).config.eos_token_id == [2, 7]


def test_a_gemma_3_that_was_converted_to_fp16_runs_in_bf16(original, tmp_path):
    folder = models.quantize(original("gemma3_text"), tmp_path, dtype=torch.float16)
    assert [models.load(folder, dtype=dtype).dtype for dtype in (None, torch.float16)] == [
        torch.bfloat16,
        torch.float16,
    ]


def test_a_scaled_embedding_follows_a_cast(original, logits, tmp_path):
    folder = models.quantize(original("gemma4_text"), tmp_path)
    model = models.load(folder, device="cpu")
    assert formats(model)["model.layers.0.router.proj"] == (8, "affine")
    assert torch.equal(logits(model.to(torch.float32)), logits(exact(folder)))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt_oss", dict(swiglu_limit=5.0), "swiglu_limit is 5"),
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping is 50"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention is True"),
        ("gemma4_text", dict(use_bidirectional_attention="all"), "use_bidirectional_attention is 'all'"),
        ("gemma4_text", dict(hidden_activation="relu"), "hidden_activation is 'relu'"),
        ("gemma4_text", dict(rope_parameters=dict(full_attention=dict(rope_type="su"))), "rope_parameters is 'su'"),
        ("gemma4_text", dict(top_k_experts=9), "top_k_experts is 9; accepted: 1 to num_experts, 8"),
        ("gemma3_text", dict(sliding_window_pattern=0), "sliding_window_pattern is 0"),
        ("ministral3", dict(rope_parameters=dict(rope_type="default", rope_theta=5.0)), "lack llama_4_scaling_beta"),
        ("glm4_moe_lite", dict(mlp_layer_types=["dense", "dense", "moe"]), "mlp_layer_types is 'moe'"),
        ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers is .1.; accepted: an entry for each layer"),
        ("minimax_m2", dict(partial_rotary_factor=2.0), "partial_rotary_factor. is 2.0; accepted: 0 to 1"),
        ("minimax_m2", dict(scoring_func="softmax"), "scoring_func is 'softmax'"),
        ("minimax", dict(architectures=["MiniMaxForCausalLM"]), "architectures is .'MiniMaxForCausalLM"),
        ("phi3", dict(rope_traditional=True), "rope_traditional is True"),
        ("kimi_k2", dict(moe_layer_freq=2), "moe_layer_freq is 2"),
        ("gemma3", dict(text_config=None), "text_config is None"),
        ("mistral3", dict(text_config=dict(model_type="mistral4")), "text_config is 'mistral4'; accepted: mistral,"),
        ("qwen3_vl", dict(text_config=dict(num_hidden_layers=0)), "num_hidden_layers is 0"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(model_type, settings, message, original, edited):
    with pytest.raises(ValueError, match=f"edited/config.json: .*{message}"):
        exact(edited(original(model_type), **settings))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("granite", dict(sliding_window=4), "sliding window"),
        ("granite", dict(attention_chunk_size=4), "attention_chunk_size"),
        ("mixtral", dict(layer_types=["sliding_attention", "full_attention"], sliding_window=4), "layer_types"),
    ],
)
def test_a_model_with_such_a_setting_runs_its_own_forward(model_type, settings, reason, transformers):
    model = stock_model(tiny_settings(model_type, **settings))
    with pytest.raises(layers.Unsupported, match=reason):
        architectures.find(model_type).decoder(model)
    assert make_decoder(model, 1, 32, "native", False)[2] is not None


def test_a_window_that_no_text_reaches_is_no_obstacle(transformers):
    model = stock_model(tiny_settings("llama", sliding_window=320, max_position_embeddings=320))
    assert make_decoder(model, 1, 32, "native", False)[2] is None


@pytest.mark.parametrize(("model_type", "kind"), [("minicpm3", "longrope"), ("phi3", "su")])
def test_long_rope_as_it_was_first_published(model_type, kind, original, edited, logits):
    rope = {name: value for name, value in tiny_settings(model_type)["rope_scaling"].items() if name != "factor"}
    folder = edited(original(model_type), rope_scaling=rope | dict(type=kind))
    assert torch.equal(logits(exact(folder)), logits(exact(original(model_type))))


@pytest.mark.parametrize("length", [12, 90], ids=["short factors", "long factors"])
@torch.no_grad()
def test_long_rope_takes_the_factors_that_transformers_does(length, transformers, distance):
    rope = dict(type="longrope", short_factor=[1.0] * 24, long_factor=[4.0] * 24)
    model = stock_model(tiny_settings("phi3", rope_scaling=rope), torch.float32)
    ids = torch.randint(96, (length,), generator=torch.Generator().manual_seed(0))
    decoder = make_decoder(model, 1, length, "native", False)[0]
    decoder.prefill([ids[:-1]])
    assert distance(decoder.step(ids[-1:]), model(ids[None]).logits[:, -1]) < 1e-4


@pytest.mark.parametrize("rope", [{}, dict(rope_parameters=dict(rope_type="default", rope_theta=500.0))])
def test_minimax_turns_only_its_rotary_dim(rope, original, edited, logits):
    folder = edited(original("minimax_m2"), **rope)
    settings = json.loads((folder / "config.json").read_text())
    del settings["partial_rotary_factor"]
    (folder / "config.json").write_text(json.dumps(settings))
    assert 2 * len((model := exact(folder)).model.rotary_emb.inv_freq) == settings["rotary_dim"] == 32
    assert torch.equal(logits(model), logits(exact(original("minimax_m2"))))


def test_the_older_key_for_the_type_of_a_rope_is_honoured(original, edited, logits):
    folder = edited(original("gemma3_text"), rope_scaling=dict(type="linear", factor=8.0))
    assert torch.equal(logits(exact(folder)), logits(exact(original("gemma3_text"))))


@pytest.mark.parametrize("model_type", ["minimax_m2", "granitemoe", "gpt_oss", "glm4_moe_lite", "qwen3_next"])
def test_weights_under_their_published_names(model_type, original, distance, tmp_path):
    from safetensors.torch import load_file

    theirs = load_file(original(model_type) / "model.safetensors")
    theirs = {name: tensor for name, tensor in theirs.items() if ".experts." not in name and "put_linear" not in name}
    checkpoint = Checkpoint(models.quantize(original(model_type), tmp_path, bits=8), None, torch.float32, CPU)
    ours = {weight.name: weight for weight in published.weights(checkpoint) if weight.slot.experts is None}
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        dense = read if isinstance(read := weight.read(), torch.Tensor) else read.arranged().dequantize()
        assert dense.shape == weight.shape and distance(dense.flatten(), theirs[name].float().flatten()) < 0.03, name
