"""min_p, the repetition penalty and the ways to stop, against transformers where it has them."""

import threading

import pytest
import torch

from fusewright import models
from fusewright.models.generation.sampling import Sampler, Sampling
from fusewright.models.generation.stream import Stream

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, some longer ones, and a special one."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(pieces, range(258), strict=True)), [("a", "b"), ("ab", "c")])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


@pytest.mark.parametrize(
    "options",
    [
        dict(min_p=0.3),
        dict(min_p=1),
        dict(min_p=0.2, temperature=0.5),
        dict(min_p=0.25, top_p=0.7),
        dict(min_p=0.6, top_p=0.95),
        dict(repetition_penalty=3.0, temperature=1),
        dict(repetition_penalty=0.5, temperature=1),
        dict(repetition_penalty=2.0, temperature=1.5, top_k=6, top_p=0.9, min_p=0.1),
    ],
)
def test_shares_are_those_of_transformers(device, options):
    logits, prompt, count = (
        torch.tensor([[2, 1.5, 1, 0.7, 0, -0.2, -1, -torch.inf]]),
        torch.tensor([0, 0, 5, 7]),
        20_000,
    )
    choose, many = Sampler(Sampling(**options), count, 1, device), logits.repeat(count, 1).to(device)
    choose.draw(1, 0)
    choose.read_prompts([prompt] * count, many)
    found = choose.parts(choose(many))[0].bincount(minlength=8).cpu() / count
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
        transformers.TemperatureLogitsWarper(float(options.get("temperature", 1))),
        transformers.TopKLogitsWarper(options.get("top_k", 8)),
        transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(options.get("min_p", 0.0)),
    ):
        logits = processor(prompt[None], logits)
    expected = logits[0].softmax(0)
    assert torch.equal(found == 0, expected == 0) and (found - expected).abs().max() < 0.015


def test_the_penalty_covers_each_requests_own_prompt_and_answer(tiny, prompts, own_logits):
    """Twice in one session, so that a graph that is kept must forget the first call's tokens."""
    model, session, penalise = (
        tiny("llama", bits=None),
        models.Session(),
        transformers.RepetitionPenaltyLogitsProcessor(4.0),
    )
    for some in prompts, prompts[::-1]:
        result = models.generate(model, some, max_new_tokens=24, repetition_penalty=4.0, session=session)
        assert result.graphed == (model.device.type == "cuda")
        for prompt, answer in zip(some, result.tokens, strict=True):
            logits = own_logits(model, text := torch.cat([prompt, torch.tensor(answer)])).cpu()
            for place in range(len(prompt), len(text)):
                scores = penalise(text[None, :place], logits[place - 1 : place])[0]
                assert scores.max() - scores[text[place]] < 0.02
    assert result.tokens != models.generate(model, some, max_new_tokens=24).tokens


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_penalty_hides_no_damaged_logit(device, value):
    choose, logits = (
        Sampler(Sampling(min_p=0.1, repetition_penalty=2), 2, 1, device),
        torch.randn(2, 9).to(device).half(),
    )
    logits[0, 3], logits[1, 3] = -60_000, value
    choose.draw(1, None)
    choose.read_prompts([torch.tensor([3])] * 2, logits)
    tokens, peaks = choose.parts(choose(logits).cpu())
    assert peaks.isfinite().tolist() == [True, False] and tokens[0] != 3 and 0 <= tokens[1] < 9


@pytest.mark.parametrize(
    ("text", "stops", "pieces", "rest"),
    [
        ("xabcy", ["bc"], ["x", "a"], None),
        ("xabcy", ["cy"], ["x", "ab", ""], None),
        ("xabcy", ["c", "xabc"], ["", ""], None),
        ("xxxy", ["xxy"], ["", "", "x", ""], None),
        ("xyx", ["xz"], ["", "xy", ""], "x"),
        ("é日", ["日"], ["", "é", "", "", ""], None),
        ("x<s>y", ["<s>", "xz"], ["", "x"], None),
        ("x<s>y", ["s"], ["x", "", "y"], ""),
    ],
)
def test_text_is_held_back_only_while_it_may_be_a_stop_string(tokenizer, text, stops, pieces, rest):
    stream = Stream(tokenizer, (), stops)
    assert [stream.add(token) for token in tokenizer.encode(text) if not stream.is_stopped] == pieces
    assert stream.is_stopped == (rest is None) and stream.finish() == (rest or "")
    assert stream.text == "".join(pieces) + (rest or "")


def test_a_stop_string_ends_only_its_request(tiny, prompts, tokenizer):
    model = tiny("llama", bits=None, vocab_size=94)  # printable ASCII
    prompts = [prompt % 94 for prompt in prompts]
    whole = models.generate(model, prompts, max_new_tokens=8, tokenizer=tokenizer)
    assert whole.texts == tokenizer.batch_decode(whole.tokens)
    stop = whole.texts[0][3:6]
    across = tokenizer.decode(prompts[1]) + whole.texts[1][0]  # the prompt is no part of the answer
    result = models.generate(model, prompts, max_new_tokens=8, tokenizer=tokenizer, stop_strings=[stop, across])
    end = whole.texts[0].index(stop)
    assert result.texts == [whole.texts[0][:end], *whole.texts[1:]]
    assert result.tokens == [whole.tokens[0][: end + 3], *whole.tokens[1:]]


def test_a_call_that_an_event_stops_keeps_its_cache(tiny, prompts):
    model, session, event, seen = tiny("llama", bits=None), models.Session(), threading.Event(), []

    def count(index, token):
        seen.append(token)
        if len(seen) == 5:
            event.set()

    (tokens,) = models.generate(model, prompts[0], on_token=count, stop_event=event, session=session).tokens
    text = [*prompts[0].tolist(), *tokens, 7]
    result = models.generate(model, text, max_new_tokens=4, session=session)
    assert len(tokens) == 5 and result.reused_tokens == len(text) - 2
    assert result.tokens == models.generate(model, text, max_new_tokens=4, session=False).tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(min_p=1.5), "min_p is 1.5"),
        (dict(repetition_penalty=0), "repetition_penalty is 0"),
        (dict(repetition_penalty=float("nan")), "repetition_penalty is nan"),
        (dict(stop_strings="x"), "stop_strings is given without tokenizer"),
        (dict(stop_strings=[""]), "a stop string is empty"),
        (dict(stop_strings=[2]), "stop_strings is"),
        (dict(tokenizer="name"), "tokenizer is a str"),
        (dict(stop_event=True), "stop_event is a bool"),
    ],
)
def test_bad_settings(tiny, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        models.generate(tiny("llama", bits=None, num_hidden_layers=1), [1], **options)
