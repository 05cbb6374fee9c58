import enum
import importlib.machinery
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import layer_norm, linear

import fusewright
from fusewright.compat import cuequivariance
from fusewright.compat.cuequivariance import TriMulPrecision, triangle_attention, triangle_multiplicative_update
from fusewright.harness import accuracy
from fusewright.harness.benchmarking import Bench
from fusewright.harness.cases import BenchCase
from fusewright.harness.families.pairformer.attention_checks import FP32, Attention
from fusewright.harness.families.trimul.benchmarks import Update
from fusewright.harness.families.trimul.problems import whole_error
from fusewright.harness.inputs import BulkInputs, Inputs

SHAPES = dict(norm_in=(32,), p_in=(128, 32), g_in=(128, 32), norm_out=(64,), p_out=(32, 64), g_out=(32, 32))


@pytest.fixture
def arguments(device):
    """In the order of the documented signature."""
    found = dict(
        x=torch.randn(2, 5, 5, 32, device=device), direction="incoming", mask=torch.rand(2, 5, 5, device=device)
    )
    for name, shape in SHAPES.items():
        found[f"{name}_weight"] = torch.randn(shape, device=device) * (0.2 if len(shape) == 2 else 1)
        found[f"{name}_bias"] = torch.randn(shape[0], device=device)
    return found


def plain(x, direction, mask, eps, **w):
    def project(name, values):
        return linear(values, w[f"{name}_weight"], w[f"{name}_bias"])

    x = layer_norm(x, (32,), w["norm_in_weight"], w["norm_in_bias"], eps)
    a, b = (project("p_in", x) * project("g_in", x).sigmoid() * mask[..., None]).chunk(2, -1)
    t = torch.einsum("bikd,bjkd->bijd" if direction == "outgoing" else "bkid,bkjd->bijd", a, b)
    t = layer_norm(t, (64,), w["norm_out_weight"], w["norm_out_bias"], eps)
    return project("p_out", t) * project("g_out", x).sigmoid()


def test_results_and_gradients(arguments):
    leaves = [value.requires_grad_() for name, value in arguments.items() if name not in ("direction", "mask")]
    ours, exact = triangle_multiplicative_update(*arguments.values(), 0.01, "IEEE"), plain(**arguments, eps=0.01)
    found, wanted = ((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in (ours, exact))
    assert max(map(whole_error, found, wanted)) < accuracy.SINGLE_PRECISION


def test_precisions(arguments):
    matrices = {name: value for name, value in arguments.items() if "norm" not in name and "bias" not in name}
    member = enum.Enum("TriMulPrecision", ["IEEE"]).IEEE
    with fusewright.backend("reference"):
        exact = triangle_multiplicative_update(**matrices, precision=member)
        rounded = triangle_multiplicative_update(**matrices, precision="bfloat16")
    assert rounded.dtype == torch.bfloat16 and 0 < whole_error(rounded, exact) < accuracy.CHAIN


@pytest.fixture
def matmul():
    """PyTorch's settings for fp32 products, which are put back afterwards."""
    settings = torch.backends.cuda.matmul
    overall, own, on_cpu = torch.get_float32_matmul_precision(), settings.fp32_precision, torch.backends.mkldnn.matmul
    before = on_cpu.fp32_precision
    yield settings
    torch.set_float32_matmul_precision(overall)
    settings.fp32_precision, on_cpu.fp32_precision = own, before


@pytest.fixture
def chosen(monkeypatch, arguments):
    """Our precision for a call, and the dtype that x has by then."""
    monkeypatch.setattr(cuequivariance, "triangle_multiplication", lambda x, *_, precision, **__: (precision, x.dtype))
    return lambda **changes: triangle_multiplicative_update(**arguments | changes)


@pytest.mark.parametrize(
    "names, expected",
    [
        ([None, "none", "NONE", -1, TriMulPrecision.NONE], ("full", torch.float32)),
        (["default", 0, "TF32", 1, TriMulPrecision.DEFAULT], ("half", torch.float32)),
        (["tf32x3", 2, "ieee", 3, TriMulPrecision.TF32x3], ("full", torch.float32)),
        (["bf16", "BFLOAT16", 5, TriMulPrecision.BFLOAT16], ("half", torch.bfloat16)),
    ],
)
def test_every_spelling_of_a_precision(chosen, names, expected):
    assert {chosen(precision=name) for name in names} == {expected}


def test_the_default_is_16_bits_for_a_16_bit_call(chosen, arguments, device):
    assert chosen(x=arguments["x"].half()) == ("half", torch.float16)
    with torch.autocast(device.type, torch.bfloat16):
        assert chosen() == ("half", torch.float32)


@pytest.mark.parametrize("setting, on, off", [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")])
def test_the_default_follows_pytorchs_tf32_setting(chosen, matmul, setting, on, off):
    for value, expected in (on, "half"), (off, "full"):
        setattr(matmul, setting, value)
        assert chosen()[0] == expected and chosen(precision="ieee")[0] == "full"


def test_a_compiled_call_follows_the_tf32_setting(arguments, matmul):
    operands = []

    def note(graph, inputs):
        operands.extend(node.args[-3] for node in graph.graph.nodes if "triangle_multiplication" in str(node.target))
        return graph

    compiled = torch.compile(triangle_multiplicative_update, fullgraph=True, backend=note)
    with fusewright.backend("reference"):
        for matmul.allow_tf32 in False, True:
            compiled(**arguments)
    assert operands == [torch.float32, torch.float16]


def test_the_kernels_give_fp32s_accuracy_by_default(arguments, single_kernel_backend):
    exact = plain(**arguments, eps=1e-5)
    assert whole_error(triangle_multiplicative_update(**arguments), exact) < accuracy.SINGLE_PRECISION


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(p_in_weight=None), TypeError, "p_in_weight is a NoneType"),
        (dict(g_in_bias=torch.zeros(5)), ValueError, r"g_in_bias has shape \[5\]"),
        (dict(precision="fp8"), ValueError, "precision is 'fp8'"),
        (dict(precision=4), ValueError, "precision is 4"),
        (dict(precision=True), ValueError, "precision is True"),
        (dict(direction="both"), ValueError, "direction is 'both'"),
    ],
)
def test_bad_input(arguments, change, error, message):
    with pytest.raises(error, match=message):
        triangle_multiplicative_update(**arguments | change)


def test_the_benchmarks_give_the_peer_the_same_problem(monkeypatch):
    package = SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("cuequivariance_ops_torch", None))
    monkeypatch.setitem(sys.modules, "cuequivariance_ops_torch", package)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", cuequivariance)
    case = BenchCase("case", Update(8, 32, 64, direction="incoming", training=True))
    measured = Bench(BulkInputs(torch.device("cpu"))).measure("trimul", case)
    assert measured.ours.problem is None and measured.peers["cuEquivariance"].problem is None


def test_attention_takes_four_dimensions_and_lengths_for_a_mask(device):
    problem = Attention(4, 9, 11, dtype=FP32, bias_dtype=FP32, precision="full").problem(Inputs(device))
    lengths = torch.tensor([11, 3, 0, 7], dtype=torch.int32, device=device).view(1, 4, 1, 1, 1)
    problem = replace(problem, mask=torch.arange(11, device=device) < lengths)
    for attend in (
        lambda *tensors: triangle_attention(*[t[0] for t in tensors]),
        lambda *tensors: triangle_attention(*tensors[:4], kv_lengths=lengths),
    ):
        assert accuracy.compare(problem.run(attend), problem.expect()).problem is None


def test_attention_refuses_what_it_cannot_give(device):
    p = Attention(2, 3, 3).problem(Inputs(device))
    with pytest.raises(ValueError, match="return_aux is True"):
        triangle_attention(p.q, p.k, p.v, p.bias, return_aux=True)
    with pytest.raises(ValueError, match="mask and kv_lengths are both given"):
        triangle_attention(p.q, p.k, p.v, p.bias, p.mask, kv_lengths=torch.ones(1, 2, 1, 1, 1, device=device).int())


@pytest.mark.gpu
def test_attention_agrees_with_the_real_library(device):
    """No gradient reaches the rows with no valid key, for which that library's backward is wrong."""
    theirs = pytest.importorskip("cuequivariance_torch").triangle_attention
    problem = Attention(128, 128, 128, heads=4, bias_dtype=FP32, layout="contiguous").problem(Inputs(device))
    problem = replace(problem, d_out=problem.d_out * problem.mask.any(-1, keepdim=True))
    ours, expected = (problem.run(partial(attend, scale=0.15)) for attend in (triangle_attention, theirs))
    for name, tensor in ours.items():
        assert (tensor.shape, tensor.dtype) == (expected[name].shape, expected[name].dtype), name
        assert accuracy.relative_error(tensor.flatten(), expected[name].flatten()) < accuracy.CHAIN, name
