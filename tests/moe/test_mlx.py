"""Against MLX itself, in fp32: its 16-bit dequantisation rounds twice."""

import numpy
import pytest
import torch

from fusewright import moe
from fusewright.harness import accuracy
from fusewright.harness.families.moe.checks import FORMATS

mx = pytest.importorskip("mlx.core")
DTYPES = {torch.bfloat16: mx.bfloat16, torch.float16: mx.float16, torch.float32: mx.float32}


def to_mlx(tensor):
    if tensor.is_floating_point():
        return mx.array(tensor.float().cpu().numpy()).astype(DTYPES[tensor.dtype])
    return mx.array(tensor.cpu().numpy())


def to_torch(array):
    for dtype, theirs in DTYPES.items():
        if array.dtype == theirs:
            return torch.from_numpy(numpy.array(array.astype(mx.float32))).to(dtype)
    return torch.from_numpy(numpy.array(array))


def options_of(format):
    mode = "mxfp4" if format.dtype == torch.uint8 else "affine"
    return dict(bits=format.bits, group_size=format.group_size, mode=mode)


def widened(arrays):
    return [array.astype(mx.float32) if array.dtype in DTYPES.values() else array for array in arrays]


def dequantized(arrays, format):
    return to_torch(mx.dequantize(*widened(arrays), **options_of(format), dtype=mx.float32))


def weights_like_a_models(dtype, *shape):
    dense = torch.randn(shape) * torch.randn(shape).exp() * 0.02
    dense[..., 0, :], dense[..., 1, :], dense[..., 2, :] = 0, 0.25, dense[..., 2, :].abs() + 1
    return dense.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_weights_pass_both_ways_with_no_more_error(format, dtype):
    dense, options = weights_like_a_models(dtype, 2, 19, 3 * format.group_size), options_of(format)
    packed = mx.quantize(to_mlx(dense), **options)
    theirs = moe.PackedWeight.from_mlx(*map(to_torch, packed), bits=format.bits).dequantize()
    torch.testing.assert_close(theirs, dequantized(packed, format), rtol=0, atol=2e-7)

    weight = moe.PackedWeight.quantize(dense, **options)
    ours = dequantized([to_mlx(tensor) for tensor in weight.to_mlx() if tensor is not None], format)
    torch.testing.assert_close(weight.dequantize(), ours, rtol=0, atol=2e-7)
    our_errors, their_errors = ((v - dense).unflatten(-1, (3, -1)).norm(dim=-1) for v in (ours, theirs))
    assert (our_errors <= their_errors + 1e-6).all()


@pytest.mark.parametrize("format", [FORMATS[6], FORMATS[-1]], ids=str)
def test_indexed_linear_is_gather_qmm(single_kernel_backend, device, format):
    packed = mx.quantize(to_mlx(weights_like_a_models(torch.bfloat16, 2, 32, 128)), **options_of(format))
    x, ids = torch.randn(5, 128).bfloat16(), torch.tensor([1, 0, 0, 1, 1], dtype=torch.int32)
    theirs = mx.gather_qmm(to_mlx(x.float())[:, None], *widened(packed), rhs_indices=to_mlx(ids), **options_of(format))
    weight = moe.PackedWeight.from_mlx(*map(to_torch, packed), bits=format.bits).to(device)
    ours = moe.indexed_linear(x.to(device), weight, ids.to(device))
    assert accuracy.relative_error(ours.cpu(), to_torch(theirs)[:, 0]).max() <= accuracy.PRODUCT


def test_state_dicts_pass_both_ways():
    nn = pytest.importorskip("mlx.nn")
    theirs, ours = nn.QuantizedLinear(128, 24, bits=3), moe.Linear(moe.PackedWeight.zeros((24, 128)), torch.zeros(24))
    theirs.bias = mx.random.normal((24,))
    ours.load_state_dict({name: to_torch(array) for name, array in theirs.parameters().items()})
    twin = nn.QuantizedLinear(128, 24, bits=3)
    twin.load_weights([(name, to_mlx(tensor)) for name, tensor in ours.state_dict().items()])
    x = torch.randn(3, 128)
    for module in theirs, twin:
        torch.testing.assert_close(ours(x), to_torch(module(to_mlx(x))))
