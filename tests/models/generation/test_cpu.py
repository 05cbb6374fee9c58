"""Whole models on the `cpu` backend."""

import copy

import pytest
import torch

import fusewright
from fusewright.models.generation.decoders import make_decoder
from fusewright.runtime import internals


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.mark.skipif(internals.int4_kernel() is None, reason="PyTorch has no fast int4 kernel here")
@pytest.mark.parametrize("name, bits", [("llama", 4), ("qwen3", 6), ("granitemoe", 4), ("gpt_oss", 3)])
@torch.no_grad()
def test_a_step_is_about_as_accurate_as_the_models_own_forward_in_bf16(tiny, prompts, own_logits, name, bits):
    model, prompt, following = tiny(name, bits, torch.bfloat16), prompts[0], torch.randint(96, (8, 1))
    decoder, _, _ = make_decoder(model, 1, 32, "native", False)
    decoder.prefill([prompt])
    with fusewright.trace() as calls:
        found = torch.cat([decoder.step(token).float() for token in following])
    assert {call.backend for call in calls} == {"cpu"}

    ids = torch.cat([prompt, following[:, 0]])
    with fusewright.backend("reference"):
        rounded, exact = (own_logits(each, ids)[len(prompt) :] for each in (model, copy.deepcopy(model).float()))
    assert (found - exact).norm() <= 2 * (rounded - exact).norm()
