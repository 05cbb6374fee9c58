"""A patched gated delta net against the stock one: in training, with documents, and through transformers' caches."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from support.checkpoints import stock_model, tiny_settings
from torch.nn import functional

import fusewright
from fusewright import models
from fusewright.harness import accuracy

transformers = pytest.importorskip("transformers")
SIZES = dict(
    layer_types=["linear_attention", "full_attention"], num_key_value_heads=2, head_dim=16, linear_key_head_dim=16,
    linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=6, initializer_range=0.1,
)  # fmt: skip
EXPERTS = dict(num_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
KINDS = {"qwen3_next": dict(mlp_only_layers=[0, 1]), "qwen3_5_text": {}, "qwen3_5_moe_text": EXPERTS}
LENGTHS = [66, 1, 2, 7]
TOKENS = torch.randint(3, 90, (2, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
OFFSETS = torch.tensor([0, *LENGTHS, *LENGTHS]).cumsum(0).int()
BOUNDARIES = {
    "positions": dict(position_ids=POSITIONS, use_cache=False),
    "mask and cache": dict(position_ids=POSITIONS, attention_mask=torch.ones_like(TOKENS), use_cache=True),
    "offsets": dict(position_ids=POSITIONS, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS),
    "numbers": dict(position_ids=POSITIONS, seq_idx=(POSITIONS == 0).cumsum(1).expand(2, -1)),
}
EXACT = 1e-4
two_layouts = pytest.mark.parametrize("name", list(KINDS)[:2])


@pytest.fixture
def pair(tiny):
    """A stock model whose delta net forgets slowly, and a patched copy."""

    def make(name, **changes):
        stock = tiny(name, "sdpa", **SIZES | KINDS[name] | changes)
        layer = stock.model.layers[0].linear_attn
        layer.A_log.data.uniform_(-5, -1)
        layer.conv1d.weight.data.normal_()
        layer.norm.weight.data.normal_(1, 0.2)
        models.patch(patched := copy.deepcopy(stock))
        return stock, patched

    return make


@contextmanager
def ours(chunks, steps=0, backend="reference"):
    with fusewright.backend(backend) if backend else fusewright.trace(), fusewright.trace() as calls:
        yield
    operators = [call.operator for call in calls]
    assert chunks is None or (operators.count("gdn.chunk"), operators.count("gdn.step")) == (chunks, steps)


def gap(found, expected):
    return ((found - expected).float().norm() / expected.float().norm()).item()


def apart(model, tokens=TOKENS):
    return torch.cat([model(each, use_cache=False).logits for each in tokens.split(LENGTHS, 1)], 1)


def assert_same_training(stock, patched, expected, found, limit):
    upstream = torch.randn_like(expected)
    for logits in expected, found:
        logits.backward(upstream.to(logits.dtype))
    assert gap(found, expected) <= limit
    for (name, theirs), mine in zip(stock.named_parameters(), patched.parameters(), strict=True):
        assert gap(mine.grad, theirs.grad) <= limit, name


@pytest.mark.parametrize(
    ("name", "given"),
    [*((name, "positions") for name in KINDS), *(("qwen3_next", each) for each in list(BOUNDARIES)[1:])],
)
def test_documents_are_kept_apart_in_one_call(pair, name, given):
    stock, patched = pair(name)
    with ours(1):
        found = patched(TOKENS, **BOUNDARIES[given]).logits
    with ours(None):
        assert_same_training(stock, patched, apart(stock), found, EXACT)


def test_documents_between_padding(pair):
    stock, patched = pair("qwen3_next")
    tokens, positions, mask = (functional.pad(each, (3, 2)) for each in (TOKENS, POSITIONS, torch.ones_like(TOKENS)))
    with ours(1):
        found = patched(tokens, attention_mask=mask, position_ids=positions).logits
    assert gap(found[:, 3:-2], apart(stock)) <= EXACT


def test_documents_in_the_multimodal_model():
    stock = stock_model(tiny_settings("qwen3_5"), torch.float32)
    expected = apart(stock)
    models.patch(stock)
    with ours(1):
        assert gap(stock(TOKENS, position_ids=POSITIONS.expand(2, -1)).logits, expected) <= EXACT


def test_under_checkpointing(pair):
    stock, patched = pair("qwen3_5_text")
    patched.train().gradient_checkpointing_enable({"use_reentrant": False})
    with ours(None):
        assert_same_training(stock, patched, apart(stock), patched(TOKENS, position_ids=POSITIONS).logits, EXACT)


def test_the_kernels_under_autocast(pair, device):
    """Against fp32, with at most twice the stock model's error in bf16."""
    pytest.importorskip("triton")
    stock, patched = (each.to(device) for each in pair("qwen3_next", linear_num_value_heads=4))
    rounded, tokens = copy.deepcopy(stock), TOKENS[:1].to(device)
    with torch.autocast(device.type, torch.bfloat16), ours(1, backend=None if tokens.is_cuda else "portable"):
        found, theirs = (
            patched(tokens, position_ids=POSITIONS.to(device), use_cache=False).logits,
            apart(rounded, tokens),
        )
    expected = apart(stock, tokens)
    upstream = torch.randn_like(expected)
    for logits in expected, theirs, found:
        logits.float().backward(upstream)
    assert gap(found, expected) <= max(accuracy.CHAIN, 2 * gap(theirs, expected))
    for exact, stocks, mine in zip(*(each.parameters() for each in (stock, rounded, patched)), strict=True):
        assert gap(mine.grad, exact.grad) <= max(accuracy.CHAIN, 2 * gap(stocks.grad, exact.grad))


@two_layouts
@pytest.mark.parametrize("options", [{}, dict(num_beams=2), dict(cache_implementation="static")], ids=str)
def test_generating_from_a_padded_batch(pair, name, options):
    stock, patched = pair(name)
    mask = torch.arange(9) >= torch.tensor([[0], [7]])
    options = options | dict(attention_mask=mask.long(), max_new_tokens=4, output_logits=True)
    expected = stock.generate(TOKENS[:, :9], **options, return_dict_in_generate=True)
    with ours(1, 3):
        found = patched.generate(TOKENS[:, :9], **options, return_dict_in_generate=True)
    assert gap(torch.stack(found.logits), torch.stack(expected.logits)) <= EXACT


@two_layouts
@pytest.mark.parametrize("first", [0, 1])
def test_stock_and_patched_calls_share_a_cache(pair, device, name, first):
    both = [each.to(device, torch.float16 if device.type == "cuda" else torch.float32) for each in pair(name)]
    cache, tokens, found = transformers.DynamicCache(config=both[0].config), TOKENS[:, :17].to(device), []
    with torch.no_grad(), ours(None, backend=None if tokens.is_cuda else "reference"):
        expected = both[0](tokens)
        keyword = "cache" if "cache" in expected else "past_key_values"
        for turn, piece in enumerate(tokens.split([2, 1, 1, 5, 4, 1, 1, 2], 1), first):
            found.append(both[turn % 2](piece, **{keyword: cache}).logits)
    assert gap(torch.cat(found, 1), expected.logits) <= (accuracy.CHAIN if tokens.is_cuda else EXACT)


def test_a_cache_that_may_be_rolled_back_keeps_the_stock_layer(pair):
    stock, patched = pair("qwen3_5_text")
    cache, expected = transformers.DynamicCache(config=stock.config), stock(TOKENS)
    cache.activate_past_recording()
    with ours(0):
        found = patched(TOKENS, **{"cache" if "cache" in expected else "past_key_values": cache}).logits
    assert gap(found, expected.logits) <= EXACT


@pytest.mark.parametrize("why", ["a hook on the norm", "another norm", "the CPU"])
def test_a_call_that_keeps_the_stock_layer_still_keeps_documents_apart(pair, why):
    stock, patched = pair("qwen3_next")
    for layer in (each.model.layers[0].linear_attn for each in (stock, patched)):
        if why == "a hook on the norm":
            layer.norm.register_forward_hook(lambda module, given, out: -out)
        elif why == "another norm":
            layer.norm.__class__ = type("Negated", (type(layer.norm),), dict(forward=lambda self, x, gate: -x))
    with ours(0, backend=None if why == "the CPU" else "reference"):
        assert gap(patched(TOKENS, **BOUNDARIES["positions"]).logits, apart(stock)) <= EXACT


def test_the_report_a_pickle_and_unpatching(pair):
    stock, patched = pair("qwen3_5_text")
    layer = "model.layers.0.linear_attn"
    assert layer in models.patch(patched).changed
    with ours(1):
        assert gap(pickle.loads(pickle.dumps(patched))(TOKENS).logits, stock(TOKENS).logits) <= EXACT
    models.unpatch(patched)
    with ours(0):
        assert torch.equal(patched(TOKENS).logits, stock(TOKENS).logits)
    assert "gelu" in models.patch(pair("qwen3_5_text", hidden_act="gelu")[0]).left[layer]


def test_a_compiled_layer_has_no_graph_break(pair):
    stock, patched = pair("qwen3_next")
    patched.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    with ours(None):
        assert_same_training(stock, patched, apart(stock), patched(TOKENS, **BOUNDARIES["positions"]).logits, EXACT)
