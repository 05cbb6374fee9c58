import copy
import io
import pickle

import numpy
import pytest
import torch

from fusewright.formats import affine
from fusewright.harness.families.moe.checks import FORMATS
from fusewright.harness.families.moe.trials import Format, random_weight
from fusewright.moe import PackedWeight, layout


def mlx_tensors(bits, group_size, dtype, *shape):
    """Random bits throughout, so the factors include NaNs of every kind."""
    *outer, columns = shape

    def noise(count, dtype):
        return torch.randint(256, (*outer, count * dtype.itemsize), dtype=torch.uint8).view(dtype)

    biases = None if dtype == torch.uint8 else noise(columns // group_size, dtype)
    return noise(columns * bits // 32, torch.uint32), noise(columns // group_size, dtype), biases


def assert_same_bits(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours is theirs or (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours is theirs or torch.equal(ours.cpu().view(torch.uint8), theirs.cpu().contiguous().view(torch.uint8))


@pytest.mark.parametrize("format", [*FORMATS, Format(3, 32, torch.float16), Format(6, 64, torch.float32)], ids=str)
def test_mlx_tensors_come_back_bit_for_bit(format, device):
    tensors = mlx_tensors(*format, 2, 19, 3 * format.group_size)
    on_device = [tensor if tensor is None else tensor.to(device) for tensor in tensors]
    for known in dict(bits=format.bits), dict(group_size=format.group_size):
        weight = PackedWeight.from_mlx(*on_device, **known)
        assert (weight.shape, weight.bits, weight.group_size) == ((2, 19, 3 * format.group_size), *format[:2])
        assert_same_bits(weight.to_mlx(), tensors)


@pytest.mark.parametrize("bits", affine.BITS)
def test_codes_lie_as_the_layout_describes(bits):
    plain = torch.randint(2**bits, (1, 32, 256), dtype=torch.uint8)
    words = layout.arrange_codes(plain, bits)[0, 1, 1].tolist()  # the second step of the second tile
    whole, spare = divmod(16, bits)
    for place in range(64):
        quad, lane, half = place // 8, place // 2 % 4, place % 2
        for member in (0, 1):
            halves = [word[place] >> (16 * member) & 0xFFFF for word in words]
            stream = sum(part >> (16 - spare) << (index * spare) for index, part in enumerate(halves))
            for pair in range(16):
                late = pair - bits * whole
                found = halves[pair // whole] >> (pair % whole * bits) if late < 0 else stream >> (late * bits)
                row, column = 8 * (pair % 2) + quad, 64 * half + 8 * (pair // 2) + 2 * lane + member
                assert found % 2**bits == plain[0, 16 + row, 128 + column]


def test_factors_lie_as_the_layout_describes_and_padding_is_zero():
    words, scales, biases = mlx_tensors(4, 32, torch.bfloat16, 27, 160)
    scales, biases = scales.nan_to_num(), biases.nan_to_num()
    weight = PackedWeight.from_mlx(words, scales, biases, group_size=32).tiled()
    assert weight.factors.shape == (1, 2, 2, 8, 4, 2, 2)
    assert weight.factors[0, 0, 1, 2, 3, 1].tolist() == [scales[26, 3], biases[26, 3]]
    for padded, columns in (layout.plain_codes(weight.codes), 160), (layout.plain_factors(weight.factors), 5):
        assert not padded[:, 27:].any() and not padded[:, :, columns:].any()


@pytest.mark.parametrize("chunk", [1, 32 * 128, 100 * 128])
def test_chunks_change_nothing(monkeypatch, chunk):
    dense = torch.randn(5, 41, 128)
    whole = PackedWeight.quantize(dense, 3)
    tensors, values = whole.to_mlx(), whole.dequantize()
    monkeypatch.setattr(layout, "CHUNK", chunk)
    for pieces in PackedWeight.quantize(dense, 3), PackedWeight.from_mlx(*tensors):
        assert torch.equal(pieces.codes, whole.codes) and torch.equal(pieces.factors, whole.factors)
        assert torch.equal(pieces.tiled().dequantize(), values)
    assert_same_bits(whole.to_mlx(), tensors)
    assert torch.equal(whole.dequantize(), values)


def test_it_holds_one_copy():
    tensors = mlx_tensors(5, 64, torch.bfloat16, 2, 32, 256)
    weight = PackedWeight.from_mlx(*tensors).tiled()
    held = sum(value.untyped_storage().nbytes() for value in vars(weight).values() if isinstance(value, torch.Tensor))
    assert held == weight.nbytes == sum(tensor.nbytes for tensor in tensors)


def test_views_are_read_like_their_copies():
    views = [tensor[:, 1::2].transpose(0, 1) for tensor in mlx_tensors(3, 64, torch.float16, 4, 6, 128)]
    assert_same_bits(PackedWeight.from_mlx(*views).to_mlx(), views)
    dense = torch.randn(64, 5, requires_grad=True).T
    weight = PackedWeight.quantize(dense)
    assert_same_bits(weight.to_mlx(), PackedWeight.quantize(dense.contiguous()).to_mlx())
    assert not weight.factors.requires_grad


def test_experts_can_be_picked(inputs):
    weight = random_weight(inputs, Format(3), 4, 20, 64)
    for index in (-1, slice(1, 3), slice(None, None, 2), torch.tensor([3, 0, 3])):
        assert torch.equal(weight[index].dequantize(), weight.dequantize()[index])
    assert weight[0:2].codes.data_ptr() == weight.codes.data_ptr()


@pytest.mark.parametrize("format", [FORMATS[6], FORMATS[-1]], ids=str)
def test_copies_and_pickles(format):
    tensors = mlx_tensors(*format, 2, 19, 96)
    weight, file = PackedWeight.from_mlx(*tensors, bits=format.bits), io.BytesIO()
    torch.save(weight, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in loaded, pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight):
        assert_same_bits(other.to_mlx(), tensors)
    assert torch.equal(weight.__getstate__()["weight"], tensors[0].view(torch.int32))


def test_zeros_and_the_meta_device():
    assert not PackedWeight.zeros((2, 5, 64), mode="mxfp4").dequantize().any()
    hollow = PackedWeight.zeros((5, 128), 3).to("meta")
    assert [tensor.shape for tensor in hollow.to_mlx()] == [(5, 12), (5, 2), (5, 2)]


WORDS, SCALES, BIASES = mlx_tensors(4, 64, torch.bfloat16, 3, 128)
TABLE = PackedWeight.zeros((2, 3, 64))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: PackedWeight.quantize(torch.ones(2, 64), 7), ValueError, "bits is 7"),
        (lambda: PackedWeight.quantize(torch.ones(2, 64), 4.0), TypeError, "bits is a float"),
        (lambda: PackedWeight.quantize(torch.ones(2, 64), 4, 16), ValueError, "group_size is 16"),
        (lambda: PackedWeight.quantize(torch.ones(2, 96)), ValueError, "dense has 96 columns"),
        (lambda: PackedWeight.quantize(torch.ones(64)), ValueError, "dense has shape"),
        (lambda: PackedWeight.quantize(torch.ones(0, 64)), ValueError, "dense has shape"),
        (lambda: PackedWeight.quantize(torch.ones(2, 64).int()), TypeError, "dense has dtype"),
        (lambda: PackedWeight.quantize(torch.ones(2, 64), 8, mode="mxfp4"), ValueError, "bits is 8"),
        (lambda: PackedWeight.quantize(torch.ones(2, 64), mode="nf4"), ValueError, "mode is 'nf4'"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES, BIASES, 3), ValueError, "16 words in a row"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES, BIASES, 4, 32), ValueError, "16 words in a row"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES), TypeError, "biases is a NoneType"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES.byte(), BIASES), ValueError, "biases is given"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES, BIASES.float()), TypeError, "biases has dtype"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES[:2], BIASES[:2]), ValueError, "scales has shape"),
        (lambda: PackedWeight.from_mlx(WORDS, SCALES, BIASES.to("meta")), ValueError, "biases is on meta"),
        (lambda: PackedWeight.from_mlx(SCALES, SCALES, BIASES), TypeError, "weight has dtype"),
        (lambda: TABLE.to(torch.float16), TypeError, "device is a dtype"),
        (lambda: TABLE[0][0], TypeError, "no experts"),
        (lambda: TABLE[0, 1], TypeError, "the index is a tuple"),
        (lambda: TABLE[2:], ValueError, "no expert"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_index_is_any_integer_but_no_bool():
    weight = PackedWeight.quantize(torch.randn(3, 8, 64))
    assert torch.equal(weight[numpy.int64(1)].dequantize(), weight.dequantize()[1])
    with pytest.raises(TypeError, match="the index is a bool"):
        weight[True]


def test_a_range_that_fp16_cannot_span_stays_finite():
    dense = torch.tensor([[60_000.0, -60_000.0] * 32], dtype=torch.float16)
    assert PackedWeight.quantize(dense, bits=1).dequantize().isfinite().all()
