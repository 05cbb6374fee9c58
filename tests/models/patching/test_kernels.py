"""Patched models in bf16 on the kernels, against the stock model in fp32. The limit is twice stock's bf16 error."""

import copy

import pytest
import torch

import fusewright
from fusewright import models

LENGTHS = [130, 1, 70]
SIZES = dict(initializer_range=0.05, hidden_size=128)
WIDE = dict(SIZES, head_dim=64)
MODELS = {
    "llama": ("sdpa", WIDE),
    "gemma2": ("eager", dict(WIDE, sliding_window=40)),
    "gpt_oss": ("eager", dict(WIDE, sliding_window=40)),
    "deepseek_v3": ("sdpa", SIZES),
}


def documents(device):
    tokens = torch.randint(3, 96, (1, sum(LENGTHS)), device=device)
    return tokens, torch.cat([torch.arange(length, device=device) for length in LENGTHS])[None]


def trained(model, logits):
    gradients = torch.autograd.grad(logits.float().sin().mean(), list(model.parameters()))
    return logits.float(), torch.cat([gradient.flatten() for gradient in gradients]).float()


def assert_as_close(found, stock, exact):
    for ours, theirs, wanted in zip(found, stock, exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()


def check_packed_training(model, device, served, backend, wrap=lambda model: model):
    tokens, positions = documents(device)
    model = model.to(device, torch.bfloat16).train()

    def apart(model):
        return trained(model, torch.cat([model(each).logits for each in tokens.split(LENGTHS, 1)], 1))

    stock, exact = apart(model), apart(copy.deepcopy(model).float())
    models.patch(model)
    with served(2, backend=backend):
        logits = wrap(model)(tokens, position_ids=positions, use_cache=False).logits
    assert_as_close(trained(model, logits), stock, exact)


def test_the_portable_kernels_in_a_model(tiny, served, device):
    pytest.importorskip("triton")
    check_packed_training(tiny("llama", "sdpa", **WIDE, num_attention_heads=2), device, served, "portable")


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_packed_training(tiny, served, device, name):
    check_packed_training(tiny(name, MODELS[name][0], **MODELS[name][1]), device, served, None)


@pytest.mark.gpu
def test_checkpointed_training(tiny, served, device):
    model = tiny("llama", "sdpa", **WIDE)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_packed_training(model, device, served, None)


@pytest.mark.gpu
def test_compiled_training(tiny, served, device):
    def compiled(model):
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    check_packed_training(tiny("llama", "sdpa", **WIDE), device, served, None, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_from_left_padding(tiny, device, cache):
    model = tiny("llama", "sdpa", **WIDE).to(device, torch.bfloat16)
    tokens = torch.randint(3, 96, (2, 150), device=device)
    padding = (torch.arange(150, device=device) >= torch.tensor([[0], [37]], device=device)).long()

    def logits(model):
        options = dict(output_logits=True, return_dict_in_generate=True, disable_compile=True, max_new_tokens=3)
        fixed = dict(prefix_allowed_tokens_fn=lambda row, so_far: [5])  # so that all runs see the same tokens
        out = model.generate(tokens, attention_mask=padding, cache_implementation=cache, **fixed, **options)
        return [torch.stack(out.logits)]

    stock, exact = logits(model), logits(copy.deepcopy(model).float())
    models.patch(model)
    with fusewright.trace() as calls:
        assert_as_close(logits(model), stock, exact)
    assert [call.operator for call in calls].count("attention.attention") == 2
