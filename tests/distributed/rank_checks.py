"""What each rank runs. All draw the same whole problem, and compare their part with a single process's result."""

import contextlib
import copy
import itertools
import os
import re
import runpy
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fusewright
from fusewright import attention, distributed, mla, models, moe, trimul
from fusewright.attention import reference as plain_attention
from fusewright.harness import accuracy
from fusewright.harness.families.attention import twelve
from fusewright.harness.families.attention.judging import head_error
from fusewright.harness.families.trimul.problems import row_error
from fusewright.harness.inputs import Inputs
from fusewright.models.checkpoints.shards import Stored
from fusewright.moe import reference as plain_experts

ROOT = Path(__file__).parents[2]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    folder: Path

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    @property
    def is_last(self):
        return self.rank == self.size - 1


def within(errors, limit):
    assert (errors <= limit).all(), f"the worst error is {errors.max():.2e}, over {limit}"


@contextlib.contextmanager
def served(world, operator):
    """On an H100, the block must run the operator's Hopper kernels."""
    with fusewright.trace() as calls:
        yield
    is_hopper = world.on_gpu and torch.cuda.get_device_capability() == (9, 0)
    wanted = "hopper" if is_hopper else "portable" if world.on_gpu else "reference"
    assert wanted in {call.backend for call in calls if call.operator.startswith(operator)}, calls


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor


def expert_layer(world, tokens, experts=7, dtype=BF16):
    draw = Inputs(world.device)
    shapes = (experts, 128, 256), (experts, 128, 256), (experts, 256, 128)
    tables = [moe.PackedWeight.quantize(draw.normal(*shape, dtype=BF16, std=1 / 16)) for shape in shapes]
    ids, weights = draw.integers(experts, tokens, 3).int(), draw.normal(tokens, 3).softmax(1)
    local = moe.Experts(*(table[distributed.share(experts)] for table in tables))
    return tables, local, draw.with_outliers(tokens, 256, dtype=dtype), ids, weights


def compare_experts(world, pattern, own, change=lambda ids: ids, dtype=BF16):
    tables, local, x, ids, weights = expert_layer(world, 24, dtype=dtype)
    ids, d_out = change(ids), Inputs(world.device, 1).normal(*x.shape, dtype=dtype)
    exact_inputs = [each.double().requires_grad_() for each in (x, weights)]
    exact = plain_experts.experts(exact_inputs[0], *tables, plain_experts.slots_of(ids, None, 7), exact_inputs[1])
    exact_gradients = torch.autograd.grad(exact, exact_inputs, d_out.double())

    layer, inputs = distributed.ShardedExperts(local, 7, tokens=pattern), [x[own].clone(), weights[own].clone()]
    with torch.inference_mode():
        plain = layer(inputs[0], ids[own], inputs[1])
    out = layer(inputs[0].requires_grad_(), ids[own], inputs[1].requires_grad_())
    d_x, d_weights = torch.autograd.grad(out, inputs, d_out[own])
    limit = accuracy.CHAIN if dtype == BF16 else accuracy.SINGLE_PRECISION
    assert out.dtype == dtype and torch.equal(out, plain)
    within(accuracy.relative_error(out, exact[own]), limit)
    within(accuracy.relative_error(d_x, exact_gradients[0][own]), limit)
    within(accuracy.relative_error(d_weights.flatten(), exact_gradients[1][own].flatten()), limit)


def with_sentinels(ids):
    ids[0], ids[1, 0], ids[2, 1], ids[3] = -1, 7, -1, 4
    return ids


def experts_with_replicated_tokens(world):
    with served(world, "moe."):
        compare_experts(world, "replicated", slice(None), with_sentinels)
    if not world.on_gpu:
        compare_experts(world, "replicated", slice(None), dtype=FP32)
        compare_experts(world, "replicated", slice(0))


def experts_with_sharded_tokens(world):
    edges = [*[0, 11, 13, 20][: world.size], 24]
    own = slice(*edges[world.rank : world.rank + 2])
    with served(world, "moe."):
        compare_experts(world, "sharded", own, with_sentinels)
    # The last rank has every token, and the first has every expert that they choose.
    compare_experts(world, "sharded", slice(None if world.is_last else 0), lambda ids: ids % 2)
    if not world.on_gpu:
        compare_experts(world, "sharded", own, dtype=FP32)
        compare_experts(world, "sharded", slice(0))


def latent_caches(world, decode, format, paged, tokens=300):
    """A whole cache, and this rank's, which holds NaN wherever `slots` wrote nothing."""
    draw, scale = Inputs(world.device), 1 / 16 if format == "fp8" else None
    kv = draw.normal(5, tokens, 576, dtype=BF16)
    whole = mla.LatentCache.quantize(kv, format, scale=scale)
    table = Inputs(world.device, world.rank).permutation(25).view(5, 5).int() if paged else None
    cache = mla.LatentCache.empty((25, 64, 576) if paged else (5, 320, 576), format, scale, world.device)
    cache.data.view(torch.uint8).fill_(0xFF)
    slots = decode.slots(cache, torch.arange(tokens, device=world.device).expand(5, tokens), table)
    assert (summed((slots >= 0).int()) == 1).all()
    mla.append(cache, kv.flatten(0, 1), slots)
    return whole, cache, table


def compare_decode(world, format="native", queries=1, paged=True, block=64, starts=None, causal=True, **options):
    decode = distributed.ShardedDecode(block=block)
    whole, cache, table = latent_caches(world, decode, format, paged)
    q = Inputs(world.device, 9).normal(5, queries, 16, 576, dtype=BF16)
    lengths = torch.tensor([300, 0, 2, 65, 129], dtype=torch.int32, device=world.device)
    begins = None if starts is None else lengths.new_tensor(starts)
    with served(world, "mla.decode"), torch.inference_mode():
        out, lse = decode(
            q, cache, lengths, sm_scale=0.1, page_table=table, starts=begins, causal=causal, return_lse=True, **options
        )
    assert out.dtype == BF16 and torch.equal(summed(decode.local_lengths(lengths)), lengths)
    for request, (start, end) in enumerate(zip(starts or [0] * 5, lengths.tolist(), strict=True)):
        keys = whole[request].dequantize()[start:end].double()
        exact, exact_lse = mla.reference.attend(q[request].double(), keys, 512, 0.1, causal, **options)
        within(accuracy.relative_error(out[request], exact), accuracy.PRODUCT)
        within(accuracy.absolute_error(lse[request], exact_lse), accuracy.PRODUCT)


def decode_one_token(world):
    compare_decode(world)
    compare_decode(world, "fp8")
    if not world.on_gpu:
        compare_decode(world, "mxfp4", paged=False, block=7, starts=[70, 0, 2, 64, 3], soft_cap=4.0)


def decode_several_tokens(world):
    compare_decode(world, queries=2)
    if not world.on_gpu:
        compare_decode(world, queries=4, block=1, paged=False, starts=[298, 0, 1, 64, 3])
        compare_decode(world, "fp8_block", queries=3, causal=False)


def decode_merges_any_split(world):
    draw, decode = Inputs(world.device), distributed.ShardedDecode()
    for shape in (3, 5, 7), (0, 8), (6,):
        outs, lses = draw.normal(world.size, *shape, dtype=FP16), draw.normal(world.size, *shape[:-1], std=3)
        outs[0], lses[0] = torch.nan, -torch.inf
        for ours, whole in zip(decode.merge(outs[world.rank], lses[world.rank]), mla.merge(outs, lses), strict=True):
            assert torch.equal(ours, whole)
    with pytest.raises(RuntimeError, match="ShardedDecode has no backward"):
        decode.merge(outs[-1].clone().requires_grad_(), lses[-1])[0].sum().backward()


def compare_attention(world, mask, batch=1, dtype=FP32, dim=8, **options):
    draw, (queries, keys) = Inputs(world.device), mask.shape[2:]
    q, d_out = (draw.normal(batch, queries, 4, dim, dtype=dtype) for _ in range(2))
    k, v = (draw.normal(batch, keys, 2, dim, dtype=dtype) for _ in range(2))
    sinks, d_lse = draw.normal(4) + 2, draw.normal(batch, 4, queries)
    exact_inputs = [each.double().requires_grad_() for each in (q, k, v, sinks)]
    exact = plain_attention.attend(*exact_inputs[:3], mask.to_dense(), dim**-0.5, sinks=exact_inputs[3], **options)
    exact_gradients = torch.autograd.grad(exact, exact_inputs, (d_out.double(), d_lse.double()))

    attend = distributed.ShardedAttention(mask)
    places = attend.rows, attend.keys, attend.keys
    inputs = [each.requires_grad_() for each in (attend.shard(q), k[:, attend.keys], v[:, attend.keys], sinks)]
    with served(world, "attention.attention"):
        out, lse = attend(*inputs[:3], sinks=sinks, return_lse=True, **options)
    *gradients, d_sinks = torch.autograd.grad((out, lse), inputs, (attend.shard(d_out), attend.shard(d_lse, 2)))
    forward, backward = (accuracy.PRODUCT, accuracy.CHAIN) if dtype == BF16 else [accuracy.SINGLE_PRECISION] * 2
    within(head_error(attend.unshard(out), exact[0]), forward)
    within(accuracy.absolute_error(attend.unshard(lse, -1), exact[1]), forward)
    for gradient, own, whole in zip(gradients, places, exact_gradients, strict=False):
        within(head_error(summed(torch.zeros_like(whole).index_copy(1, own, gradient.double())), whole), backward)
    within(accuracy.relative_error(summed(d_sinks), exact_gradients[3]), backward)
    assert attend.pairs[world.rank] == mask.to_dense()[:, :, attend.rows].sum()
    return attend


def three_ranges(world, batch, heads, queries, keys):
    indices = Inputs(world.device).integers(queries + 1, batch, heads, keys, 4).sort(-1).values
    return attention.IntervalMask.from_flashmask(indices, causal=False, seqlen_q=queries).with_causal()


def attention_in_16_bits(world):
    length, dim = (1100, 128) if world.on_gpu else (150, 16)
    compare_attention(world, twelve.build("causal-document", length, world.device), dtype=BF16, dim=dim)
    compare_attention(world, three_ranges(world, 1, 1, length, length), dtype=BF16, dim=dim)


def attention_under_the_twelve_masks(world):
    for name in twelve.NAMES:
        compare_attention(world, twelve.build(name, 101, world.device))


def attention_under_odd_masks(world):
    for queries, keys in (45, 45), (23, 301), (50, 9), (1, 5):
        attend = compare_attention(world, three_ranges(world, 2, 2, queries, keys), batch=2, soft_cap=2.0)
    assert attend.pairs.count(0) == world.size - 1  # one query leaves the other ranks idle
    compare_attention(world, attention.IntervalMask.from_lengths([3, 4], 40, causal=True))  # most rows see nothing


def attention_fetches_only_what_it_sees(world):
    attend = distributed.ShardedAttention(attention.masks.causal_document([128] * 2 * world.size))
    q = torch.randn(1, 256, 1, 8)
    with mock.patch.object(attention, "attention", wraps=attention.attention) as inner:
        attend(q, q, q)
    assert inner.call_args.args[1].shape[1] == attend.fetched == 256


def compare_triangles(world, length, batch=(), dtype=BF16, widths=(32, 32), masked=True, **options):
    layer = trimul.TriangleMultiplication(*widths, bias=True, **options).to(world.device)
    draw, own = Inputs(world.device), distributed.share(length)
    pair = draw.normal(*batch, length, length, widths[0], dtype=dtype)
    mask = (draw.normal(length, length) > -1) * (1 + torch.arange(length, device=world.device)[:, None] / length)
    mask = mask if masked else None
    with torch.no_grad():
        with fusewright.backend("reference"):
            exact = copy.deepcopy(layer).double()(pair.double(), mask)
        out = distributed.ShardedTriangleMultiplication(layer)(pair[..., own, :, :], mask)
    assert out.dtype == dtype and out.shape == exact[..., own, :, :].shape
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


def disagreements_raise_everywhere(world):
    """Only the last rank is wrong. That each case is followed by another shows that no message was left behind."""
    odd, last = int(world.is_last), f"on rank {world.size - 1}"
    _, local, x, ids, weights = expert_layer(world, 5, experts=2 * world.size)
    layer, decode = distributed.ShardedExperts(local, 2 * world.size), distributed.ShardedDecode()
    attend = distributed.ShardedAttention(attention.masks.causal(16 * world.size))
    triangle = distributed.ShardedTriangleMultiplication(trimul.TriangleMultiplication(32))
    cache, lengths = mla.LatentCache.empty((1, 4, 576), "native"), torch.tensor([3])
    q, short = torch.randn(1, len(attend.rows), 1 + odd, 8), slice(5 - odd)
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

    layer(x, ids, weights)
    with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError("compared again")):
        layer(x, ids, weights)
    with mock.patch.dict(os.environ, FUSEWRIGHT_CHECK="1"):
        with pytest.raises(ValueError, match=last):
            layer(x[short], ids[short], weights[short])
        with pytest.raises(ValueError, match="checksum of expert_ids"):
            layer(x, ids.roll(odd, 0), weights)


def checkpoint(name):
    return Path(os.environ["CHECKPOINTS"]) / name


def bytes_read(load):
    """The model, and how many bytes of experts it took from disk."""
    with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        model = load()
    pieces = [call.args[0] for call in read.call_args_list]
    return model, sum(piece.nbytes for piece in pieces if re.search(r"\.(experts|switch_mlp)\.", piece.name))


def loading(world):
    mesh, own = init_device_mesh("cpu", (world.size,)), distributed.share(5)
    ids = Inputs(world.device).integers(96, 2, 6)
    for name, bits in ("packed", None), ("original", 4), ("original", None):
        whole, everything = bytes_read(lambda: models.load(checkpoint(name), bits=bits, dtype=FP32, device="cpu"))  # noqa: B023
        model, share = bytes_read(lambda: models.load(checkpoint(name), bits=bits, dtype=FP32, mesh=mesh))  # noqa: B023
        assert share * 5 == everything * (own.stop - own.start) > 0
        ours, theirs = (each(ids, labels=ids) for each in (model, whole))
        within(accuracy.relative_error(ours.logits, theirs.logits), accuracy.SINGLE_PRECISION)
        norms = [each.model.layers[0].input_layernorm.weight for each in (model, whole)]
        within(accuracy.relative_error(*torch.autograd.grad((ours.loss, theirs.loss), norms)), 1e-4)
    with pytest.raises(ValueError, match="only its rank's experts"):
        model.save_pretrained(world.folder / "saved")
    with pytest.raises(FileNotFoundError, match="absent"):
        models.load(checkpoint("absent" if world.is_last else "packed"), mesh=mesh)
    with pytest.raises(ValueError, match="bits is 3 on rank"):
        models.load(checkpoint("original"), bits=4 - world.is_last, mesh=mesh)


def generating(world):
    whole, model = (models.load(checkpoint("packed"), device=world.device, mesh=m) for m in (None, dist.group.WORLD))
    prompts, options = [[5, 9, 3, 7], [11, 4]], dict(max_new_tokens=6, stop_tokens=())
    result = models.generate(model, prompts, **options)
    assert result.obstacle is None and result.graphed == (dist.get_backend() == "nccl")
    for prompt, tokens in zip(prompts, result.tokens, strict=True):
        # Rounding may break a near tie either way, so each token need only be close to a single process's best.
        with torch.no_grad():
            logits = whole(torch.tensor([prompt + tokens[:-1]], device=world.device)).logits[0, len(prompt) - 1 :]
        within((logits.amax(1) - logits[range(6), tokens]).float() / logits.float().std(), 0.1)

    torch.manual_seed(world.rank)
    dist.all_gather_object(
        sampled := [None] * world.size, models.generate(model, prompts, temperature=5.0, **options).tokens
    )
    assert sampled == [sampled[0]] * world.size and sampled[0] != result.tokens
    if world.size > 1:
        with pytest.raises(ValueError, match="the prompts' checksum"):
            models.generate(model, [5, 9 + world.is_last], **options)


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


@contextlib.contextmanager
def costs(world, cost, scale=1):
    """The busiest rank must hand `torch.distributed` as many bytes for other ranks, and in as many calls, as `cost`."""
    others, gather = (
        world.size - 1,
        "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor",
    )
    sizes = {
        "all_reduce": lambda tensor: 2 * others * tensor.nbytes // world.size,
        gather: lambda _, tensor: others * tensor.nbytes,
        "all_to_all_single": lambda _, rows, __, sent: (len(rows) - sent[world.rank]) * rows[:1].nbytes,
    }
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in sizes]
        yield
    sent = [size(*call.args) for spy, size in zip(spies, sizes.values(), strict=True) for call in spy.call_args_list]
    dist.all_gather_object(totals := [None] * world.size, sum(sent))
    assert (max(totals), len(sent)) == (scale * cost.sent, cost.collectives)


def bytes_are_as_predicted(world):
    script = runpy.run_path(str(ROOT / "benchmarks/distributed_scaling.py"))
    (_, local, x, ids, weights), own = expert_layer(world, 23), distributed.share(23)
    with costs(world, script["replicated_experts"](23, 256, world.size)):
        distributed.ShardedExperts(local, 7)(x, ids, weights)
    with costs(world, script["dispatched_experts"](ids, 7, 256, world.size)):
        distributed.ShardedExperts(local, 7, tokens="sharded")(x[own], ids[own], weights[own])

    q, cache = torch.ones(2, 1, 16, 576, dtype=BF16), mla.LatentCache.empty((2, 4, 576), "fp8")
    with costs(world, script["decode"](2, 16, world.size)):
        distributed.ShardedDecode()(q, cache, torch.tensor([3, 1]), sm_scale=1.0)

    attend = distributed.ShardedAttention(mask := twelve.build("causal-document", 700, world.device))
    q = torch.ones(1, len(attend.rows), 2, 8, dtype=BF16, requires_grad=True)
    with costs(world, script["attention"](mask, 16, world.size)):
        attend(q, q, q).sum().backward()

    layer = distributed.ShardedTriangleMultiplication(trimul.TriangleMultiplication(32))
    with costs(world, script["triangle"](16, 32, world.size), scale=2):  # the reference's planes are fp32
        layer(torch.ones(16, 16, 32)[distributed.share(16)])


def documentation(world):
    os.chdir(world.folder)
    runpy.run_path(str(ROOT / "tests/test_examples.py"))["run_page"](ROOT / "docs/distributed.md")
    runpy.run_path(str(ROOT / "examples/context_parallel_training.py"), run_name="__main__")
    assert dist.is_initialized()
