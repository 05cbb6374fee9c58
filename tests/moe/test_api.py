"""The operators as PyTorch sees them, and their argument checks."""

import pytest
import torch

import fusewright
from fusewright import moe
from fusewright.harness import accuracy


def test_a_block_compiles_whole_for_any_number_of_tokens(layer):
    gate, up, down = layer.matrices
    table, block, router = moe.Embedding(gate[0]), moe.Experts(gate, up, down), moe.Linear(up[0])

    def model(tokens, shift):
        x = table(tokens) + shift
        ids, weights = moe.route(router(x)[:, :3], 2)
        x = block(x, ids, weights) + moe.indexed_mlp(x, gate, up, down, ids[:, 0])
        return moe.indexed_linear(x, gate, ids[:, 1])

    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if gate.codes.is_cuda else "aot_eager"
    )
    shift = layer.inputs.normal(128, dtype=torch.bfloat16).requires_grad_()
    for count, stance in (5, "default"), (9, "fail_on_recompile"):
        tokens = layer.inputs.integers(64, count)
        with torch.compiler.set_stance(stance):
            outs = compiled(tokens, shift), model(tokens, shift)
        gradients = [torch.autograd.grad(out.sum(), shift)[0] for out in outs]
        assert torch.equal(*outs) and accuracy.relative_error(*gradients) <= accuracy.CHAIN


def test_autocast_casts_x_and_nothing_inside(single_kernel_backend, make_layer):
    layer = make_layer(experts=1, hidden=64)
    x, ids, weights = layer.batch(2, dtype=torch.float32)
    with torch.autocast(x.device.type, torch.bfloat16):
        out, routed = moe.experts(x, *layer.matrices, ids, weights), moe.route(x, 2)
    assert torch.equal(out, moe.experts(x.bfloat16(), *layer.matrices, ids, weights))
    assert torch.equal(routed[1], moe.route(x, 2)[1])


def test_meta_tensors_give_shapes(layer):
    x, ids, weights = (tensor.to("meta") for tensor in layer.batch(3))
    out = moe.experts(x, *(matrix.to("meta") for matrix in layer.matrices), ids, weights)
    assert out.is_meta and out.shape == x.shape


def test_a_call_is_traced(backend, layer):
    with fusewright.trace() as calls:
        moe.linear(layer.batch(1)[0], layer.matrices[0][0])
    (call,) = calls
    assert call.operator == "moe.linear" and (call.backend == "reference") == (backend == "reference")
    assert backend in ("reference", "cpu") or call.config.schedule == "dense"


def test_index_checks_let_sentinels_pass(layer, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    x, ids, weights = layer.batch(2)
    ids[0, 0], ids[1, 0] = -1, 3
    layer.assert_right(moe.experts(x, *layer.matrices, ids, weights), x, ids, weights)
    with pytest.raises(ValueError, match="expert_ids holds 4; accepted: -1 to 3"):
        moe.experts(x, *layer.matrices, ids + 1, weights)
    with pytest.raises(ValueError, match="expert_map holds 5"):
        moe.experts(x, *layer.matrices, ids, weights, expert_map=ids.new_full((3,), 5))


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_map_entry_past_the_table_raises_or_gives_nan(backend, layer, monkeypatch, tokens):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "0")
    x, ids, weights = layer.batch(tokens)
    expert_map = ids.new_tensor([0, 1, 2, -1, 3, 4])  # the fourth and fifth are the marks for no expert
    ids[0, 0], ids[1, 0], ids[2, 0], ids[2, 1] = 5, 3, 4, 9
    if backend in ("reference", "cpu"):
        with pytest.raises(ValueError, match="expert_map holds 4"):
            moe.experts(x, *layer.matrices, ids, weights, expert_map=expert_map)
        return
    out = moe.experts(x, *layer.matrices, ids, weights, expert_map=expert_map)
    assert out[0].isnan().all()
    layer.assert_right(out[1:], x[1:], ids[1:], weights[1:])
    rows = moe.indexed_linear(x, layer.matrices[0], ids[:, 0], expert_map=expert_map)
    assert rows[0].isnan().all() and not rows[1:3].any() and rows[3:].isfinite().all()


WIDE, NARROW = moe.PackedWeight.zeros((3, 64, 128)), moe.PackedWeight.zeros((3, 128, 64))
X, IDS = torch.zeros(5, 128), torch.zeros(5, 2, dtype=torch.int32)
GOOD = dict(x=X, gate=WIDE, up=WIDE, down=NARROW, expert_ids=IDS, weights=torch.ones(5, 2))


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(x=X.tolist()), TypeError, "x is a list"),
        (dict(x=X.double()), TypeError, "x has dtype torch.float64"),
        (dict(x=X[:, :64]), ValueError, r"x has shape \[5, 64\]; accepted: \[tokens, 128\]"),
        (dict(gate=X), TypeError, "gate is a Tensor; accepted: a PackedWeight"),
        (dict(gate=WIDE[0]), ValueError, "gate has shape"),
        (dict(up=WIDE[:2]), ValueError, "up has shape"),
        (dict(down=WIDE), ValueError, r"down has shape \[3, 64, 128\]; accepted: \[3, 128, 64\]"),
        (dict(down=NARROW.to("meta")), ValueError, "down is on meta"),
        (dict(expert_ids=IDS.float()), TypeError, "expert_ids has dtype"),
        (dict(expert_ids=IDS[:4]), ValueError, "expert_ids has shape"),
        (dict(weights=None), TypeError, "weights is a NoneType"),
        (dict(weights=torch.ones(5, 3)), ValueError, "weights has shape"),
        (dict(weights=IDS), TypeError, "weights has dtype"),
        (dict(activation="relu"), ValueError, "activation is 'relu'"),
        (dict(up_bias=torch.zeros(64)), ValueError, "up_bias has shape"),
        (dict(up_bias=torch.zeros(3, 64, requires_grad=True)), ValueError, "no backward for up_bias"),
        (dict(expert_map=IDS), ValueError, "expert_map has shape"),
        (dict(expert_map=[0, 1]), TypeError, "expert_map is a list"),
    ],
)
def test_bad_input_to_experts_is_named(change, error, message):
    with pytest.raises(error, match=message):
        moe.experts(**GOOD | change)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: moe.linear(X, WIDE), "weight has shape"),
        (lambda: moe.linear(X, NARROW[0]), r"x has shape \[5, 128\]; accepted: \[..., 64\]"),
        (lambda: moe.linear(X, WIDE[0], X[0]), "bias has shape"),
        (lambda: moe.indexed_linear(X, WIDE, IDS), "expert_ids has shape"),
        (lambda: moe.indexed_linear(X, WIDE[0], IDS[:, 0]), "weight has shape"),
        (lambda: moe.indexed_linear(X, moe.PackedWeight.zeros((2049, 1, 128)), IDS[:, 0]), "experts is 2049"),
        (lambda: moe.indexed_mlp(X, WIDE, WIDE, NARROW, IDS), "expert_ids has shape"),
        (lambda: moe.embedding(IDS, WIDE), "weight has shape"),
        (lambda: moe.embedding(IDS, WIDE[0], torch.int8), "dtype is torch.int8"),
    ],
)
def test_other_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
