"""A session saves work, and never changes an answer."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch

from fusewright import models
from fusewright.harness import accuracy
from fusewright.models.generation import api, decoders, fingerprint, replay
from fusewright.models.generation.fused import FusedDecoder


@pytest.fixture
def ask(device):
    """Generates with the session, and checks that a call without one gives the same tokens."""

    def call(model, prompts, session, **options):
        options = dict(max_new_tokens=4, stop_tokens=()) | options
        result = models.generate(model, prompts, session=session, **options)
        assert result.tokens == models.generate(model, prompts, session=False, **options).tokens
        return result

    return call


@pytest.fixture
def text():
    return torch.randint(1, 96, (20,), generator=torch.Generator().manual_seed(2)).tolist()


@pytest.fixture
def model(tiny):
    return tiny("llama", bits=None)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2", "gemma4_text"])
def test_a_turn_prefills_only_its_new_tokens(tiny, ask, prompts, monkeypatch, name):
    model, session, counts = tiny(name, bits=None), models.Session(), []
    texts = [prompt.tolist() for prompt in prompts]
    first = ask(model, texts, session)
    texts = [text + answer + [5, 6] for text, answer in zip(texts, first.tokens, strict=True)]
    table = FusedDecoder._table

    def counted(self, prompts, spans, count):
        counts.append(sum(span.end - span.start for span in spans))
        return table(self, prompts, spans, count)

    monkeypatch.setattr(FusedDecoder, "_table", counted)
    second = ask(model, texts, session)
    assert (first.reused_tokens, second.reused_tokens) == (0, sum(map(len, texts)) - 9)
    assert counts == [9, sum(map(len, texts))]


def test_an_edited_or_repeated_text_keeps_its_start(model, ask, text):
    session = models.Session()
    ask(model, text, session)
    assert ask(model, text, session).reused_tokens == 19
    assert ask(model, [*text[:7], 0, *text[8:]], session).reused_tokens == 7
    assert ask(model, [0, *text], session).reused_tokens == 0


def test_a_ring_is_not_rewound_past_what_it_holds(tiny, ask):
    model, session, text = tiny("gemma3_text", bits=None), models.Session(), torch.randint(1, 96, (400,))
    ask(model, text, session)
    assert ask(model, text[:330], session).reused_tokens == 329
    assert ask(model, text[:260], session).reused_tokens == 0  # near enough to 330, but 400 overwrote its window


def test_sampling_may_change_between_turns(model, ask, text):
    session = models.Session()
    for options in dict(temperature=2.0, seed=1), dict(temperature=2.0, seed=2), dict(top_k=9, seed=1), {}:
        result = ask(model, text, session, max_new_tokens=6, **options)
    assert result.reused_tokens == 19


def test_a_call_that_does_not_fit_starts_again(model, ask, text):
    session, longer = models.Session(max_tokens=256), text + [5] * 232
    ask(model, text, session)
    assert ask(model, longer, session).reused_tokens >= 20
    assert ask(model, longer, session, max_new_tokens=5).reused_tokens == 0
    assert ask(model, [text, text], session).reused_tokens == 0


def _in_inference_mode(model):
    with torch.inference_mode():
        model.model.layers[0].self_attn.k_proj.weight.data.neg_()


def _swap_rows(model):
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    weight.copy_(weight.flip(0))


CHANGES = {
    "inference mode": _in_inference_mode,
    "rows swapped": _swap_rows,
    "one value": lambda model: model.model.layers[1].mlp.up_proj.weight.data[3, 5].add_(0.01),
    "new memory": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.clone()),
    "transposed": lambda model: setattr(w := model.model.layers[0].mlp.up_proj.weight, "data", w.data.T),
    "RoPE": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda module, given, out: -out),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the dtype": lambda model: model.bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reuses_nothing(model, ask, text, change):
    ask(model, text, session := models.Session())
    CHANGES[change](model)
    assert ask(model, text, session).reused_tokens == 0


def test_packed_weights_that_are_loaded_in_place(tiny, ask, text):
    ask(model := tiny("qwen3_moe"), text, session := models.Session())
    model.load_state_dict(tiny("qwen3_moe").state_dict())
    assert ask(model, text, session).reused_tokens == 0
    assert ask(model, text, session).reused_tokens == 19


def test_weights_that_change_during_a_call(model, ask, text):
    session = models.Session()
    models.generate(model, text, max_new_tokens=1, session=session, on_token=lambda *_: _swap_rows(model))
    assert ask(model, text, session).reused_tokens == 0


def test_a_module_of_another_library_is_never_trusted(model, ask, text):
    class Scaled(torch.nn.Sequential):
        factor = 1.0

        def forward(self, x):
            return super().forward(x) * Scaled.factor

    attention = model.model.layers[0].self_attn
    attention.v_proj = Scaled(attention.v_proj)
    ask(model, text, session := models.Session())
    Scaled.factor = -1.0
    result = ask(model, text, session)
    assert result.obstacle is None and result.reused_tokens == 0


@pytest.mark.parametrize("use_kernel", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_checksums_see_every_byte(device, use_kernel):
    sizes = 0, 5, 8 * fingerprint.BUCKETS * 2 + 5, 2 * fingerprint.PIECE_BYTES + 4 * fingerprint.BLOCK_WORDS + 3
    tensors = [torch.randint(0, 256, (size,), dtype=torch.uint8, device=device) for size in sizes]
    memory = fingerprint.Memory(tensors, tensors[0].device, use_kernel, lambda _: None)
    before = memory.checksums()
    for tensor in tensors[1:]:
        for place in 0, 3, len(tensor) // 2, -5, -4, -1:
            tensor[place] ^= 128
            assert not torch.equal(memory.checksums(), before)
            tensor[place] ^= 128
    assert torch.equal(memory.checksums(), before)
    words = tensors[-1][: 8 * fingerprint.BLOCK_WORDS].view(torch.int32)
    for shift in 1, fingerprint.BLOCK_WORDS:
        words.copy_(words.roll(shift))
        assert not torch.equal(memory.checksums(), before)
        words.copy_(words.roll(-shift))


def test_an_interrupt_empties_the_session(model, ask, text):
    def interrupt(index, token):
        raise KeyboardInterrupt

    ask(model, text, session := models.Session())
    with pytest.raises(KeyboardInterrupt):
        models.generate(model, text[::-1], session=session, on_token=interrupt)
    assert ask(model, text, session).reused_tokens == 0


def test_another_thread_gets_a_cache_of_its_own(model, ask, text):
    session, results = models.Session(), []

    def meanwhile(index, token):
        thread = threading.Thread(target=lambda: results.append(ask(model, [*text[:9], 0, 0], session)))
        if not results:
            thread.start()
            thread.join()

    expected = ask(model, text, session).tokens
    outer = models.generate(model, text, max_new_tokens=4, session=session, on_token=meanwhile)
    assert (outer.tokens, outer.reused_tokens, results[0].reused_tokens) == (expected, 19, 0)
    assert ask(model, text, session).reused_tokens == 19


@pytest.mark.parametrize("how", ["clear", "with", "drop", "no session"])
def test_the_cache_is_freed_at_once(model, text, monkeypatch, how):
    caches, prefill = [], FusedDecoder.prefill

    def watched(self, *arguments):
        logits = prefill(self, *arguments)
        caches.append(weakref.ref(self.decoder.blocks[0].mixer._cache[0]))
        return logits

    monkeypatch.setattr(FusedDecoder, "prefill", watched)
    sessions = [False if how == "no session" else models.Session()]
    gc.disable()
    try:
        result = models.generate(model, text, max_new_tokens=4, session=sessions[0])
        assert (caches[0]() is None) == (how == "no session")
        if how == "with":
            with sessions[0]:
                pass
        else:
            (sessions[0] if how == "clear" else sessions).clear()
        assert caches[0]() is None and result.tokens
    finally:
        gc.enable()


def test_a_copy_starts_empty(model, ask, text):
    ask(model, text, session := models.Session())
    assert ask(model, text, copy.deepcopy(session)).reused_tokens == 0


@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3"])
def test_a_short_prefill_is_replayed(tiny, own_logits, device, monkeypatch, name):
    """The graph is captured on padding, between the two parts of the texts."""
    monkeypatch.setattr(decoders, "has_kernels", lambda device: True)
    if device.type == "cpu":
        monkeypatch.setattr(replay, "Replayed", lambda step, device: step)
    model, texts = tiny(name, bits=None), [torch.randint(1, 96, (length,)) for length in (230, 12)]
    decoder = decoders.make_decoder(model, 2, 256, "native", True)[0]
    with torch.no_grad():
        decoder.prefill([texts[0][:200], texts[1][:3]])
        decoder.capture_short_prefill()
        ours = decoder.prefill(texts, [200, 3])
    theirs = torch.stack([own_logits(model, text)[-1] for text in texts])
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() <= accuracy.CHAIN


@pytest.mark.gpu
@pytest.mark.parametrize("session", [None, models.Session()])
def test_a_later_turn_captures_nothing(tiny, text, monkeypatch, session):
    model = tiny("qwen3_moe")
    text += models.generate(model, text, max_new_tokens=4, session=session).tokens[0] + [5]
    expected = models.generate(copy.deepcopy(model), text, max_new_tokens=9).tokens
    monkeypatch.delattr(torch.cuda, "graph")
    result = models.generate(model, text, max_new_tokens=9, session=session)
    assert result.graphed and result.reused_tokens == 23 and result.tokens == expected


@pytest.fixture
def caches(device, monkeypatch):
    """A weak reference to the cache of each prefill. A CPU stands in for a GPU, whose models keep their own session."""
    if device.type == "cpu":
        monkeypatch.setattr(api.devices, "has_kernels", lambda device: True)
        monkeypatch.setattr(decoders, "has_kernels", lambda device: True)
        monkeypatch.setattr(replay, "Replayed", lambda step, device: step)
    found, prefill = [], FusedDecoder.prefill

    def watched(self, *arguments):
        logits = prefill(self, *arguments)
        cache = self.decoder.blocks[0].mixer._cache
        found.append(weakref.ref(cache[0] if isinstance(cache, tuple) else cache.data))
        return logits

    monkeypatch.setattr(FusedDecoder, "prefill", watched)
    gc.disable()
    yield found
    gc.enable()


def answer(model, prompts, **options):
    return models.generate(model, prompts, **dict(max_new_tokens=4, stop_tokens=()) | options)


def test_a_model_reuses_tokens_only_to_continue_a_conversation(model, text, caches):
    first = answer(model, text)
    assert (again := answer(model, text)).reused_tokens == 0 and again.tokens == first.tokens
    text += first.tokens[0] + [5]
    second = answer(model, text)
    assert second.reused_tokens == 23 and second.tokens == answer(copy.deepcopy(model), text).tokens
    assert answer(model, [*text[:-1], 6, 7]).reused_tokens == 0
    assert caches[0]() is caches[-1]() is not None


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_drops_its_own_session(model, text, caches, change):
    answer(model, text)
    CHANGES[change](model)
    assert answer(model, text[::-1]).tokens == answer(copy.deepcopy(model), text[::-1]).tokens
    assert caches[0]() is None


def test_changed_experts_spoil_only_the_cached_tokens(tiny, text, caches):
    def change():
        model.model.layers[0].mlp.switch_mlp.up_proj.codes.bitwise_xor_(1)

    answer(model := tiny("qwen3_moe", mlp_only_layers=[]), text)
    change()
    assert answer(model, text).tokens == answer(copy.deepcopy(model), text).tokens and caches[0]() is not None
    assert answer(model, [*text, 5]).reused_tokens == 20
    change()
    assert answer(model, [*text, 5, 6]).reused_tokens == 0


def test_a_model_keeps_no_large_cache(model, text, caches, monkeypatch):
    monkeypatch.setattr(decoders, "spare_bytes", lambda device: 256 * 512)  # 256 tokens
    answer(model, text)
    assert caches[0]().shape[1] == 256
    assert answer(model, text + [5] * 240).obstacle is None
    assert caches[0]() is caches[1]() is None


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v2", "gemma4_text", "gpt_oss"])
@pytest.mark.parametrize("how", ["delete", "move", "no session"])
def test_a_models_own_session_holds_no_memory_back(tiny, text, caches, name, how):
    gc.enable()
    held = [tiny(name, bits=None if name == "gemma4_text" else 4)]
    gc.collect()
    gc.disable()
    answer(held[0], text, max_new_tokens=1)
    weights = [weakref.ref(each.untyped_storage()) for each in held[0].buffers()]
    assert caches[0]() is not None
    if how == "no session":
        answer(held[0], text, max_new_tokens=1, session=False)
    else:
        held.clear() if how == "delete" else held[0].to("meta")
        assert not any(each() is not None for each in weights)
    assert all(each() is None for each in caches)


def test_a_pickle_of_a_model_has_no_session(model, text, caches):
    answer(model, text)
    assert b"fusewright" not in pickle.dumps(vars(model)[fingerprint.SESSION])
    assert answer(copy.deepcopy(model), [*text, 5]).reused_tokens == 0
