"""Patched attention against the stock model, in fp32 on the reference backend."""

import copy
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusewright import models

transformers = pytest.importorskip("transformers")
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "gpt2"]
LENGTHS = [9, 1, 7]
TOKENS = torch.randint(3, 96, (2, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
PADDING = torch.tensor([[0] * 4 + [1] * 13, [1] * 6 + [0] + [1] * 8 + [0] * 2])
REAL = PADDING.bool()
PACKINGS = {
    "positions": dict(use_cache=False),
    "with a cache": dict(use_cache=True),
    "all-ones mask": dict(attention_mask=torch.ones_like(TOKENS)),
}


def same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def apart(model):
    return torch.cat([model(document).logits for document in TOKENS.split(LENGTHS, 1)], 1)


def gradients(model, logits):
    return torch.autograd.grad(logits.sin().mean(), list(model.parameters()))


@pytest.mark.parametrize("name", [*DECODERS, "llama4_text", "modernbert", "qwen2_moe"])
def test_padded_and_plain_batches(tiny, served, name):
    model = tiny(name)
    plain, padded = model(TOKENS).logits, model(TOKENS, attention_mask=PADDING).logits[REAL]
    report = models.patch(model)
    assert len(report.changed) == 2 and not report.left
    with served(4):
        same(model(TOKENS).logits, plain)
        found = model(TOKENS, attention_mask=PADDING).logits[REAL]
    same(found, padded)
    same(gradients(model, found), gradients(model, padded))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", DECODERS)
def test_packed_documents_give_what_they_give_apart(tiny, served, name, packing):
    model = tiny(name)
    expected = apart(model)
    models.patch(model)
    with served(2):
        same(model(TOKENS, position_ids=POSITIONS, **PACKINGS[packing]).logits, expected)
    with served(0, backend=None):  # the stock kernel gets the documents too
        same(model(TOKENS, position_ids=POSITIONS, **PACKINGS[packing]).logits, expected)


@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_documents_from_offsets(tiny, served, name):
    model = tiny(name, "sdpa")
    expected = apart(model)
    models.patch(model)
    offsets = torch.tensor([0, *LENGTHS, *LENGTHS]).cumsum(0).int()
    for calls, backend in (2, "reference"), (0, None):
        with served(calls, backend=backend):  # RoPE needs no restart of positions
            same(model(TOKENS, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits, expected)
    with pytest.raises(ValueError, match="steps of cu_seq_lens_q"):
        model(TOKENS, cu_seq_lens_q=offsets.flip(0))


def test_padding_among_documents_starts_none(tiny, served):
    model = tiny("llama", "sdpa")
    expected = apart(model)[0]
    real = torch.tensor([[0, 0] + [1] * 4 + [0] + [1] * 13 + [0]]).bool()
    tokens, positions = (torch.zeros_like(real).long().masked_scatter(real, each) for each in (TOKENS[0], POSITIONS))
    models.patch(model)
    with served(2):
        same(model(tokens, real, positions).logits[real], expected)


def test_positions_that_skip_ahead_stay_one_document(tiny, served):
    model, inputs = tiny("llama"), dict(attention_mask=PADDING, position_ids=torch.arange(17)[None] ** 2)
    expected = model(TOKENS, **inputs).logits[REAL]
    models.patch(model)
    with served(2):
        same(model(TOKENS, **inputs).logits[REAL], expected)


@pytest.mark.parametrize("name, masks", [("llama", 1), ("gemma2", 2)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_share_one_mask_for_each_pattern(tiny, served, name, masks, reentrant):
    model = tiny(name, num_hidden_layers=4).train()
    expected = gradients(model, apart(model))
    models.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with served(4, masks):
        loss = model(TOKENS, position_ids=POSITIONS).logits.sin().mean()
    with served(8, 0, backend=None):
        loss.backward()
    same([parameter.grad for parameter in model.parameters()], expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True}, {"cache_implementation": "static"}, {"prefill_chunk_size": 6}],
    ids=lambda options: next(iter(options), "greedy"),
)
@pytest.mark.parametrize("name, implementation", [("llama", "sdpa"), ("gpt_oss", "eager"), ("deepseek_v3", "sdpa")])
def test_generation_from_left_padding(tiny, served, name, implementation, options):
    model = tiny(name, implementation)

    def generate():
        torch.manual_seed(1)
        return model.generate(TOKENS[:, :12], attention_mask=PADDING[:, :12], max_new_tokens=4, **options)

    expected = generate()
    models.patch(model)
    with served(4 if "prefill_chunk_size" in options else 2):  # only the prefill
        assert torch.equal(generate(), expected)


def test_sdpa_does_not_drop_a_soft_cap_in_the_calls_that_it_would_serve(tiny):
    model = tiny("gemma2")
    expected = model(TOKENS).logits
    model.config._attn_implementation = "sdpa"  # as transformers 5.17 does by default
    models.patch(model)
    same(model(TOKENS).logits, expected)
    models.unpatch(model)
    assert model.config._attn_implementation == "sdpa"


def test_a_dense_mask_keeps_the_stock_kernel(tiny, served):
    model, mask = tiny("llama", "sdpa"), (torch.rand(2, 1, 17, 17) < 0.5) | torch.eye(17).bool()
    expected = model(TOKENS, attention_mask=mask).logits
    models.patch(model)
    with served(0):
        assert torch.equal(model(TOKENS, attention_mask=mask).logits, expected)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda batch, head, query, key: key % 3 == 0},
        {"block_sequence_ids": torch.tensor([[-1] * 5 + [0] * 4 + [-1] * 8] * 2)},
    ],
    ids=["function", "blocks"],
)
def test_overlays_get_the_stock_mask(tiny, served, overlay):
    model = tiny("llama", "sdpa")
    arguments = model.config, torch.zeros(2, 17, 1), PADDING, None
    expected = transformers.masking_utils.create_causal_mask(*arguments, **overlay)
    models.patch(model)
    with served(0):
        assert torch.equal(transformers.masking_utils.create_causal_mask(*arguments, **overlay), expected)


def test_code_that_reads_the_mask_sees_the_stock_one(tiny, served):
    model = tiny("llama")

    def hide_a_key(layer, positional, named):
        mask = named["attention_mask"]
        changed = torch.minimum(mask, mask[..., :1].new_zeros(17).index_fill(0, torch.tensor(5), -1e9)) + 0 * mask
        return positional, {**named, "attention_mask": changed.to(mask.dtype)}

    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    expected = model(TOKENS).logits
    models.patch(model)
    with served(1):
        same(model(TOKENS).logits, expected)


def test_dropout_and_attention_weights_keep_the_stock_kernel(tiny, served):
    model = tiny("llama", attention_dropout=0.5).train()

    def run():
        torch.manual_seed(1)
        dropped = model.train()(TOKENS, attention_mask=PADDING).logits
        return dropped, *model.eval()(TOKENS, output_attentions=True).attentions

    expected = run()
    models.patch(model)
    with served(0, masks=0):
        torch.testing.assert_close(run(), expected, atol=0, rtol=0)
    model.config.attention_dropout = 0.0  # now only the layers know of it
    with served(0, masks=1):
        torch.testing.assert_close(run(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name, sizes, tokens, dtype, padded, reason",
    [
        ("llama", {}, 128, torch.bfloat16, True, None),
        ("llama", {}, 128, "autocast", True, None),
        ("deepseek_v3", {}, 128, torch.bfloat16, False, None),
        ("llama", {}, 128, torch.bfloat16, False, "it needs no mask here"),
        ("llama", {}, 127, torch.bfloat16, True, "fewer than 128 queries"),
        ("llama", {}, 128, torch.float32, True, "not in bf16 or fp16"),
        ("llama", {"head_dim": 12}, 128, torch.bfloat16, True, "not a multiple of 8"),
    ],
)
def test_which_calls_a_gpu_would_serve(tiny, served, monkeypatch, caplog, name, sizes, tokens, dtype, padded, reason):
    monkeypatch.setattr("fusewright.models.patching.devices.has_kernels", lambda device: True)
    model = tiny(name, "sdpa", **sizes).to(torch.float32 if dtype == "autocast" else dtype)
    models.patch(model)
    with caplog.at_level(logging.DEBUG, "fusewright.models"), torch.autocast("cpu", enabled=dtype == "autocast"):
        with served(0 if reason else 2, backend=None):
            model(torch.ones(1, tokens).long(), attention_mask=torch.arange(tokens)[None] >= padded)
    assert reason in caplog.text if reason else not caplog.text


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_whole_model_compiles_as_one_graph(tiny, served, checkpointed):
    model = tiny("mistral", "sdpa", num_hidden_layers=1).train()
    expected = apart(model)
    inputs = dict(position_ids=POSITIONS, attention_mask=torch.ones_like(TOKENS), use_cache=False)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            compiled(TOKENS, **inputs)
        except torch._dynamo.exc.Unsupported:
            pytest.skip("the stock model does not compile with checkpointing")
    torch.compiler.reset()
    models.patch(model)
    with served(1):
        same(compiled(TOKENS, **inputs).logits, expected)
    if not checkpointed:
        with ThreadPoolExecutor() as pool:  # the stock kernel, on a thread where no patched model has run yet
            same(pool.submit(compiled, TOKENS, **inputs).result().logits, expected)


def test_nothing_saved_names_our_implementation(tiny, tmp_path):
    model = tiny("llama", "sdpa")
    expected, names = model(TOKENS).logits, list(model.state_dict())
    models.patch(model)
    model.save_pretrained(tmp_path)
    assert list(model.state_dict()) == names
    assert not any("fusewright" in file.read_text() for file in tmp_path.glob("*.json"))
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_unpatched_apart(tiny, served, clone):
    model = tiny("llama", "sdpa")
    expected = apart(model)
    models.patch(model)
    twin = clone(model)
    models.unpatch(model)
    with served(2):
        same(twin(TOKENS, position_ids=POSITIONS).logits, expected)
        model(TOKENS)
    models.unpatch(twin)
    assert twin.config._attn_implementation == "sdpa"
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in twin.modules())


def test_a_later_choice_of_implementation_stays(tiny):
    model = tiny("llama", "sdpa")
    models.patch(model)
    model.set_attn_implementation("eager")
    models.unpatch(model)
    assert model.config._attn_implementation == "eager"


def test_a_failed_call_leaves_no_documents_behind(tiny):
    model = tiny("llama", "sdpa")
    expected = model(TOKENS).logits
    models.patch(model)
    with pytest.raises(IndexError):
        model(TOKENS + 96, position_ids=POSITIONS)
    assert torch.equal(model(TOKENS).logits, expected)


def test_adapters_train_on_packed_documents(tiny, served):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("llama", "sdpa"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    expected = apart(model)
    assert len(models.patch(model).changed) == 2
    with served(2):
        same(model(TOKENS, position_ids=POSITIONS).logits, expected)


@pytest.mark.parametrize(
    "name, change, reason",
    [
        ("bloom", lambda model: model, "computes attention itself"),
        ("doge", lambda model: model, "change a dense mask"),
        ("llama", lambda model: model.model.layers, "patch the whole model"),
        ("llama", lambda model: setattr(model.config, "_attn_implementation", "flash_attention_2"), "it runs flash"),
        ("llama", lambda model: setattr(model.config, "output_attentions", True), "asks for attention weights"),
    ],
)
def test_layers_are_left_with_a_reason(tiny, name, change, reason):
    model = tiny(name)
    report = models.patch(change(model) or model)
    assert not report.changed and len(report.left) == 2 and all(reason in each for each in report.left.values())
    assert "fusewright" not in model.config._attn_implementation
