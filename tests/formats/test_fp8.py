import pytest
import torch

from fusewright.formats import fp8


def test_encoding_saturates_and_keeps_nan():
    values = torch.tensor([1e30, -torch.inf, 2 * 449.0, 3.0, torch.nan])
    scale = torch.tensor(2.0)
    decoded = fp8.decode(fp8.encode(values, scale), scale)
    assert decoded[:4].tolist() == [896.0, -896.0, 896.0, 3.0]
    assert decoded[4].isnan()


@pytest.mark.parametrize(
    ("values", "scale"),
    [([1.0, -896.0], 2.0), ([torch.nan, torch.inf, 224.0], 0.5), ([0.0, 0.0], 1.0), ([], 1.0), ([1e-40], 2.0**-126)],
)
def test_tensor_scale_follows_the_largest_finite_value(values, scale):
    assert fp8.tensor_scale(torch.tensor(values)).item() == scale


def test_a_row_is_codes_then_scales_then_bf16():
    scales = torch.tensor([1.0, 0.5, 4.0, 2.0**-20])
    codes = torch.randn(4, 128).to(torch.float8_e4m3fn).float()
    codes[:, 7] = -448
    rope = torch.randn(64).bfloat16()
    values = torch.cat([(codes * scales[:, None]).flatten(), rope.float()])

    row = fp8.pack_rows(values, 512)
    assert row.shape == (656,)
    assert torch.equal(row[:512].view(torch.float8_e4m3fn).float(), codes.flatten())
    assert torch.equal(row[512:528].view(torch.float32), scales)
    assert torch.equal(row[528:].view(torch.bfloat16), rope)
    assert torch.equal(fp8.unpack_rows(row, 512), values)


def test_blocks_keep_their_precision_over_the_range_of_bf16():
    values = (torch.rand(240, 128) * 2.0 ** torch.arange(-112, 128)[:, None]).bfloat16()
    values[-1, 0] = torch.finfo(torch.bfloat16).max
    error = fp8.decode_blocks(*fp8.encode_blocks(values)).double() - values.double()
    assert (error.abs().amax(-1) <= values.double().amax(-1) / 28).all()  # half a step of 32, out of 448


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_only_its_block(bad):
    values = torch.full((256,), 448.0)
    values[3] = bad
    decoded = fp8.decode_blocks(*fp8.encode_blocks(values))
    assert decoded[:128].isnan().all()
    assert (decoded[128:] == 448).all()
