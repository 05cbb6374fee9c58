import pytest
import torch

from fusewright.mla.cache import FORMATS, LatentCache

RELATIVE_ERRORS = {"native": 0.0, "fp8": 0.035, "fp8_block": 0.035, "mxfp4": 0.14}
every_format = pytest.mark.parametrize("format", FORMATS)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@every_format
@pytest.mark.parametrize(("latent_dim", "width"), [(512, 576), (512, 512), (256, 288)])
def test_quantize_is_close_in_every_row(device, format, latent_dim, width):
    kv = torch.randn(3, 5, width, device=device).bfloat16()
    cache = LatentCache.quantize(kv, format, latent_dim)
    assert (cache.shape, cache.width, cache.rope_dim) == (kv.shape, width, width - latent_dim)
    assert cache.data.data_ptr() != kv.data_ptr()
    values = cache.dequantize()
    assert values.dtype == torch.float32
    assert ((values - kv).norm(dim=-1) <= RELATIVE_ERRORS[format] * kv.float().norm(dim=-1)).all()


@every_format
@pytest.mark.parametrize("shape", [(2, 3, 576), (576,), (0, 576), (2, 0, 512)])
def test_zeros_are_exact(device, format, shape):
    expected = torch.zeros(shape, device=device)
    quantized, empty = LatentCache.quantize(expected, format), LatentCache.empty(shape, format, device=device)
    assert (empty.data.shape, empty.data.dtype) == (quantized.data.shape, quantized.data.dtype)
    assert torch.equal(quantized.dequantize(), expected)
    assert torch.equal(empty.dequantize(), expected)


@every_format
def test_a_nan_row_leaves_the_others_alone(device, format):
    kv = torch.randn(4, 576, device=device).bfloat16()
    expected = LatentCache.quantize(kv[1:], format).dequantize()
    kv[0] = torch.nan
    values = LatentCache.quantize(kv, format).dequantize()
    assert values[0].isnan().all()
    assert torch.equal(values[1:], expected)


def test_a_given_fp8_scale_is_kept_and_saturates():
    cache = LatentCache.quantize(torch.tensor([[1000.0, -1.0]]), "fp8", 2, scale=0.5)
    assert cache.scale.item() == 0.5
    assert cache.dequantize().tolist() == [[224.0, -1.0]]
    assert LatentCache(cache.data, "fp8", latent_dim=2).dequantize().tolist() == [[448.0, -2.0]]


@every_format
@pytest.mark.parametrize(
    "index",
    [1, slice(1, None), (slice(None), slice(0, 4, 2)), (..., 2), None, (torch.tensor([2, 0]), torch.tensor([1, 3]))],
    ids=str,
)
def test_indexing_follows_a_tensor(format, index):
    cache = LatentCache.quantize(torch.randn(3, 4, 576), format)
    rows = torch.arange(12).view(3, 4)[index]
    assert torch.equal(cache[index].dequantize(), cache.dequantize().view(12, 576)[rows])


def test_indexing_does_not_reach_the_columns():
    with pytest.raises(IndexError, match="too many indices"):
        LatentCache.empty((3, 576), "native")[:, :512]


@pytest.mark.parametrize("format", ["native", "fp8"])
def test_separate_rope_columns(format):
    whole = LatentCache.quantize(torch.randn(3, 4, 576), format)
    cache = LatentCache(whole.data[..., :512], format, whole.scale, rope=whole.data[..., 512:].clone())
    assert (cache.shape, cache.rope_dim) == (whole.shape, 64)
    assert torch.equal(cache[1:].dequantize(), whole.dequantize()[1:])


@pytest.mark.parametrize("padded_shape", [(3, 4, 18), (4, 5, 24), (12, 18), (256, 24)])
def test_mxfp4_takes_padded_scales_and_torch_dtypes_without_copying(padded_shape):
    plain = LatentCache.quantize(torch.randn(3, 4, 576), "mxfp4")
    padded = torch.full(padded_shape, 255, dtype=torch.uint8)
    cache = LatentCache(plain.data.view(torch.float4_e2m1fn_x2), "mxfp4", padded.view(torch.float8_e8m0fnu))
    if padded.dim() == 2:
        padded[:12, :18] = plain.scale.view(12, 18)
    else:
        padded[:3, :4, :18] = plain.scale
    assert cache.data.data_ptr() == plain.data.data_ptr()
    assert torch.equal(cache.dequantize(), plain.dequantize())


def test_fp8_block_takes_e4m3_rows_at_any_alignment():
    plain = LatentCache.quantize(torch.randn(1, 576), "fp8_block")
    shifted = zeros(1, 657)[:, 1:].copy_(plain.data)
    assert torch.equal(LatentCache(shifted.view(torch.float8_e4m3fn), "fp8_block").dequantize(), plain.dequantize())


@every_format
def test_it_traces_whole(format):
    def round_trip(kv):
        cache = LatentCache.quantize(kv, format)
        scale = cache.scale.flatten(0, 1) if format == "mxfp4" else cache.scale
        return LatentCache(cache.data, format, scale)[1:].dequantize()

    kv = torch.randn(3, 4, 576).bfloat16()
    torch.compiler.reset()
    assert torch.equal(torch.compile(round_trip, fullgraph=True, backend="aot_eager")(kv), round_trip(kv))


@pytest.mark.gpu
@every_format
def test_a_gpu_gives_the_bits_of_the_cpu_without_synchronising(format):
    kv = torch.randn(64, 576).bfloat16()
    on_gpu = kv.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = LatentCache.quantize(on_gpu, format).dequantize()
        LatentCache.empty((4, 576), format, 0.5 if format == "fp8" else None, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(values.cpu(), LatentCache.quantize(kv, format).dequantize())


HALF, E4M3 = zeros(4, 576, dtype=torch.bfloat16), zeros(4, 576, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LatentCache([1], "native"), TypeError, "data is a list"),
        (lambda: LatentCache(HALF, "int4"), ValueError, "format is 'int4'"),
        (lambda: LatentCache(HALF, "fp8"), TypeError, "data has dtype torch.bfloat16"),
        (lambda: LatentCache(HALF, "native", 1.0), ValueError, "scale is given"),
        (lambda: LatentCache(HALF, "native", latent_dim=577), ValueError, "latent_dim is 577"),
        (lambda: LatentCache(HALF, "native", rope=HALF), ValueError, "data has 576 columns"),
        (lambda: LatentCache(HALF[:, :512], "native", rope=HALF[:3]), ValueError, "rope has shape"),
        (lambda: LatentCache(HALF[:, :512], "native", rope=HALF.half()), TypeError, "rope has dtype"),
        (lambda: LatentCache(E4M3, "fp8", 0.0), ValueError, "scale is 0.0"),
        (lambda: LatentCache(E4M3, "fp8", torch.ones(2)), ValueError, "one element"),
        (lambda: LatentCache(E4M3, "fp8", torch.ones(1).half()), TypeError, "scale has dtype"),
        (lambda: LatentCache(E4M3, "fp8", torch.ones(1, device="meta")), ValueError, "scale is on meta"),
        (lambda: LatentCache(zeros(4, 512), "fp8_block"), ValueError, "rows of 512 bytes"),
        (lambda: LatentCache(zeros(4, 656), "fp8_block", rope=HALF), ValueError, "rope is given"),
        (lambda: LatentCache(zeros(4, 288), "mxfp4"), TypeError, "scale is a NoneType"),
        (lambda: LatentCache(zeros(4, 288), "mxfp4", zeros(4, 17)), ValueError, r"accepted: \[4, 18\]"),
        (lambda: LatentCache(zeros(2, 4, 288), "mxfp4", zeros(7, 18)), ValueError, r"or \[8, 18\]"),
        (lambda: LatentCache.quantize(HALF, "fp8_block", 192), ValueError, "a multiple of 128"),
        (lambda: LatentCache.quantize(HALF[:, :528], "mxfp4"), ValueError, "a multiple of 32"),
        (lambda: LatentCache.quantize(HALF, "mxfp4", scale=1.0), ValueError, "scale is given"),
        (lambda: LatentCache.quantize(HALF.int(), "fp8"), TypeError, "kv has dtype"),
        (lambda: LatentCache.empty((4, 576), "native", dtype=torch.float32), ValueError, "dtype is torch.float32"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
