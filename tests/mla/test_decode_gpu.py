"""What only a GPU shows: graphs, streams, races, long pipelines and large offsets."""

import pytest
import torch

import fusewright
from fusewright import mla
from fusewright.runtime import internals
from fusewright.runtime.target import target_of

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
cuda = pytest.importorskip("triton.language.extra.cuda")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["portable", "hopper", "ampere"], indirect=True),
]

KERNELS = [("native", 16), ("fp8", 16), ("fp8_block", 16), ("mxfp4", 16), ("native", 128)]
EVEN, SKEWED = [700] * 8, [1, 0, 4000, 65, 2, 130, 64, 9]
PAGES, TABLE_WIDTH = 128, 64


def same(left, right):
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


def contents(requests):
    """q, lengths, table, data and scale as they lie in a server's buffers, whose shapes never change."""

    def padded(tensor, *shape):
        buffer = torch.full((*shape, tensor.shape[-1] * tensor.itemsize), 0xFF, dtype=torch.uint8, device=tensor.device)
        buffer[: len(tensor)] = tensor.view(torch.uint8)
        return buffer.view(tensor.dtype)

    cache, table = requests.paged(64)
    table = torch.nn.functional.pad(table, (0, TABLE_WIDTH - table.shape[1]), value=2**30)
    scale = [] if cache.scale is None else [padded(cache.scale, PAGES, 64) if cache.format == "mxfp4" else cache.scale]
    return [requests.batched_q, requests.indices(requests.lengths), table, padded(cache.data, PAGES, 64), *scale]


def decode(format, q, lengths, table, data, scale=None):
    cache = mla.LatentCache(data, format, scale)
    return mla.decode(q, cache, lengths, page_table=table, sm_scale=0.07, return_lse=True)


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def words(tensor):
    return tensor.view(-1).view(torch.int32)


def packed(tensors):
    """One buffer that holds them all, and their views into it."""
    parts = [torch.nn.functional.pad(words(tensor), (0, -len(words(tensor)) % 256)) for tensor in tensors]
    buffer = torch.cat(parts)
    places = zip(buffer.split([len(part) for part in parts]), tensors, strict=True)
    return buffer, [place[: len(words(tensor))].view(tensor.dtype).view(tensor.shape) for place, tensor in places]


@pytest.mark.parametrize(("format", "heads"), KERNELS)
def test_calls_back_to_back_in_a_graph_keep_apart(batch, format, heads):
    """Each starts up while the one before is ending, and gets the workspace that it has just given up."""
    inputs = [contents(batch(lengths, format, heads=heads)) for lengths in (EVEN, SKEWED)]
    expected = [decode(format, *tensors) for tensors in inputs]
    graph, results = capture(lambda: [decode(format, *tensors) for tensors in inputs * 8])
    for _ in range(10):
        graph.replay()
        assert all(map(same, results, expected * 8))


@triton.jit
def overwrite_late(source, destination, count, NANOSECONDS: tl.constexpr, BLOCK: tl.constexpr):
    cuda.gdc_launch_dependents()
    now = cuda.globaltimer()
    deadline = now + NANOSECONDS
    while now < deadline:
        now = cuda.globaltimer()
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        tl.store(destination + offsets, tl.load(source + offsets, mask=offsets < count), mask=offsets < count)


@pytest.mark.parametrize(("format", "heads"), KERNELS)
@pytest.mark.parametrize(
    ("before", "after"),
    [(EVEN, SKEWED), (SKEWED, EVEN), (EVEN, EVEN), (EVEN, [701] * 8), ([0] * 7 + [1], EVEN)],
    ids=["to skewed", "to even", "same lengths", "same tiles", "from empty"],
)
def test_inputs_that_the_kernel_ahead_writes_late(batch, device, format, heads, before, after):
    if not target_of(device).has_pdl:
        pytest.skip("needs dependent launch")
    requests = batch(after, format, heads=heads)
    old, _ = packed(contents(batch(before, format, heads=heads)))
    buffer, live = packed(contents(requests))
    new, expected = buffer.clone(), decode(format, *live)
    requests.check(expected)

    def step():
        # Few blocks, so that the decode finds room to start beside them.
        overwrite_late[(8,)](new, buffer, len(buffer), 50_000, 4096)
        return decode(format, *live)

    graph, result = capture(step)
    for _ in range(20):
        buffer.copy_(old)
        result[0].fill_(torch.nan)
        graph.replay()
        assert same(result, expected)


@pytest.mark.parametrize(("format", "heads"), KERNELS)
def test_every_number_of_splits_is_right_and_repeatable(batch, format, heads):
    requests = batch([2048, 2048], format, heads=heads)
    cache, table = requests.paged(64)
    for num_splits in None, *range(1, 33):
        first, *others = (requests.decode(cache, table, num_splits=num_splits) for _ in range(20))
        requests.check(first)
        assert all(same(other, first) for other in others), num_splits


@pytest.mark.parametrize(("format", "heads"), KERNELS)
@pytest.mark.parametrize("options", [{}, dict(num_splits=32), dict(batch_invariant=True)], ids=str)
def test_empty_splits_in_a_dirty_workspace(batch, monkeypatch, forget_plans, format, heads, options):
    requests = batch([1, 0, 2048, 65], format, heads=heads)
    cache, table = requests.paged(64)
    public, dirtied = internals.public_device(requests.q.device), []

    def dirty(shape, strides, dtype):
        tensor = public.empty(shape, strides, dtype)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)  # NaN in every type that a workspace may hold
        dirtied.append(tensor.nbytes)
        return tensor

    with monkeypatch.context() as patch, fusewright.trace() as calls:
        forget_plans()
        patch.setattr(internals, "quick_device", lambda device: public._replace(empty=dirty))
        result = requests.decode(cache, table, **options)
    assert calls[0].config.schedule.workspace_bytes in set(dirtied) - {0}
    requests.check(result)


@pytest.mark.parametrize(("format", "heads"), [("native", 16), ("native", 128), ("fp8", 16)])
def test_pages_past_two_billion_elements(batch, device, format, heads):
    requests, first = batch([200], format, heads=heads), 58_255
    small, table = requests.paged(64)
    data = torch.empty(first + len(small.data), 64, 576, dtype=small.data.dtype, device=device)
    data[first:] = small.data
    assert data[first].storage_offset() > 2**31
    requests.check(requests.decode(mla.LatentCache(data, format, small.scale), table + first))


@pytest.mark.parametrize("num_splits", [None, 1])
def test_more_requests_than_a_grid_dimension(batch, device, num_splits):
    kinds = batch([1, 2, 0, 3, 5, 1, 4])
    cache, table = kinds.paged(64)
    kind = torch.cat([torch.arange(7), torch.randint(7, (70_000 - 7,))]).to(device)
    options = dict(page_table=table[kind], sm_scale=0.07, num_splits=num_splits, return_lse=True)
    out, lse = mla.decode(kinds.batched_q[kind], cache, kinds.indices(kinds.lengths)[kind], **options)
    kinds.check((out[:7], lse[:7]))
    assert same((out, lse), (out[kind], lse[kind]))


@pytest.mark.parametrize(("format", "heads"), KERNELS)
@pytest.mark.parametrize("skewed", [False, True], ids=["random", "one long"])
def test_partitions_that_take_many_tiles_and_requests(batch, format, heads, skewed):
    lengths = torch.randint(40 if skewed else 1500, (300,)).tolist()
    lengths[170] = 100_000 if skewed else 0
    requests = batch(lengths, format, heads=heads)
    requests.check(requests.decode(*requests.paged(64)))
    requests.check(requests.decode_ragged())


@pytest.mark.parametrize("page_size", [16, 256])
def test_small_and_large_pages(batch, page_size):
    requests = batch([255, 256, 257, 15, 17, 30_000])
    requests.check(requests.decode(*requests.paged(page_size)))


def test_batch_sizes_and_lengths_share_their_kernels(batch, monkeypatch):
    def run(lengths):
        requests = batch(lengths)
        requests.check(requests.decode(*requests.paged(64)))
        requests.check(requests.decode_ragged())

    run([700, 300, 5])  # a cache of less than one tile is a kernel of its own
    monkeypatch.setattr(triton.runtime.JITFunction, "_do_compile", lambda *_: pytest.fail("a kernel was compiled"))
    for lengths in [1024], [64] * 16, [1000] * 17, [4096, 1], [130] * 256, [64]:
        run(lengths)
