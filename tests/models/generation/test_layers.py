"""Prefill and step on our layers: chunks, rows, rings and shared caches, against the model's own forward."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusewright
from fusewright import models
from fusewright.harness import accuracy
from fusewright.models.generation import decoders, fused
from fusewright.models.generation.decoders import make_decoder
from fusewright.models.layers import latent

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def any_layout(request, monkeypatch):
    """With kernels, short prompts take the step's operators, and projections are joined."""
    monkeypatch.setattr(decoders, "has_kernels", lambda device: request.param == "as on a GPU")
    monkeypatch.setattr(fused, "CHUNK_TOKENS", 150)
    monkeypatch.setattr(fused, "CPU_CHUNK_TOKENS", 150)
    monkeypatch.setattr(latent, "EXPANDED_TOKENS", 100)


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_prompts_that_pass_chunks_and_rings(tiny, own_logits, any_layout, device, name):
    """Windows are 70 tokens, and rings 192. The second prefill goes on from the first, by few tokens and by many."""
    is_exact = device.type == "cpu" and name != "deepseek_v3"
    model = tiny(name, bits=None, dtype=torch.float32 if is_exact else torch.float16)
    texts = [torch.randint(1, 96, (length + 2,)) for length in (330, 70, 250, 12)]
    theirs = [own_logits(model, text) for text in texts]
    wide = copy.deepcopy(model).float()
    exact = theirs if is_exact else [own_logits(wide, text) for text in texts]
    decoder, _, obstacle = make_decoder(model, 4, 400, "native", False)
    assert obstacle is None

    def error(logits, expected):
        return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    # Where PyTorch in fp16 misses the usual limit too, as with Gemma 4's unscaled scores, it is twice that error.
    stock_error = error(torch.cat(theirs), torch.cat(exact))
    limit = 1e-4 if is_exact else 2 * stock_error if stock_error > accuracy.CHAIN else accuracy.CHAIN

    def check(logits, lengths):
        assert error(logits, torch.stack([each[end - 1] for each, end in zip(exact, lengths, strict=True)])) <= limit

    firsts, ends = [266, 3, 170, 11], [len(text) - 2 for text in texts]
    check(decoder.prefill([text[:count] for text, count in zip(texts, firsts, strict=True)]), firsts)
    check(decoder.prefill([text[:-2] for text in texts], firsts), ends)
    for place in -2, -1:
        logits = decoder.step(torch.stack([text[place] for text in texts]).to(device))
        check(logits, [len(text) + place + 1 for text in texts])


class Allocations(TorchDispatchMode):
    """The sizes in bytes of what operators return. It does not see inside ours."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        out = function(*arguments, **named or {})
        if isinstance(out, torch.Tensor) and not function.is_view:
            self.sizes.append(out.nbytes)
        return out


def test_a_sliding_layer_holds_only_its_window(tiny):
    decoder = make_decoder(tiny("gemma3_text", bits=None), 2, 4096, "native", False)[0]
    with Allocations() as made:
        decoder.prefill([torch.tensor([1, 2])] * 2)
    token_bytes = decoder.decoder.blocks[0].mixer.token_bytes
    assert made.sizes.count(2 * 4096 * token_bytes) == made.sizes.count(2 * 192 * token_bytes) == 1


@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v3"])
def test_a_later_chunk_takes_no_more_memory(tiny, monkeypatch, name):
    for constant in "CHUNK_TOKENS", "CPU_CHUNK_TOKENS":
        monkeypatch.setattr(fused, constant, 128)
    monkeypatch.setattr(latent, "EXPANDED_TOKENS", 128)
    decoder, peaks = make_decoder(tiny(name, bits=None), 1, 768, "native", False)[0], []
    decoder.prefill([torch.tensor([1])])
    for length in 256, 768:
        with Allocations() as made:
            decoder.prefill([torch.ones(length, dtype=torch.int64)])
        peaks.append(max(made.sizes))
    assert peaks[0] == peaks[1]


def test_launches_of_a_layer(tiny, prompts, device, monkeypatch):
    def operators():
        decoder = make_decoder(model, 3, 32, "native", False)[0]
        with fusewright.trace() as prefill:
            decoder.prefill(prompts)
        with fusewright.trace() as step:
            decoder.step(torch.ones(3, dtype=torch.int64, device=device))
        assert [call.operator for call in prefill] == [call.operator for call in step]
        return [call.operator.split(".")[1] for call in step][1:-2]

    monkeypatch.setattr(decoders, "has_kernels", lambda device: True)
    model = tiny("llama", num_hidden_layers=1)
    assert operators() == ["add_rms", "linear", "append", "decode", "linear", "add_rms", "experts"]
    monkeypatch.setattr(decoders, "spare_bytes", lambda device: 0)
    assert operators().count("linear") == 4


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_few_tokens_are_routed_in_the_norms_launch(tiny, own_logits, monkeypatch, name):
    monkeypatch.setattr(decoders, "has_kernels", lambda device: True)
    model, text = tiny(name), torch.randint(1, 96, (9,))
    with fusewright.backend("reference"), torch.no_grad():
        decoder, theirs = make_decoder(model, 1, 9, "native", False)[0], own_logits(model, text)[-1]
        decoder.prefill([text[:-1]])  # on a GPU it is padded to more than a few tokens
        with fusewright.trace() as calls:
            ours = decoder.step(text[-1:].to(model.device))[0]
    assert "norm.add_rms_linear" in [call.operator for call in calls]
    assert (ours - theirs).norm() / theirs.norm() <= accuracy.CHAIN


@pytest.mark.parametrize(("length", "new", "is_fused"), [(4, 6, True), (9, 6, False), (12, 6, True)])
def test_long_rope_is_fused_on_either_side_of_its_switch(tiny, own_logits, length, new, is_fused):
    rope = dict(rope_type="longrope", rope_theta=100.0, short_factor=[1.0] * 16, long_factor=[6.0] * 16)
    model = tiny("llama", bits=None, rope_parameters=rope | dict(original_max_position_embeddings=11))
    result = models.generate(model, prompt := torch.randint(1, 96, (length,)), max_new_tokens=new)
    assert (result.obstacle is None) == is_fused
    for count, token in enumerate(tokens := result.tokens[0]):
        logits = own_logits(model, torch.tensor([*prompt.tolist(), *tokens[:count]]))[-1]
        assert logits.max() - logits[token] <= 0.02 * logits.std()


def test_a_module_of_another_architecture_is_called(tiny, prompts, assert_greedy):
    model = tiny("llama", bits=None)
    model.model.layers[0].input_layernorm = tiny("gemma3_text", bits=None).model.norm
    result = models.generate(model, prompts, max_new_tokens=3)
    assert "Gemma3RMSNorm" in result.obstacle
    assert_greedy(model, result, 3)
