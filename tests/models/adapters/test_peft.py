"""The real PEFT on packed models. The oracle is the same adapter on transformers' model with dequantised weights."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import VOCABULARY, stock_model, tiny_settings, write_tiny

import fusewright
from fusewright import models, moe
from fusewright.models.adapters.loading import load_adapter

IDS = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))
ALL = dict(target_modules="all-linear")
LAYER = "base_model.model.model.layers.1"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(peft, model, **settings):
    """With B drawn too, as after training."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.normal_(std=0.02)
    return model.eval()


def gap(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS.to(model.device)).logits


def gradients(model, ids=IDS):
    torch.manual_seed(1)
    model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("llama", {}),
        ("llama", ALL | dict(lora_dropout=0.3, use_rslora=True, rank_pattern={"up_proj": 2})),
        ("llama", ALL | dict(use_dora=True)),
        ("llama", dict(target_modules=["embed_tokens", "lm_head"], modules_to_save=["norm"])),
        ("qwen2", ALL),
        ("qwen2", dict(lora_bias=True)),
        ("gemma3_text", dict(target_modules=["embed_tokens", "o_proj"])),
    ],
    ids=["default", "dropout", "dora", "ends", "biased", "lora_bias", "scaled_embedding"],
)
def test_training_matches_the_dequantised_model(peft, load, dequantized, model_type, settings):
    packed = load(model_type)
    stock, packed = adapted(peft, dequantized(packed), **settings), adapted(peft, packed, **settings)
    found, expected = gradients(packed), gradients(stock)
    assert found.keys() == expected.keys() and found
    assert max(gap(found[name], expected[name]) for name in found) < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_train_a_bf16_model(peft, load, dequantized, autocast):
    expected = gradients(adapted(peft, dequantized(load()), **ALL))
    model = adapted(peft, load(dtype=torch.bfloat16), **ALL)
    model.load_state_dict(adapted(peft, load(), **ALL).state_dict())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = gradients(model)
    assert model.dtype == torch.bfloat16 and {each.dtype for each in found.values()} == {torch.float32}
    assert gap(*(torch.cat([each.flatten() for each in both.values()]) for both in (found, expected))) < 5e-2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(peft, load, reentrant):
    expected, model = gradients(adapted(peft, load(), **ALL)), adapted(peft, load(), **ALL)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fusewright.trace() as calls:
        found = gradients(model)
    assert all(torch.equal(found[name], expected[name]) for name in expected)
    if not reentrant:  # a layer has 7 products, and its last is not recomputed; the first q, k and v need no gradient
        layers = model.config.num_hidden_layers
        assert 2 + layers * 20 - 3 <= sum(call.operator == "moe.linear" for call in calls) <= 2 + layers * 20


def test_the_recipe_for_bitsandbytes_works_too(peft, load):
    model = adapted(peft, peft.prepare_model_for_kbit_training(load(dtype=torch.bfloat16)), **ALL)
    assert all(each.isfinite().all() and each.any() for each in gradients(model).values())


def test_adapters_move_between_packed_and_dense_models(peft, load, dequantized, tmp_path):
    model = adapted(peft, load(), **ALL)
    model.save_pretrained(tmp_path / "peft")
    assert all(".lora_" in name for name in load_file(tmp_path / "peft/adapter_model.safetensors"))
    assert gap(logits(load()), expected := logits(model)) > 1e-2
    assert gap(logits(peft.PeftModel.from_pretrained(dequantized(load()), tmp_path / "peft")), expected) < 1e-5
    assert torch.equal(logits(peft.PeftModel.from_pretrained(load(), tmp_path / "peft")), expected)

    (inside := load()).load_adapter(str(tmp_path / "peft"))
    inside.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(inside), expected)
    assert torch.equal(logits(load_adapter(load(), tmp_path / "again")), expected)


def test_adapters_move_between_a_multimodal_model_and_its_language_model(peft, tmp_path):
    def ours():
        return models.load(tmp_path / "base", dtype=torch.float32, device="cpu", bits=8, group_size=32)

    stock = write_tiny(tmp_path / "base", "gemma3").float()
    model = adapted(peft, copy.deepcopy(stock), target_modules=["q_proj", "v_proj"])
    model.save_pretrained(tmp_path / "theirs")
    assert any("vision_tower" in name for name in load_file(tmp_path / "theirs/adapter_model.safetensors"))
    found = peft.PeftModel.from_pretrained(ours(), tmp_path / "theirs")
    assert gap(logits(found), expected := logits(model)) < gap(logits(ours()), expected) / 3
    assert torch.equal(logits(load_adapter(ours(), tmp_path / "theirs")), logits(found))

    found.save_pretrained(tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(stock, tmp_path / "ours", key_mapping={"^model": "model.language_model"})
    assert torch.equal(logits(back), expected)
    with pytest.raises(ValueError, match="multimodal"):
        found.load_adapter(tmp_path / "theirs", "second")


def test_an_adapter_on_the_head_moves_without_the_heads_weight(peft, load, dequantized, tmp_path):
    model = adapted(peft, load(tie_word_embeddings=False), target_modules=["lm_head"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    stock = peft.PeftModel.from_pretrained(dequantized(load(tie_word_embeddings=False)), tmp_path)
    assert gap(logits(stock), logits(model)) < 1e-5


def test_all_linear_leaves_out_a_models_own_router(peft, load):
    names = [name for name, _ in adapted(peft, load("gemma4_text"), **ALL).named_modules() if "lora_A" in name]
    assert names and not any("router" in name for name in names)


def test_saving_an_adapter_converts_no_layer(peft, load, tmp_path, monkeypatch):
    """A copy of the packed weights would double the memory that training takes."""
    model, converted, to_mlx = adapted(peft, load("qwen3_moe"), **ALL), [], moe.PackedWeight.to_mlx
    monkeypatch.setattr(moe.PackedWeight, "to_mlx", lambda self: converted.append(self) or to_mlx(self))
    model.save_pretrained(tmp_path)
    assert {each.shape[-2] for each in converted if each.device.type != "meta"} == {VOCABULARY}
    state = pickle.loads(pickle.dumps({name: each for name, each in model.state_dict().items() if "scales" in name}))
    name = "model.layers.1.mlp.switch_mlp.up_proj.scales"
    assert torch.equal(state[f"base_model.model.{name}"], load("qwen3_moe").state_dict()[name])


def test_accelerate_saves_and_restores_the_whole_state(peft, load, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    expected = logits(model := accelerator.prepare(adapted(peft, load(), **ALL)))
    accelerator.save_state(tmp_path)
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data.zero_()
    layer.base_layer.codes.zero_()
    accelerator.load_state(tmp_path)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("model_type, settings", [("llama", dict(use_dora=True)), ("qwen2", {})], ids=["dora", "tied"])
def test_merging_gives_a_packed_checkpoint(peft, load, tmp_path, model_type, settings):
    model = adapted(peft, load(model_type, tie_word_embeddings=not settings), **ALL, **settings)
    expected = logits(model)
    with model.disable_adapter():
        base = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)

    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    again = models.load(tmp_path, device="cpu", dtype=torch.float32)
    assert torch.equal(logits(again), logits(merged)) and again.config.tie_word_embeddings == (not settings)
    assert again.model.layers[0].mlp.up_proj.packed.bits == 8 and again.lm_head.packed.bits == 4
    assert gap(logits(again), expected) < gap(base, expected) / 5


def test_merging_keeps_changes_below_a_step_of_8_bits(peft, load):
    layer = adapted(peft, load()).base_model.model.model.layers[0].self_attn.q_proj
    layer.scale_layer(1 / 16)
    before, change = layer.base_layer.packed.dequantize(), layer.get_delta_weight("default").detach()
    layer.merge()
    kept = ((layer.base_layer.packed.dequantize() - before) * change).sum() / change.square().sum()
    assert change.std() < before.std() / 250 and kept == pytest.approx(1, abs=0.15)


def test_a_broken_adapter_is_not_merged(peft, load):
    model = adapted(peft, load())
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    base, layer.lora_A.default.weight.data[0, 0] = layer.base_layer, torch.nan
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    assert layer.base_layer is base and not layer.merged


def test_a_merge_that_is_refused_keeps_the_whole_adapter(peft, load):
    model = adapted(peft, load(tie_word_embeddings=True), target_modules=["q_proj", "lm_head"])
    names, expected = model.state_dict().keys(), logits(model)
    with pytest.raises(TypeError, match="lm_head cannot be merged"):
        model.merge_and_unload()
    assert model.state_dict().keys() == names and torch.equal(logits(model), expected)


def test_other_methods_train_but_do_not_merge(peft, load, dequantized):
    config = peft.IA3Config(task_type="CAUSAL_LM")
    stock, packed = (peft.get_peft_model(each, copy.deepcopy(config)) for each in (dequantized(load()), load()))
    found, expected = gradients(packed), gradients(stock)
    assert max(gap(found[name], expected[name]) for name in expected) < 1e-4
    with pytest.raises(TypeError, match="packed weight cannot be changed"):
        packed.merge_and_unload()


@pytest.mark.parametrize(
    "settings, error, message",
    [
        (dict(modules_to_save=["lm_head"]), ValueError, "widths="),
        (dict(modules_to_save=["embed_tokens"]), ValueError, "widths="),
        (dict(modules_to_save=["mlp"]), ValueError, "widths="),
        (dict(trainable_token_indices=[3]), ValueError, "widths="),
        (dict(bias="all"), ValueError, "bias is frozen"),
        (dict(init_lora_weights="pissa"), TypeError, "packed weight cannot be changed"),
    ],
)
def test_what_would_train_or_change_packed_weights_is_refused(peft, load, settings, error, message):
    with pytest.raises(error, match=message):
        adapted(peft, load("qwen2"), **settings)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_next", "deepseek_v2", "granitemoe", "gpt_oss"])
def test_all_linear_trains_saves_and_generates_with_the_fused_step(peft, load, tmp_path, model_type):
    model = adapted(peft, load(model_type, torch.bfloat16), **ALL)
    bare = [name for name, each in model.named_modules() if type(each) is moe.Linear and "base_layer" not in name]
    assert {name.rpartition(".")[2] for name in bare} <= {"lm_head", "gate"}
    assert all(each.isfinite().all() and each.any() for each in gradients(model).values())
    model.eval().save_pretrained(tmp_path)
    assert not json.loads((tmp_path / "adapter_config.json").read_text())["target_parameters"]
    assert torch.equal(logits(load_adapter(load(model_type, torch.bfloat16), tmp_path)), logits(model))
    assert models.generate(model, IDS, max_new_tokens=2).obstacle is None


def test_names_that_experts_share_reach_the_other_layers(peft, load, tmp_path):
    with pytest.warns(UserWarning, match="routed experts stay frozen"):
        model = adapted(peft, load("deepseek_v2"), target_modules=["o_proj", "up_proj"], layers_to_transform=[1])
    names = {name.partition(".lora_")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    assert names == {f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.shared_experts.up_proj"}
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "second")
    expected = logits(model)
    model.set_adapter("second")
    assert torch.equal(logits(model), expected)
    stock = peft.PeftModel.from_pretrained(stock_model(tiny_settings("deepseek_v2")), tmp_path)
    assert {
        name.partition(".lora_")[0] for name, each in stock.named_parameters() if ".lora_B" in name and each.any()
    } == names
    with pytest.raises(ValueError, match="routed experts"):
        adapted(peft, load("qwen3_moe"), target_modules=["switch_mlp.up_proj"])


def test_an_adapter_for_other_layers_is_refused(peft, load, tmp_path):
    adapted(peft, stock_model(tiny_settings("qwen3_moe")), **ALL).save_pretrained(tmp_path)
    for attach in peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(str(folder)), load_adapter:
        with pytest.raises(ValueError, match="routed experts"):
            attach(load("qwen3_moe"), tmp_path)
    model = adapted(peft, load("qwen3_moe"), **ALL)  # as transformers 4 had them, each expert was a module
    with pytest.raises(ValueError, match="routed experts"):
        peft.set_peft_model_state_dict(model, {f"{LAYER}.mlp.experts.0.down_proj.lora_A.weight": torch.ones(4, 8)})
    adapted(peft, load(num_hidden_layers=3)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no place for .*layers.2"):
        load_adapter(load(), tmp_path)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe", "gemma3_text"])
def test_num_parameters_counts_packed_weights(peft, load, model_type):
    packed, stock = load(model_type), stock_model(tiny_settings(model_type))
    assert packed.num_parameters() == stock.num_parameters()
    assert packed.num_parameters(exclude_embeddings=True) == stock.num_parameters(exclude_embeddings=True)
    trainable = (model := adapted(peft, packed, **ALL)).get_nb_trainable_parameters()[0]
    assert model.num_parameters(only_trainable=True) == trainable == model.num_parameters() - stock.num_parameters()


@pytest.mark.gpu
def test_training_on_a_gpu_matches_the_cpu(peft, load):
    """With enough tokens for cuBLAS, and with the fused norms."""
    ids = torch.randint(3, VOCABULARY, (32, 128), generator=torch.Generator().manual_seed(0))
    exact, model = adapted(peft, load(), **ALL), adapted(peft, load(dtype=torch.bfloat16, device="cuda"), **ALL)
    model.load_state_dict({name: each for name, each in exact.state_dict().items() if "lora_" in name}, strict=False)
    found, expected = gradients(model, ids.cuda()), gradients(exact, ids)
    assert gap(*(torch.cat([each.flatten().cpu() for each in both.values()]) for both in (found, expected))) < 5e-2


def test_copies_keep_their_adapter(peft, load):
    model = adapted(peft, load(), **ALL)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_an_adapter_on_a_packed_head_and_embedding_leaves_their_weights_out(peft, load, tmp_path):
    model = adapted(peft, load(tie_word_embeddings=False), target_modules=["embed_tokens", "lm_head", "q_proj"])
    model.save_pretrained(tmp_path)
    assert all("lora_" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    again = peft.PeftModel.from_pretrained(load(tie_word_embeddings=False), tmp_path)
    assert torch.equal(logits(again), logits(model))
    assert "lm_head.scales" in again.unload().state_dict()
