import numpy
import pytest
import torch

from fusewright import mla, rope


def test_numpy_scalars_count_as_numbers(device):
    kv, q = torch.randn(1, 70, 576, device=device).bfloat16(), torch.randn(1, 1, 16, 576, device=device).bfloat16()

    def decode(integer, real):
        cache = mla.LatentCache.quantize(kv, "fp8", integer(512), scale=real(0.5))
        return mla.decode(q, cache, torch.tensor([70], device=device), sm_scale=real(0.125), num_splits=integer(2))

    assert torch.equal(decode(numpy.int64, numpy.float32), decode(int, float))
    assert torch.equal(rope.table(numpy.int64(8), numpy.int32(16)), rope.table(8, 16))


def test_a_forward_mode_tangent_is_refused_rather_than_dropped():
    x, positions, table = torch.randn(2, 4, 16), torch.arange(2), rope.table(2, 16)
    with pytest.raises(ValueError, match="x has a forward-mode tangent"):
        torch.func.jvp(lambda x: rope.rotate(x, positions, table, style="halves"), (x,), (x,))
