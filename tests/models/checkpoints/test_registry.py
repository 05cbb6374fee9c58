"""Every architecture against stock transformers, with its optional settings changed and past its sliding window.

test_mlx_lm.py has both directions against mlx-lm.
"""

import contextlib

import pytest
import torch
from support.checkpoints import VOCABULARY, tiny_settings, write_published, write_tiny
from support.graphs import replayed

import fusewright
from fusewright import models
from fusewright.harness import accuracy
from fusewright.models import architectures
from fusewright.models.generation.decoders import make_decoder

EXACT = 1e-4  # fp32 on the same values
LENGTHS, STEPS, CAPACITY = (9, 1, 14), 6, 32  # windows are 5, so one request crosses its window while it decodes
# In 16 bits, a near tie between two experts would hide any error of rounding's size. So every token takes them all.
ALL_EXPERTS = dict(num_experts_per_tok=8, top_k_experts=8, topk_group=1, n_group=1)

pytestmark = pytest.mark.parametrize("model_type", architectures.registry())


@pytest.fixture(autouse=True)
def exact_on_a_cpu(device):
    """The CPU's fast kernels round to bf16, which would hide a small mistake."""
    with fusewright.backend("reference") if device.type == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def texts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length + STEPS,), generator=generator) for length in LENGTHS]


def written(folder, model_type, **changes):
    """transformers' own reading of the checkpoint, in fp32."""
    pytest.importorskip("transformers")
    saved = write_tiny(folder, model_type, for_mlx=False, **changes)
    return type(saved).from_pretrained(folder, config=saved.config, dtype=torch.float32)


def with_all_experts(model_type):
    settings = tiny_settings(model_type)
    return {name: value for name, value in ALL_EXPERTS.items() if name in settings.get("text_config", settings)}


@torch.no_grad()
def forward_logits(model, texts):
    """[1 + STEPS, requests, V], from each whole text with no cache."""
    return torch.stack([model(text[None], use_cache=False).logits[0, -STEPS - 1 :] for text in texts], 1)


@torch.no_grad()
def decoded_logits(model, texts, replays=False):
    """The same, from `generate`'s prefill and its steps."""
    decoder, is_capturable, obstacle = make_decoder(model, len(texts), CAPACITY, "native", replays)
    assert (obstacle is None) == (architectures.find(model.config.model_type).assemble is not None), obstacle
    assert is_capturable or not replays
    following = torch.stack([text[-STEPS:] for text in texts], 1).to(model.device)
    logits, tokens = decoder.prefill([text[:-STEPS] for text in texts]).clone(), following[0].clone()

    def step():
        logits.copy_(decoder.step(tokens))

    found, advance = [logits.clone()], replayed(step, model.device) if replays else step
    for row in following:
        tokens.copy_(row)
        advance()
        found.append(logits.clone())
    return torch.stack(found).cpu()


def test_the_forward_prefill_and_steps_agree_with_stock(model_type, texts, distance, tmp_path):
    stock = written(tmp_path, model_type)
    model, expected = models.load(tmp_path, device="cpu", dtype=torch.float32), forward_logits(stock, texts)
    assert distance(forward_logits(model, texts), expected) < EXACT
    limit, ours = EXACT, [model]
    if hasattr(model.config, "kv_lora_rank"):  # the latent cache has 16 bits
        stock = written(tmp_path, model_type, **with_all_experts(model_type))
        limit, ours = accuracy.CHAIN, [models.load(tmp_path, device="cpu", dtype=torch.float16)]
        expected = forward_logits(stock, texts)
    if not architectures.get(model_type).runs_as:  # `generate` also takes the model as transformers loads it
        ours.append(stock.to(ours[0].dtype))
    for each in ours:
        assert distance(decoded_logits(each, texts), expected) < limit


@pytest.mark.filterwarnings("ignore:mlx-lm ignores")
def test_a_packed_step_replays_without_the_host(model_type, texts, distance, device, tmp_path):
    """On a GPU this runs the kernels in a CUDA graph."""
    pytest.importorskip("transformers")
    write_published(tmp_path / "dense", model_type, for_mlx=False, **with_all_experts(model_type))
    folder = models.quantize(tmp_path / "dense", tmp_path / "packed", bits=4, device="cpu")
    with fusewright.backend("reference"):
        own = (models.load(folder, device="cpu", dtype=dtype) for dtype in (torch.float32, torch.float16))
        expected, rounded = (forward_logits(each, texts) for each in own)
    limit = max(accuracy.CHAIN, 2 * distance(rounded, expected))  # unscaled scores magnify the rounding of q and k
    model = models.load(folder, device=device, dtype=torch.float16)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert distance(decoded_logits(model, texts, replays=True), expected) < limit


@pytest.mark.filterwarnings("ignore:mlx-lm ignores")
def test_a_save_is_the_same_model_here_and_in_transformers(model_type, transformers, logits, tmp_path):
    """transformers may refuse it, but must not run it wrongly."""
    write_tiny(tmp_path / "source", model_type, for_mlx=False)
    model = models.load(tmp_path / "source", device="cpu", dtype=torch.float32)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(models.load(tmp_path, device="cpu")), logits(model))
    if model_type == "ministral" or any(weight.dim() == 3 for weight in model.parameters()):
        with pytest.raises(ValueError, match="MLX's layout"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
