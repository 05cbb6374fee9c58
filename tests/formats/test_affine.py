import pytest
import torch

from fusewright.formats import affine


@pytest.mark.parametrize("bits", affine.BITS)
def test_a_row_is_one_little_endian_stream(bits):
    codes = torch.randint(2**bits, (3, 96), dtype=torch.uint8)
    words = affine.pack(codes, bits)
    for row, packed in zip(codes.tolist(), words.tolist(), strict=True):
        stream = sum(code << (index * bits) for index, code in enumerate(row))
        assert [word % 2**32 for word in packed] == [(stream >> (32 * index)) % 2**32 for index in range(3 * bits)]
    assert torch.equal(affine.unpack(words, bits), codes)
    assert torch.equal(affine.unpack(words.T.contiguous().T.view(torch.uint32), bits), codes)


@pytest.mark.parametrize("bits", affine.BITS)
@pytest.mark.parametrize("value", [0.0, 0.3, -7.0])
def test_a_constant_group_is_kept(bits, value):
    values = torch.full((1, 32), value, dtype=torch.bfloat16)
    assert torch.equal(affine.decode(*affine.encode(values, bits, 32)).bfloat16(), values)


def test_one_bit_splits_a_gaussian_near_its_best():
    values = torch.randn(64, 128)
    error = (affine.decode(*affine.encode(values, 1, 128)) - values).square().mean()
    assert error < 1.03 * (1 - 2 / torch.pi)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_spoils_only_its_group(poison):
    values = torch.randn(1, 64)
    values[0, 3] = poison
    decoded = affine.decode(*affine.encode(values, 8, 32))
    assert not decoded[0, 3].isfinite()
    torch.testing.assert_close(decoded[0, 32:], values[0, 32:], atol=0.02, rtol=0)


@pytest.mark.parametrize("bits", affine.BITS)
def test_importance_lowers_the_weighted_error(bits):
    generator = torch.Generator().manual_seed(0)
    values, importance = torch.randn(64, 128, generator=generator), (2 * torch.randn(128, generator=generator)).exp()
    plain, weighted = (
        ((affine.decode(*affine.encode(values, bits, 64, each)) - values).square() * importance).sum()
        for each in (None, importance)
    )
    assert weighted < 0.7 * plain
