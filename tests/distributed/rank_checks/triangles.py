"""`ShardedTriangleMultiplication`."""

import copy
import itertools

import pytest
import torch

import fusewright
from fusewright import distributed, trimul
from fusewright.harness import accuracy
from fusewright.harness.families.trimul.problems import row_error
from fusewright.harness.inputs import Inputs
from rank_checks.common import BF16, FP16, FP32, served, within


def compare_triangles(world, length, batch=(), dtype=BF16, widths=(32, 32), masked=True, **options):
    layer = trimul.TriangleMultiplication(*widths, bias=True, **options).to(world.device)
    draw, own = Inputs(world.device), distributed.share(length)
    pair = draw.normal(*batch, length, length, widths[0], dtype=dtype)
    mask = (draw.normal(length, length) > -1) * (1 + torch.arange(length, device=world.device)[:, None] / length)
    mask = mask if masked else None
    with torch.no_grad():
        with fusewright.backend("reference"):
            exact = copy.deepcopy(layer).double()(pair.double(), mask)
        sharded, warmed = distributed.ShardedTriangleMultiplication(layer), []
        out = sharded(pair[..., own, :, :], mask)
    assert out.dtype == dtype and out.shape == exact[..., own, :, :].shape
    fusewright.warmup(lambda: warmed.append(sharded(pair[..., own, :, :], mask)))
    assert not warmed[0].any()
    within(row_error(out, exact[..., own, :, :]), accuracy.CHAIN if dtype != torch.float64 else 1e-12)


def triangles(world):
    length, widths = (75, (128, 128)) if world.on_gpu else (13, (64, 32))
    for direction, dtype in itertools.product(("outgoing", "incoming"), (BF16, FP32)):
        with served(world, "trimul."):
            compare_triangles(world, length, (2,), dtype, widths, direction=direction)
    if not world.on_gpu:
        compare_triangles(world, world.size, (), torch.float64, masked=False, gating="hidden", residual=True)
        with pytest.raises(RuntimeError, match="ShardedTriangleMultiplication has no backward"):
            layer = distributed.ShardedTriangleMultiplication(trimul.TriangleMultiplication(32))
            layer(torch.randn(1, world.size, 32)).sum().backward()


def triangles_on_kernels(world):
    """In Triton's interpreter, since the kernels' planes are padded and scaled where the reference's are not."""
    with fusewright.backend("portable"):
        compare_triangles(world, 5, (2,), FP16, direction="incoming", residual=True)
