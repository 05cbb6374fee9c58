import pytest
import torch

from fusewright.formats import mxfp4

SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def test_codes_and_scales_decode_to_their_defined_values():
    assert torch.equal(mxfp4.decode_e2m1(torch.arange(16, dtype=torch.uint8)), torch.cat([SIZES, -SIZES]))
    scales = torch.arange(256).to(torch.uint8)
    expected = scales.view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(mxfp4.decode_e8m0(scales), expected, rtol=0, atol=0, equal_nan=True)


def test_encoding_takes_the_nearest_code_and_the_even_one_in_a_tie():
    values = torch.rand(10_000) * 8
    assert torch.equal(mxfp4.encode_e2m1(values).long(), (values[:, None] - SIZES).abs().argmin(-1))
    ties = (SIZES[1:] + SIZES[:-1]) / 2
    assert mxfp4.encode_e2m1(ties).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert mxfp4.encode_e2m1(-ties).tolist() == [8, 10, 10, 12, 12, 14, 14]


def test_the_even_column_is_the_low_nibble():
    values = torch.zeros(32)
    values[:2] = torch.tensor([1.0, -12.0])
    packed, scales = mxfp4.encode(values)
    assert packed.tolist() == [0xF1] + [0] * 15
    assert scales.tolist() == [128]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_peak_stays_finite_and_close(dtype):
    peaks = torch.arange(1 << 15, dtype=torch.int32).short().view(dtype)
    peaks = peaks[peaks.isfinite()]
    decoded = mxfp4.decode(*mxfp4.encode(peaks[:, None].expand(-1, 32)))[:, 0]
    assert decoded.to(dtype).isfinite().all()
    assert ((decoded - peaks.float()).abs() <= (peaks.float() / 4).clamp(min=2.0**-129)).all()


@pytest.mark.parametrize("top", [8, 6, 4], ids=["floor", "ceiling of peak over 6", "ceiling"])
@pytest.mark.parametrize("freedom", [3.0, 1000.0], ids=["outliers", "gaussian"])
def test_the_scale_rule_has_less_error_than_the_other_standard_ones(top, freedom):
    values = torch.distributions.StudentT(freedom).sample((4000, 32)) * 2 ** torch.rand(4000, 1)
    scales = 2 ** (values.abs().amax(-1, keepdim=True) / top).log2().ceil()
    other = mxfp4.decode_e2m1(mxfp4.encode_e2m1(values / scales)) * scales
    assert (mxfp4.decode(*mxfp4.encode(values)) - values).norm() < (other - values).norm()


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_bad_value_spoils_only_its_block(bad):
    values = torch.full((64,), 3.0)
    values[3] = bad
    decoded = mxfp4.decode(*mxfp4.encode(values))
    assert decoded[:32].isnan().all()
    assert (decoded[32:] == 3).all()
