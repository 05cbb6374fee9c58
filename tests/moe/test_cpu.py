"""The `cpu` backend, and the order that it keeps weights in."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import fusewright
from fusewright import moe
from fusewright.formats import affine
from fusewright.harness.families.moe.trials import MXFP4, Format, random_weight
from fusewright.harness.inputs import Inputs
from fusewright.moe import cpu_layout, dense
from fusewright.moe.gemm import cpu, reference
from fusewright.runtime import internals
from fusewright.runtime.backends import CannotServe

pytestmark = pytest.mark.skipif(internals.int4_kernel() is None, reason="PyTorch has no fast int4 kernel here")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = [Format(bits, 64, dtype) for bits in affine.BITS for dtype in (BF16, FP16)]
FORMATS += [Format(4, 32, FP32), Format(8, 128, FP32), Format(4, 128)]


@pytest.fixture
def device():
    return torch.device("cpu")


def served(function, *arguments, by="cpu", **options):
    with fusewright.trace() as calls:
        out = function(*arguments, **options)
    assert [call.backend for call in calls] == [by]
    return out


def assert_close(out, exact, limit=5e-3):
    assert out.shape == exact.shape and out.is_contiguous()
    assert ((out.double() - exact).norm(dim=-1) <= limit * exact.norm(dim=-1)).all()


def from_parts(codes, scales, biases, bits):
    """The weight, and its values from the parts themselves, so that no layout has a hand in them."""
    values = codes.double().unflatten(-1, (scales.shape[-1], -1)) * scales.double()[..., None] + biases[..., None]
    return moe.PackedWeight.from_mlx(affine.pack(codes, bits), scales, biases, bits), values.flatten(-2)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_small_weights_beside_an_outlier_stay_accurate(format, dtype):
    """Column 0 is huge, so the others lie at the near end of their group's range, far from the kernel's zero."""
    bits, group_size, kind = format
    codes = torch.randint(2, (70, 256), dtype=torch.uint8) * (torch.rand(70, 256) < 0.01)
    codes[:, ::group_size] = 2**bits - 1
    scales = torch.randn(70, 256 // group_size)
    weight, values = from_parts(codes, scales.to(kind), (scales * torch.randn_like(scales) / 8).to(kind), bits)
    x = torch.stack([torch.randn(256), torch.rand(256) + 4, torch.eye(256)[5] * 300 + torch.randn(256)]).to(dtype)
    x[:, ::group_size] = 0
    for rows in x, x.repeat(60, 1):
        assert_close(served(moe.linear, rows, weight), rows.double() @ values.T)


def test_8_bit_weights_far_below_their_scale_keep_their_value():
    """Two zeros in bf16 would hold only 16 bits of 136 × scale + bias."""
    scales, biases = torch.ones(64, 1), torch.linspace(0.01, 0.02, 64)[:, None]
    x = torch.ones(1, 64, dtype=BF16)
    weight, values = from_parts(torch.zeros(64, 64, dtype=torch.uint8), 1.01 * scales, biases, 8)
    assert_close(served(moe.linear, x, weight), x.double() @ values.T)


@pytest.mark.parametrize("kind", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("bits", affine.BITS)
def test_inputs_whose_mean_is_not_zero(bits, kind):
    """An error that a group's weights share adds up over such rows."""
    x = torch.randn(160, 1024)
    x[0::4], x[1::4], x[2::4] = x[0::4].relu(), x[1::4] + 3, 1
    for group_size in affine.GROUP_SIZES:
        weight = moe.PackedWeight.quantize((torch.randn(128, 1024) * 0.02).to(kind), bits, group_size)
        values = weight.tiled().dequantize().double()
        for rows in x[:4].half(), x[:4].bfloat16(), x.bfloat16():
            assert_close(served(moe.linear, rows, weight), rows.double() @ values.T)


@pytest.mark.parametrize("scale", [-1e-7, 0.0, 1e-30, -3.0])
@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_odd_scales(bits, scale):
    codes, x = torch.randint(2**bits, (64, 128), dtype=torch.uint8), torch.randn(5, 128).bfloat16()
    for size in 1.0, abs(scale):
        weight, values = from_parts(
            codes, torch.full((64, 2), scale).bfloat16(), (torch.randn(64, 2) * size).to(BF16), bits
        )
        assert_close(served(moe.linear, x, weight), x.double() @ values.T)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("tokens", [1, 9, 200])
@pytest.mark.parametrize("format", [Format(3), Format(4), Format(4, 32, FP16), Format(6)], ids=str)
def test_expert_layers(make_layer, inputs, format, tokens, dtype):
    layer = make_layer(experts=5, hidden=192, inner=64, format=format)
    (gate, up, down), (x, ids, weights) = layer.matrices, layer.batch(tokens, 4, dtype)
    for first in [4, 0, 3, 1], [2, 0, 2, 1]:
        ids[0] = torch.tensor(first)
        layer.assert_right(served(moe.experts, x, gate, up, down, ids, weights), x, ids, weights)

    ids[0, 1], weights[0, 1], expert_map = 6, torch.nan, torch.tensor([4, -1, 0, 2, 1, 3])
    biases, slots = [inputs.normal(5, size) for size in (64, 64, 192)], reference.slots_of(ids, expert_map, 5)
    options = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True), expert_map=expert_map)
    exact = reference.experts(x.double(), gate, up, down, slots, weights, "gelu", biases)
    assert_close(served(moe.experts, x, gate, up, down, ids, weights, activation="gelu", **options), exact, 1e-2)
    exact = reference.indexed_mlp(x.double(), gate, up, down, slots[:, 0], "silu", biases)
    assert_close(served(moe.indexed_mlp, x, gate, up, down, ids[:, 0], **options), exact, 1e-2)
    exact = reference.indexed_linear(x.double(), up, reference.slots_of(ids[:, 1], None, 5), biases[1])
    assert_close(served(moe.indexed_linear, x, up, ids[:, 1], bias=biases[1]), exact)


def test_a_token_gets_the_same_bits_in_any_batch(layer):
    x, ids, weights = layer.batch(7, 3)
    x[1] = torch.nan
    together = moe.experts(x, *layer.matrices, ids, weights)
    assert torch.equal(together[4:5], moe.experts(x[4:5], *layer.matrices, ids[4:5], weights[4:5]))


def test_an_expert_may_pass_fp16s_range(layer):
    x, ids, weights = layer.batch(2, dtype=FP16)
    x, weights = x * 500, weights / 100
    assert layer.exact(x, ids, weights * 100).abs().max() > 65_504
    layer.assert_right(served(moe.experts, x, *layer.matrices, ids, weights), x, ids, weights)


def test_views_and_results_that_are_written_to(inputs):
    weight, x = random_weight(inputs, Format(), 70, 128), inputs.normal(128, 3, 2, dtype=BF16).permute(2, 1, 0)
    strided = moe.PackedWeight(weight.codes, torch.stack([weight.factors] * 2, -2)[..., 0, :], weight.shape)
    assert torch.equal(served(moe.linear, x, strided), moe.linear(x.contiguous(), weight))
    served(moe.linear, x.requires_grad_(), weight).mul_(2).sum().backward()
    assert_close(x.grad.contiguous(), 2 * weight.dequantize().double().sum(0).expand_as(x))


@pytest.mark.parametrize("bits", [4, 8])
def test_operands_past_the_kernels_offsets_go_in_pieces(monkeypatch, inputs, bits):
    weight, x = random_weight(inputs, Format(bits), 200, 128), inputs.normal(70, 128, dtype=BF16)
    whole, kernel, sizes = moe.linear(x[None], weight)[0], internals.int4_kernel(), []

    def multiply(x, codes, *rest):
        sizes.extend([x.numel(), 2 * codes.numel(), len(x) * len(codes)])
        return kernel.multiply(x, codes, *rest)

    monkeypatch.setattr(cpu, "MAX_ELEMENTS", 16_384)
    monkeypatch.setattr(internals, "int4_kernel", lambda: kernel._replace(multiply=multiply))
    assert torch.equal(moe.linear(x, weight), whole) and max(sizes) == 16_384


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_both_orders_hold_the_same_weight(inputs, format):
    weight, ids = random_weight(inputs, format, 2, 70, 256), torch.tensor([[69, 0, 33], [64, 33, 17]])
    tiled = weight.tiled()
    assert cpu_layout.holds(weight.codes) and not cpu_layout.holds(tiled.codes)
    assert torch.equal(tiled.dequantize(), weight.dequantize())
    back = tiled.for_device()
    assert torch.equal(back.codes, weight.codes) and torch.equal(
        back.factors.view(torch.uint8), weight.factors.view(torch.uint8)
    )
    assert torch.equal(served(moe.embedding, ids, weight[1], FP32), tiled.dequantize()[1, ids])


@pytest.mark.parametrize("outlier", [1, 30, -1000])
def test_quantised_weights_take_no_more_memory_than_their_checkpoint(outlier):
    values = torch.randn(2, 128, 256)
    values[..., 3] *= outlier
    values[0, 5], values[0, 6] = 0, 0.3
    weight = moe.PackedWeight.quantize(values.bfloat16())
    held = sum(part.untyped_storage().nbytes() for part in (weight.codes, weight.factors))
    assert cpu_layout.holds(weight.codes) and held == sum(tensor.nbytes for tensor in weight.to_mlx())


@pytest.mark.parametrize("kind", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("bits", affine.BITS)
def test_each_format_takes_the_memory_that_the_docs_give(bits, kind):
    weight = moe.PackedWeight.quantize(torch.randn(2, 64, 256).to(kind), bits)
    held = sum(part.untyped_storage().nbytes() for part in vars(weight).values() if isinstance(part, torch.Tensor))
    per_weight = (9.5 if bits > 4 else 4.5 if kind == BF16 else 5.5) + 0.5 * (kind == FP32) + 0.5 * (bits == 8)
    assert cpu_layout.holds(weight.codes) and held == weight.nbytes == 2 * 64 * 256 * per_weight / 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_follows_its_module_whatever_values_are_loaded(inputs, mode):
    plain, corrected = (
        moe.PackedWeight.quantize(torch.randn(2, 64, 128).bfloat16()),
        random_weight(inputs, Format(), 2, 64, 128),
    )
    assert plain.nbytes < corrected.nbytes
    module, x = moe.IndexedLinear(given := copy.deepcopy(plain)), inputs.normal(2, 128, dtype=BF16)
    taken, part, ids = module.packed, given[1], torch.tensor([1, 0])
    module.half()
    for new in corrected, corrected, plain:
        with mode():
            module.load_state_dict(moe.IndexedLinear(new).state_dict())
        assert all(torch.equal(each.dequantize(), new.dequantize()) for each in (given, taken, module.packed))
        assert torch.equal(served(module, x, ids), moe.indexed_linear(x, new, ids))
        assert torch.equal(part.dequantize(), plain[1].dequantize())


def test_new_weights_are_used_at_once(inputs):
    """The second and third need a correction, and so have other shapes in memory."""
    first, *others = (
        moe.PackedWeight.quantize(inputs.normal(64, 128, dtype=kind)) for kind in (BF16, BF16, FP16, FP16, BF16)
    )
    module, x = moe.Linear(first), inputs.normal(2, 128, dtype=BF16)
    for weight in others:
        module(x)
        module.load_state_dict(moe.Linear(weight).state_dict())
        assert torch.equal(served(module, x), moe.linear(x, weight))
    module.factors.mul_(2)
    assert torch.equal(module(x), 2 * moe.linear(x, others[-1]))


def test_a_module_from_the_meta_device_loads_into_the_cpus_order(inputs):
    source, x = moe.Linear(random_weight(inputs, Format(), 64, 128)), inputs.normal(2, 128, dtype=BF16)
    module = copy.deepcopy(source).to("meta").to_empty(device="cpu")
    module.load_state_dict(source.state_dict())
    assert torch.equal(served(module, x), source(x))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [Format(3), Format(4), Format(4, 32, FP16), Format(8, 64, FP32)], ids=str)
def test_to_a_gpu_and_back(format):
    weight, x = random_weight(Inputs(torch.device("cpu")), format, 70, 128), torch.randn(3, 128).bfloat16()
    module, exact = moe.Linear(weight), x.double() @ weight.dequantize().double().T
    before = module(x)
    assert torch.equal(module.cuda().codes, weight.to("cuda").codes) and not cpu_layout.holds(module.codes)
    assert_close(module(x.cuda()).cpu(), exact)
    module.load_state_dict(moe.Linear(weight).state_dict())
    assert torch.equal(served(module.cpu(), x), before)
    moved_by_hand = moe.PackedWeight(weight.codes.cuda(), weight.factors.cuda(), weight.shape)
    assert_close(moe.linear(x.cuda(), moved_by_hand).cpu(), exact)


def test_the_reference_serves_the_rest(inputs):
    weight, x = random_weight(inputs, Format(), 64, 128), inputs.normal(2, 128, dtype=BF16)
    for rows, other in (x.float(), weight), (x, weight.tiled()), (x, random_weight(inputs, MXFP4, 64, 128)):
        assert_close(served(moe.linear, rows, other, by="reference"), rows.double() @ other.dequantize().double().T)
    with fusewright.backend("reference"):
        served(moe.linear, x, weight, by="reference")
    with fusewright.backend("cpu"):
        served(moe.linear, x, weight)
        with pytest.raises(CannotServe, match="its tensors are on cuda"):
            fusewright.runtime.backends.target_for("moe.linear", torch.device("cuda"))


def test_indices_are_checked(layer):
    with pytest.raises(ValueError, match="ids holds 64"):
        moe.embedding(torch.tensor([64]), layer.matrices[0][0])
    x, ids, weights = layer.batch(1)
    with pytest.raises(ValueError, match="expert_map holds 9"):
        moe.experts(x, *layer.matrices, ids, weights, expert_map=torch.tensor([0, 9, 1]))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_expert_layer_and_its_gradient_under_autocast(layer, dtype):
    layer.matrices = [moe.PackedWeight.quantize(matrix.dequantize(BF16)) for matrix in layer.matrices]
    x, ids, weights = layer.batch(3, dtype=dtype)
    wide, exact = x.float().requires_grad_(), x.double().requires_grad_()
    with torch.autocast("cpu", dtype):
        out = served(moe.experts, wide, *layer.matrices, ids, weights)
        out.backward(x)
    layer.assert_right(out.detach(), x, ids, weights)
    layer.exact(exact, ids, weights).backward(x.double())
    assert_close(wide.grad, exact.grad, 1e-2)


def test_autocast_and_compile(inputs):
    module, x = moe.Linear(random_weight(inputs, Format(4, 64, FP32), 70, 128)), inputs.normal(2, 3, 128)
    with torch.autocast("cpu", BF16):
        assert torch.equal(served(module, x), expected := module(x.bfloat16()))
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(x.bfloat16()), expected)


@pytest.mark.parametrize("kinds", [[Format(3)] * 2, [MXFP4] * 2], ids=str)
def test_cat(inputs, kinds):
    for rows in 16, 20:
        weights = [random_weight(inputs, kind, 2, rows, 64) for kind in kinds]
        for given in weights, [each.tiled() for each in weights]:
            assert torch.equal(
                moe.PackedWeight.cat(given).dequantize(), torch.cat([w.dequantize() for w in weights], 1)
            )
    with pytest.raises(ValueError, match="differ only in their rows"):
        moe.PackedWeight.cat([weights[0], random_weight(inputs, Format(8), 2, 16, 64)])


@pytest.mark.parametrize("ids", [[[2, 0]], [[1, 1], [-1, 0], [3, 1]], [[-1, 3]]], ids=str)
def test_dense_tables_and_their_gradients(layer, ids):
    ids = torch.tensor(ids)
    x, _, weights = layer.batch(len(ids), dtype=FP32)
    leaves = [each.requires_grad_() for each in (x, *(matrix.dequantize() for matrix in layer.matrices), weights)]
    x, gate, up, down, weights = leaves
    inner = reference.activate(*(torch.einsum("tkih,th->tki", w[ids % 3], x) for w in (gate, up)), "silu")
    exact = torch.einsum("tkhi,tki,tk->th", down[ids % 3], inner, weights * (ids % 3 == ids))
    out = dense.experts(x, gate, up, down, ids, weights)
    found, wanted = ((each, *torch.autograd.grad(each.square().sum(), leaves)) for each in (out, exact))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, dict(renormalize=False, scale=2.5), dict(scoring="top_k_softmax")], ids=str)
def test_one_token_is_routed_as_in_a_batch(options):
    logits = torch.randint(-3, 4, (5, 40)).bfloat16()  # with many ties
    logits[1] *= 1000
    logits[2, 7], logits[3], logits[4, ::2] = torch.nan, torch.nan, -torch.inf
    alone = [
        torch.cat(each) for each in zip(*(served(moe.route, row[None], 6, **options) for row in logits), strict=True)
    ]
    torch.testing.assert_close(alone, list(served(moe.route, logits, 6, by="reference", **options)), equal_nan=True)


ELSEWHERE = """
import torch, fusewright
weight, x = fusewright.moe.PackedWeight.quantize(torch.randn(70, 128).bfloat16()), torch.randn(3, 128).bfloat16()
with fusewright.trace() as calls:
    out, exact = fusewright.moe.linear(x, weight), x.float() @ weight.dequantize().T
assert (out - exact).norm() < 5e-3 * exact.norm()
assert torch.equal(fusewright.moe.embedding(torch.arange(70), weight), weight.dequantize().bfloat16())
print(calls[0].backend)
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512 to step down from")
@pytest.mark.parametrize("capability, backend", [("avx2", "cpu"), ("default", "reference")])
def test_other_instruction_sets(capability, backend):
    variables = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    done = subprocess.run([sys.executable, "-c", ELSEWHERE], env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == backend, done.stderr
