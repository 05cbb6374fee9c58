"""Narrow floats agree with PyTorch bit for bit. With a GPU, the same tests hold it to the same answers."""

import pytest
import torch

from fusewright.runtime.target import target_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def convert(source, out, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(out + index, tl.load(source + index).to(out.dtype.element_ty))


@triton.jit
def combine(left, right, sums, products, less, matrix):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    a, b = tl.load(left + index), tl.load(right + index)
    tl.store(sums + index, a + b)
    tl.store(products + index, a * b)
    tl.store(less + index, a < b)
    tl.store(matrix + index, tl.dot(a, b))


def launch(kernel, *arguments):
    from fusewright.runtime.launch import Launch

    Launch(kernel, arguments[0].device, (1,))(*arguments)


def converted(source, dtype):
    out = torch.empty_like(source, dtype=dtype)
    launch(convert, source, out, len(source))
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_conversions_round_to_even_and_saturate(device, dtype):
    fp8 = dtype.itemsize == 1
    if fp8 and device.type == "cuda" and not target_of(device).has_fp8:
        pytest.skip("needs FP8")
    codes = (
        torch.arange(256, device=device).to(torch.uint8) if fp8 else torch.arange(256, device=device).short() + 16200
    )
    exact = codes.view(dtype).float()
    torch.testing.assert_close(converted(codes.view(dtype), torch.float32), exact, atol=0, rtol=0, equal_nan=True)
    ties = (exact + exact.roll(1)).nan_to_num() / 2
    values = torch.cat([ties, torch.randn(256, device=device) * torch.logspace(-4, 4, 256, device=device)])
    expected = (values.clamp(-448, 448) if fp8 else values).to(dtype)
    assert torch.equal(converted(values, dtype).view(torch.uint8), expected.view(torch.uint8))


def test_bf16_arithmetic(device):
    a, b = torch.randn(2, 16, 16, device=device).bfloat16()
    sums, products, less, matrix = (torch.empty_like(like) for like in (a, a, a.bool(), a.float()))
    launch(combine, a, b, sums, products, less, matrix)
    assert torch.equal(sums, a + b) and torch.equal(products, a * b) and torch.equal(less, a < b)
    torch.testing.assert_close(matrix, a.float() @ b.float())
