"""The loaded model is an ordinary one."""

import copy
import io
import weakref

import pytest
import torch

from fusewright import models, moe
from fusewright.models import layers
from fusewright.models.checkpoints.api import build


def blocks(model):
    return [module for module in model.modules() if isinstance(module, layers.SparseBlock)]


def test_generation_with_a_cache_padding_and_beams(model_type, original, ids):
    model = models.load(original(model_type), bits=4, device="cpu", dtype=torch.float32)
    options = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)
    alone = model.generate(ids[1:, 4:], use_cache=False, **options)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    assert torch.equal(model.generate(ids, attention_mask=mask, **options)[1:, 4:], alone)
    assert model.generate(ids[:1], num_beams=2, **options).shape == (1, 15)


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v3", "gemma4_text", "gpt_oss"])
def test_copies_pickles_and_state_dicts(model_type, original, logits, tmp_path):
    model = models.load(original(model_type), bits=4, device="cpu")
    expected = logits(model)
    model.tie_weights()
    torch.save(model, file := io.BytesIO())
    other = models.load(original(model_type), bits=2, device="cpu")
    other.load_state_dict(model.state_dict())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False), other
    model.get_input_embeddings().factors.zero_()
    for twin in twins:
        assert torch.equal(logits(twin), expected)
        twin.save_pretrained(tmp_path)
        assert torch.equal(logits(models.load(tmp_path, device="cpu")), expected)


def test_a_cast_changes_the_activations_only(original, logits, tmp_path):
    folder = models.quantize(original("granitemoe"), tmp_path)
    cast = models.load(folder, device="cpu").to(torch.float32)
    assert torch.equal(logits(cast), logits(models.load(folder, device="cpu", dtype=torch.float32)))


def test_a_dropped_model_is_freed_at_once(original):
    model = models.load(original("granitemoe"), bits=4)
    codes = weakref.ref(blocks(model)[0].switch_mlp.up_proj.codes)
    del model
    assert codes() is None


def test_router_logits_and_gradients(original, ids):
    model = models.load(original("qwen3_moe"), bits=4, device="cpu")
    out = model(ids, labels=ids, output_router_logits=True)
    assert [tuple(logits.shape) for logits in out.router_logits] == [(24, 8)] and out.aux_loss > 0
    out.loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_building_at_full_size_allocates_no_weight(transformers):
    def placeholder(slot):
        return moe.PackedWeight.zeros(slot.shape) if slot.packable else torch.ones(slot.shape)

    model = build(transformers.Qwen3MoeConfig(num_hidden_layers=48), placeholder, device="cpu")
    assert [block.switch_mlp.up_proj.shape for block in blocks(model)] == [(128, 768, 2048)] * 48
    tensors = [*model.parameters(), *model.buffers()]
    assert not any(tensor.is_meta for tensor in tensors)
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) < 2**22
    with pytest.raises(ValueError, match=r"weight has shape \[3\]"):
        build(model.config, lambda slot: torch.ones(3), device="cpu")


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3"])
def test_the_dense_weight_of_kv_b_proj(model_type, original):
    module = models.load(original(model_type), bits=4, device="cpu", dtype=torch.float32).model.layers[0].self_attn
    x = torch.randn(2, 1, 3, 128)
    torch.testing.assert_close(module.kv_b_proj(x), x @ layers.dense_weight(module.kv_b_proj, torch.float32).T)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v3"])
def test_on_a_gpu_as_on_the_cpu(model_type, original, logits, distance, ids, tmp_path):
    model = models.load(original(model_type), bits=4)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    assert model.generate(ids.cuda(), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    model.save_pretrained(tmp_path)
    exact, on_cpu = (logits(models.load(tmp_path, device="cpu", dtype=dtype)) for dtype in (torch.float32, None))

    def median_error(found):  # rounding sends the odd token to another expert
        return torch.tensor(list(map(distance, found.flatten(0, 1), exact.flatten(0, 1)))).median()

    assert median_error(logits(model)) < 2 * median_error(on_cpu)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_type", "bits"), [("qwen3_next", 4), ("deepseek_v3", 4), ("deepseek_v3", 16)])
@torch.no_grad()
def test_a_sparse_block_replays_from_a_graph(model_type, bits, original):
    block = blocks(models.load(original(model_type), bits=bits))[-1]
    x, graph = torch.randn(2, 1, 128, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    block(x)
    with torch.cuda.graph(graph):
        out = block(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, block(x))
