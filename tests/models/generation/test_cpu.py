"""Whole models on the `cpu` backend."""

import copy

import pytest
import torch

import fusewright
from fusewright.models.generation.decoders import make_decoder
from fusewright.runtime import internals

pytestmark = pytest.mark.skipif(internals.int4_kernel() is None, reason="PyTorch has no fast int4 kernel here")


@pytest.fixture
def device():
    return torch.device("cpu")


@torch.no_grad()
def assert_as_accurate_as_bf16(model, prompt, own_logits):
    """Against the model's own forward in fp32. The one in bf16 has the same weights and rotary frequencies."""
    for tensor in *model.parameters(), *(each for name, each in model.named_buffers() if name.endswith("bias")):
        tensor.copy_(tensor.bfloat16())
    coarse, following = copy.deepcopy(model).bfloat16(), torch.randint(96, (8, 1))
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):
            owner, _, attribute = name.rpartition(".")
            setattr(coarse.get_submodule(owner), attribute, buffer)
    decoder, _, _ = make_decoder(model, 1, 32, "native", False)
    first = decoder.prefill([prompt]).to(torch.float32, copy=True)
    with fusewright.trace() as calls:
        found = torch.cat([decoder.step(token).float() for token in following])

    ids = torch.cat([prompt, following[:, 0]])
    with fusewright.backend("reference"):
        rounded, exact = (own_logits(each, ids)[-9:] for each in (coarse, copy.deepcopy(model).float()))
    assert (found - exact[1:]).norm() <= 2 * (rounded - exact)[1:].norm()
    assert (first - exact[0]).norm() <= 2 * (rounded - exact).norm(dim=1).max()
    return calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name, bits", [("llama", 4), ("qwen3", 6), ("granitemoe", 4), ("gpt_oss", 3)])
def test_a_step_is_about_as_accurate_as_the_models_own_forward_in_bf16(tiny, prompts, own_logits, name, bits, dtype):
    calls = assert_as_accurate_as_bf16(tiny(name, bits, dtype), prompts[0], own_logits)
    assert {call.backend for call in calls} == {"cpu"}


def test_every_architecture_in_fp16(tiny, prompts, own_logits, model_type):
    calls = assert_as_accurate_as_bf16(tiny(model_type), prompts[0], own_logits)
    products = [call for call in calls if call.operator.startswith("moe.") and call.operator != "moe.route"]
    assert {call.backend for call in products} == {"cpu"}
