import functools
import json
import runpy
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from fusewright import models
from fusewright.harness import accuracy
from fusewright.models.generation.decoders import make_decoder
from fusewright.models.generation.sampling import Sampler, Sampling


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2", "qwen3_next"])
def test_greedy_tokens_are_the_models(tiny, prompts, assert_greedy, device, name):
    model = tiny(name)
    result = models.generate(model, prompts, max_new_tokens=7)
    assert_greedy(model, result, 7)
    assert result.graphed == (device.type == "cuda") and result.obstacle is None
    assert result.prefill_seconds > 0 and result.step_seconds > 0


@pytest.mark.parametrize("count", [1, 2, 3])
def test_few_tokens_from_a_patched_model(tiny, prompts, assert_greedy, count):
    models.patch(model := tiny("deepseek_v2", bits=None))
    result = models.generate(model, prompts, max_new_tokens=count)
    assert result.obstacle is None
    assert_greedy(model, result, count)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_models_that_were_not_loaded_here(prompts, assert_greedy, device, name):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=96, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8)
    config = transformers.AutoConfig.for_model(name, **sizes, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if name == "mixtral" else None)
    result = models.generate(model.to(device).train(), prompts, max_new_tokens=4, stop_tokens=())
    assert model.training and not result.graphed
    assert_greedy(model.eval(), result, 4)


def test_a_hook_is_called_at_every_step(tiny, prompts):
    model, calls = tiny("llama", bits=None), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    assert "hook" in models.generate(model, prompts, max_new_tokens=5).obstacle and len(calls) == 5


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("part", ["self_attn", "input_layernorm"])
def test_a_replaced_forward_is_called(tiny, prompts, assert_greedy, monkeypatch, part, on_class):
    model = tiny("llama", bits=None)
    module = getattr(model.model.layers[0], part)
    stock = (type(module) if on_class else module).forward

    @functools.wraps(stock)
    def negated(*arguments, **named):
        out = stock(*arguments, **named)
        return -out if isinstance(out, torch.Tensor) else (-out[0], *out[1:])

    monkeypatch.setattr(type(module) if on_class else module, "forward", negated)
    result = models.generate(model, prompts, max_new_tokens=5)
    assert_greedy(model, result, 5)
    assert result.obstacle and not make_decoder(model, 1, 32, "native", True)[1]


def test_reordered_layers_keep_their_own_caches(tiny, prompts, assert_greedy):
    model = tiny("llama", bits=None)
    model.model.layers = model.model.layers[::-1]
    assert_greedy(model, models.generate(model, prompts, max_new_tokens=5), 5)


def test_a_config_that_asks_for_router_logits(tiny, prompts):
    model = tiny("qwen3_next", hidden_act="gelu")  # which runs its own forward
    expected = models.generate(model, prompts, max_new_tokens=4).tokens
    model.config.output_router_logits = True
    assert models.generate(model, prompts, max_new_tokens=4).tokens == expected


def test_a_config_that_asks_for_tuples(tiny, prompts):
    model = tiny("llama", bits=None)
    expected = models.generate(model, prompts, max_new_tokens=4).tokens
    model.config.return_dict = False
    assert models.generate(model, prompts, max_new_tokens=4).tokens == expected


def test_forms_of_prompts(tiny, prompts):
    model = tiny("llama", bits=None)

    def tokens(given, **options):
        return models.generate(model, given, max_new_tokens=3, **options).tokens

    expected = tokens(prompts)
    assert tokens([prompt.tolist() for prompt in prompts]) == expected
    for side in "left", "right":
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -100, side)
        assert tokens(ids, attention_mask=ids >= 0) == expected
    assert tokens(prompts[0]) == tokens(prompts[0].tolist()) == tokens(prompts[0][None].numpy())


@pytest.mark.parametrize("tensors", [None, "pt", "np"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_output(tiny, tensors, side):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate("_abcd")}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", padding_side=side)
    model, extras = tiny("llama", bits=None), dict(return_token_type_ids=True, return_offsets_mapping=True)
    expected = models.generate(model, [[1, 2, 3], [4]], max_new_tokens=3).tokens
    batch = tokenizer(["a b c", "d"], padding=True, return_tensors=tensors, **extras)
    assert models.generate(model, batch, max_new_tokens=3).tokens == expected
    assert models.generate(model, tokenizer("d", return_tensors=tensors), max_new_tokens=3).tokens == expected[1:]


def test_stopping_and_streaming(tiny, prompts):
    model, streamed = tiny("llama", bits=None), [[], [], []]
    whole = models.generate(model, prompts, max_new_tokens=12).tokens
    stops = model.generation_config.eos_token_id = [whole[0][2], whole[1][0], whole[2][5]]
    result = models.generate(model, prompts, on_token=lambda index, token: streamed[index].append(token))
    ends = [min(index for index, token in enumerate(tokens) if token in stops) for tokens in whole]
    assert result.tokens == streamed == [tokens[: end + 1] for tokens, end in zip(whole, ends, strict=True)]
    assert models.generate(model, prompts, max_new_tokens=12, stop_tokens=()).tokens == whole


def test_stop_tokens_come_from_both_configs(tiny, prompts):
    model = tiny("llama", bits=None)
    whole = models.generate(model, prompts[:2], max_new_tokens=4).tokens
    model.config.eos_token_id, model.generation_config.eos_token_id = whole[0][0], [whole[1][0]]
    assert whole[0][0] != whole[1][0]
    assert models.generate(model, prompts[:2], max_new_tokens=4).tokens == [whole[0][:1], whole[1][:1]]


@pytest.mark.parametrize("options", [{}, dict(temperature=0.7), dict(top_k=5, top_p=0.9)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_sampler_shows_logits_that_are_not_finite(device, options, value):
    choose, logits = Sampler(Sampling(**options), 3, 1, device), torch.randn(3, 5000).to(device, torch.bfloat16)
    choose.draw(1, None)
    logits[0, 7] = -torch.inf  # which only rules out a token
    logits[1, slice(None) if value < 0 else 4321] = value
    tokens, peaks = choose.parts(choose(logits).cpu())
    assert peaks.isfinite().tolist() == [True, False, True] and 0 <= tokens.min() <= tokens.max() < 5000


@pytest.mark.parametrize("good", [0, 3])
def test_logits_that_are_not_finite_raise(tiny, prompts, good):
    """The embedding of one token is damaged, so the fault comes in the prompt or in a later step."""
    model, streamed = tiny("llama", bits=None), []
    (whole,) = models.generate(model, prompts[0], max_new_tokens=8).tokens
    text = [*prompts[0].tolist(), *whole]
    assert text.index(damaged := text[len(prompts[0]) - 1 + good]) == len(prompts[0]) - 1 + good or not good
    model.model.embed_tokens.weight.data[damaged] = torch.nan
    with pytest.raises(FloatingPointError, match=f"new token {good + 1} of prompt 0 hold nan"):
        models.generate(model, prompts[0], max_new_tokens=8, on_token=lambda _, token: streamed.append(token))
    assert streamed == whole[:good]


def test_a_seed_repeats_with_or_without_a_graph(tiny, prompts):
    model = tiny("llama", bits=None)

    def tokens(**options):
        return models.generate(model, prompts, max_new_tokens=6, **dict(temperature=2.0, top_p=0.9) | options).tokens

    assert tokens(seed=1) == tokens(seed=1, graph=False) != tokens(seed=2)
    assert tokens(top_k=1) == tokens(temperature=0)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        (dict(temperature=1), [1, 4, 0, 2, 3]),
        (dict(temperature=0.5), [1, 16, 0, 4, 9]),
        (dict(temperature=1e-300), [0, 1, 0, 0, 0]),
        (dict(temperature=1, top_k=3), [0, 4, 0, 2, 3]),
        (dict(temperature=1, top_p=0.6), [0, 4, 0, 0, 3]),
        (dict(temperature=1, top_k=2, top_p=0.5), [0, 1, 0, 0, 0]),
        (dict(top_k=3), [0, 4, 0, 2, 3]),
        (dict(top_p=0.6), [0, 4, 0, 0, 3]),
        (dict(temperature=0, top_k=3), [0, 1, 0, 0, 0]),
        ({}, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_have_the_right_shares(device, options, shares):
    choose = Sampler(Sampling(**options), 10_000, 2, device)
    choose.draw(2, 0)
    logits = torch.tensor([1, 4, 0, 2, 3], device=device).log().repeat(10_000, 1)
    first, second = (choose.parts(choose(logits))[0].clone() for _ in range(2))
    found, expected = (
        torch.cat([first, second]).bincount(minlength=5).cpu() / 20_000,
        torch.tensor(shares) / sum(shares),
    )
    assert torch.equal(found == 0, expected == 0) and (found - expected).abs().max() < 0.015
    assert torch.equal(first, second) == (max(expected) == 1)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("text", {}, "prompts is a str"),
        (["text"], {}, "other than integers"),
        ([], {}, r"prompts\[0\] is empty"),
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([1.5], {}, "has dtype"),
        ([96], {}, "holds 96; accepted: 0 to 95"),
        ([[[1]]], {}, "has shape"),
        ([1, 2], dict(attention_mask=[1]), "attention_mask has rows"),
        (dict(ids=[1]), {}, "accepted: a tokenizer's output, with input_ids"),
        (dict(input_ids=[1], pixel_values=[0.5]), {}, "also has pixel_values"),
        (dict(input_ids=[1], token_type_ids=[1]), {}, "also has token_type_ids"),
        (dict(input_ids=[1], attention_mask=[1]), dict(attention_mask=[1]), "given twice"),
        ([1], dict(session=True), "session is a bool"),
        ([1], dict(max_new_tokens=0), "max_new_tokens is 0"),
        ([1], dict(max_new_tokens=10**12), "up to 512, the model's context"),
        ([1], dict(temperature=float("nan")), "temperature is nan"),
        ([1], dict(top_p=0), "top_p is 0"),
        ([1], dict(top_k=0), "top_k is 0"),
        ([1], dict(stop_tokens=["."]), "a stop token is a str"),
        ([1], dict(cache="int4"), "cache is 'int4'"),
        ([1], dict(cache="fp8"), "it has no MLA"),
        ([1], dict(on_token=[]), "on_token is a list"),
    ],
)
def test_bad_input(tiny, given, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.generate(tiny("llama", bits=None, num_hidden_layers=1), given, **options)


def test_a_model_must_be_causal(tiny):
    for model in "a name", tiny("llama", bits=None).model:
        with pytest.raises(TypeError, match="accepted: a causal language model"):
            models.generate(model, [1])


def test_the_benchmark(tmp_path):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "generation.py"))
    script["main"].__globals__.update(NEW_TOKENS=dict(ours=3, stock=3), SKIPPED=1, PROFILED_STEPS=1)
    options = f"--small --profile --row v2-lite-batch --json {tmp_path / 'out'} --table {tmp_path / 'table'}".split()
    assert CliRunner().invoke(script["app"], options, catch_exceptions=False).exit_code == 0
    row = json.loads((tmp_path / "out").read_text())["rows"]["v2-lite-batch"]
    assert row["ours"]["logit_gap"] < row["ours"]["logit_gap_to_another_history"] / 4
    (shown,) = json.loads((tmp_path / "table").read_text())["tables"][0]["rows"]
    assert 0 < shown["Read floor, ms"] < shown["Step, ms"] == row["ours"]["milliseconds"]
    assert row["ours"]["kernels"] and row["ours"]["milliseconds"] > 0 and row["stock"]["milliseconds"] > 0


def test_the_benchmark_of_prefill(tmp_path):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "prefill.py"))
    script["main"](["llama-8b"], None, True, tmp_path / "out")
    (prompt,), (turn,) = (table["rows"] for table in json.loads((tmp_path / "out").read_text())["tables"])
    assert prompt["First token, ms"] > 0 and turn["With a session, ms"] > 0


def test_the_benchmarks_check_leaves_the_model_as_it_was(device):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "generation.py"))
    row = script["Row"](script["V2_LITE"] | script["SMALL"], 1, 16)
    model, ids = script["packed_model"](row, device), torch.arange(16, device=device)[None]
    assert script["examine"](model, row, ids, False)["experts_read_in_a_layer"] == 6
    assert models.generate(model, ids, max_new_tokens=1).obstacle is None


def test_the_benchmarks_layers_share_what_is_compiled(device):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "generation.py"))
    row = script["Row"](script["QWEN3_30B"] | script["SMALL"], 1, 16)
    with torch._dynamo.config.patch(error_on_recompile=True):
        figures = script["graphed"](row, torch.arange(16, device=device)[None], "compiled-layers")
    assert figures["logit_gap"] <= accuracy.CHAIN and figures["steps"] > 0
