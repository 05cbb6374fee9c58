"""What is particular to Qwen3-Next and Qwen3.5: a state that cannot be cut back, and a gated shared expert."""

import contextlib
import copy

import pytest
import torch

import fusewright
from fusewright import models
from fusewright.harness import accuracy
from fusewright.models.generation import decoders
from fusewright.models.generation.decoders import make_decoder
from fusewright.models.generation.fused import FusedDecoder
from fusewright.models.generation.session import OwnSession
from fusewright.models.layers import shared_expert

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
both = pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe_text"])


@pytest.fixture
def as_on_a_gpu(monkeypatch, device):
    """The `cpu` backend's packed products have only bf16's precision."""
    monkeypatch.setattr(decoders, "has_kernels", lambda device: True)
    with torch.no_grad(), fusewright.backend("reference") if device.type == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def remembering(tiny):
    """A model whose delta net forgets slowly, so that a stale state changes every later logit."""

    def make(name, **options):
        model = tiny(name, **options)
        model.model.layers[0].linear_attn.A_log.fill_(-5)
        return model

    return make


@pytest.fixture
def ask(own_logits, monkeypatch):
    """Generates, and checks the logits after each prompt against the model's forward."""
    seen, prefill = [], FusedDecoder.prefill

    def watched(*arguments):
        seen.append((logits := prefill(*arguments)).clone())
        return logits

    def call(model, texts, session, **options):
        result = models.generate(model, texts, session=session, **dict(max_new_tokens=6, stop_tokens=()) | options)
        theirs = torch.stack([own_logits(model, torch.tensor(text))[-1] for text in texts])
        assert accuracy.relative_error(seen[-1], theirs).max() <= accuracy.CHAIN
        return result

    monkeypatch.setattr(FusedDecoder, "prefill", watched)
    return call


def text_of(length):
    return torch.randint(1, 96, (length,)).tolist()


def test_a_session_goes_on_from_just_before_the_last_prompts_end(remembering, ask):
    model, session, text = remembering("qwen3_next", bits=None), models.Session(), text_of(90)
    answer = ask(model, [text], session).tokens[0]
    for _ in range(2):  # the same prompt again, which stops while steps are still queued
        assert ask(model, [text], session, stop_tokens=answer[1]).reused_tokens == 82
    turn = text[:-3] + answer + text_of(5)  # a template has dropped the tokens that opened the answer
    assert ask(model, [turn], session).reused_tokens == 82
    assert ask(model, [turn + text_of(70)], session).reused_tokens == len(turn) - 8
    assert ask(model, [turn], session).reused_tokens == 0
    assert ask(model, [turn[:4]], session).reused_tokens == 0
    assert ask(model, [turn], session).reused_tokens == 0


def test_each_request_goes_on_or_starts_anew(remembering, ask):
    model, session, texts = (
        remembering("qwen3_5_moe_text", bits=None),
        models.Session(),
        [text_of(n) for n in (20, 80, 4)],
    )
    ask(model, texts, session)  # the shortest allows a margin of 3
    texts = [texts[0] + text_of(70), [0, *texts[1]], texts[2] + text_of(9)]
    assert ask(model, texts, session).reused_tokens == 17 + 0 + 1
    assert ask(model, texts, session).reused_tokens == sum(len(text) - 8 for text in texts)


def test_a_models_own_session_goes_on_from_the_last_prompts_end(remembering, ask):
    model, session, text = remembering("qwen3_next", bits=None), OwnSession(), text_of(20)
    answer = ask(model, [text], session).tokens[0]
    assert ask(model, [text], session).tokens == [answer]
    assert ask(model, [text + answer + [5]], session).reused_tokens == 20


def with_shared_experts_in_place(model):
    """As `load` has them on a GPU."""
    for layer in model.model.layers:
        for module in layer.mlp.modules():
            if hasattr(module, "packed"):
                tiled = module.packed.tiled()
                module.codes, module.factors = tiled.codes, tiled.factors
        shared_expert.store_behind_tables(layer.mlp)
    return model


@both
@pytest.mark.parametrize("length", [8, 70])
def test_a_shared_expert_takes_no_launch(tiny, own_logits, device, name, length):
    model, text = with_shared_experts_in_place(tiny(name)), torch.tensor(text_of(length + 1))
    with fusewright.backend("reference"):
        theirs = own_logits(model, text)[-2:]
    decoder = make_decoder(model, 1, 80, "native", False)[0]
    ours = [decoder.prefill([text[:-1]])]
    with fusewright.trace() as calls:
        ours.append(decoder.step(text[-1:].to(device)))
    assert accuracy.relative_error(torch.cat(ours), theirs).max() <= accuracy.CHAIN
    operators = [call.operator.split(".")[1] for call in calls]
    experts = ["add_rms_linear", "route", "experts"]
    attention = ["add_rms", "linear", "append", "decode", "gated_norm", "linear"]
    assert operators[operators.index("step") :][:-2] == ["step", "linear", *experts, *attention, *experts]


def test_a_shared_expert_stays_a_module_of_its_own(tiny, ask):
    model, text, session = with_shared_experts_in_place(tiny("qwen3_next")), text_of(20), models.Session()
    block, other = model.model.layers[0].mlp, tiny("qwen3_next")
    assert shared_expert.all_experts(block) and not shared_expert.all_experts(copy.deepcopy(block))
    ask(model, [text], session)
    block.shared_expert.down_proj.factors.mul_(-2)
    assert ask(model, [text], session).reused_tokens == 0
    block.shared_expert.up_proj = other.model.layers[0].mlp.shared_expert.up_proj
    assert not shared_expert.all_experts(block)
    ask(model, [text], session)
