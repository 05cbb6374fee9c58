"""Kinds of group, ranks that disagree, and capture."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fusewright import attention, distributed, mla, moe, trimul
from fusewright.harness import accuracy
from fusewright.harness.inputs import Inputs
from rank_checks.common import BF16, FP32, within
from rank_checks.decode import latent_caches
from rank_checks.experts import expert_layer


def meshes_and_subgroups(world):
    mesh = init_device_mesh("cpu", (2, world.size // 2), mesh_dim_names=("data", "experts"))
    tables, _, x, ids, weights = expert_layer(world, 5, dtype=FP32)
    for group in mesh["data"], mesh.get_group("experts"):
        local = moe.Experts(*(table[distributed.share(7, group)] for table in tables))
        for pattern in "replicated", "sharded":
            out = copy.deepcopy(distributed.ShardedExperts(local, 7, group, tokens=pattern))(x, ids, weights)
            within(accuracy.relative_error(out, moe.experts(x, *tables, ids, weights)), accuracy.SINGLE_PRECISION)
    with pytest.raises(ValueError, match="the mesh has 2 dimensions"):
        distributed.ShardedDecode(mesh)
    first_only = dist.new_group([0])
    with pytest.raises(ValueError, match="is not in the group") if world.rank else contextlib.nullcontext():
        distributed.ShardedDecode(first_only)
    two = DeviceMesh("cpu", [0, 1])
    with pytest.raises(ValueError, match="is not in the mesh") if world.rank > 1 else contextlib.nullcontext():
        distributed.ShardedDecode(two)


def disagreements_raise_everywhere(world):
    """Only the last rank is wrong. That each case is followed by another shows that no message was left behind."""
    odd, last = int(world.is_last), f"on rank {world.size - 1}"
    _, local, x, ids, weights = expert_layer(world, 5, experts=2 * world.size)
    layer, decode = distributed.ShardedExperts(local, 2 * world.size), distributed.ShardedDecode()
    attend = distributed.ShardedAttention(attention.masks.causal(16 * world.size))
    triangle = distributed.ShardedTriangleMultiplication(trimul.TriangleMultiplication(32))
    cache, lengths = mla.LatentCache.empty((1, 4, 576), "native"), torch.tensor([3])
    q, short = torch.randn(1, len(attend.rows), 1 + odd, 8), slice(5 - odd)
    one = torch.ones(1, 1, 2, 576, dtype=BF16)
    cases = {
        f"tokens is sharded {last}": lambda: distributed.ShardedExperts(
            local, 2 * world.size, tokens="sharded" if odd else "replicated"
        ),
        "local has 2 experts; accepted: 3": lambda: distributed.ShardedExperts(local, (2 + odd) * world.size),
        r"x has shape \[5, 255\]": lambda: layer(x[:, odd:], ids, weights),
        rf"\[4, 256\] on cpu {last}": lambda: layer(x[short], ids[short], weights[short]),
        f"with a gradient {last}": lambda: layer(x.clone().requires_grad_(bool(odd)), ids, weights),
        f"block is 65 {last}": lambda: distributed.ShardedDecode(block=64 + odd),
        rf"\[1, 1, 3, 576\] on cpu {last}": lambda: decode(
            torch.ones(1, 1, 2 + odd, 576, dtype=BF16), cache, lengths, sm_scale=1.0
        ),
        f"starts is a tensor {last}": lambda: decode(
            one, cache, lengths, sm_scale=1.0, starts=lengths if odd else None
        ),
        f"q_scale is 2 {last}": lambda: decode(one, cache, lengths, sm_scale=1.0, q_scale=1 + odd),
        "deterministic is 2": lambda: attend(*[q[:, :, :1]] * 3, deterministic=2 * odd),
        f"residual=True {last}": lambda: distributed.ShardedTriangleMultiplication(
            trimul.TriangleMultiplication(32, residual=bool(odd))
        ),
        "q has shape": lambda: decode(torch.ones(1, 1, 2, 576 - odd, dtype=BF16), cache, lengths, sm_scale=1.0),
        rf"\[1, 1, 9, 9\] .* {last}": lambda: distributed.ShardedAttention(attention.masks.causal(8 + odd)),
        "checksum of the mask": lambda: distributed.ShardedAttention(attention.masks.document([3 + odd, 5 - odd])),
        rf"\[1, \*, 2, 8\] on cpu {last}": lambda: attend(q, q, q),
        "this rank's queries": lambda: attend(q[:, odd:], q, q),
        rf"\(32, 64\) {last}": lambda: distributed.ShardedTriangleMultiplication(
            trimul.TriangleMultiplication(32 + 32 * odd, 32)
        ),
        "pair has 3 of its": lambda: triangle(torch.ones(2 + odd, 2 * world.size, 32)),
        f"pair is .* {last}": lambda: triangle(torch.ones(2 + odd, (2 + odd) * world.size, 32)),
        "N is 1; accepted": lambda: triangle(torch.ones(1, 1, 32)),
    }
    for message, case in cases.items():
        with pytest.raises(ValueError, match=message):
            case()
    with pytest.raises(TypeError, match="mask is a NoneType"):
        distributed.ShardedAttention(None if odd else attention.masks.causal(8))
    with mock.patch.dict(os.environ, FUSEWRIGHT_CHECK=str(odd)), pytest.raises(ValueError, match="CHECK is True"):
        distributed.ShardedDecode()
    triangle.layer.linear_z.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="linear_z has hooks"):
        triangle(torch.ones(2, 2 * world.size, 32))

    layer(x, ids, weights)
    with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError("compared again")):
        layer(x, ids, weights)
    with mock.patch.dict(os.environ, FUSEWRIGHT_CHECK="1"):
        with pytest.raises(ValueError, match=last):
            layer(x[short], ids[short], weights[short])
        with pytest.raises(ValueError, match="checksum of expert_ids"):
            layer(x, ids.roll(odd, 0), weights)


def graphs(world):
    """NCCL's collectives are captured with the kernels, and a replay follows new lengths and routing."""
    decode = distributed.ShardedDecode()
    _, cache, table = latent_caches(world, decode, "native", True)
    q = Inputs(world.device, 9).normal(5, 1, 16, 576, dtype=BF16)
    lengths = torch.tensor([300, 0, 2, 65, 129], dtype=torch.int32, device=world.device)
    _, local, x, ids, weights = expert_layer(world, 24)
    layer, graph = distributed.ShardedExperts(local, 7), torch.cuda.CUDAGraph()

    def step():
        return decode(q, cache, lengths, sm_scale=0.1, page_table=table), layer(x, ids, weights)

    before = step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed = step()
    lengths.copy_(lengths.flip(0)), ids.copy_(ids.flip(0))
    graph.replay()
    for old, ours, eager in zip(before, replayed, step(), strict=True):
        assert torch.equal(ours, eager) and not torch.equal(ours, old)
