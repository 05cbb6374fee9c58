"""Unchecked, an index outside its tensor gives NaN for its own request, and leaves the others right."""

from contextlib import ExitStack

import pytest
import torch

import fusewright
from fusewright import mla
from fusewright.runtime import backends
from fusewright.runtime.target import has_triton, interpreting, target_of

ROWS = {row.name: row for row in backends.TABLE}
OPTIONS = dict(sm_scale=0.07, return_lse=True)
KERNELS = [("native", 16), ("native", 64), ("fp8", 16), ("fp8_block", 32), ("mxfp4", 16)]


@pytest.fixture(autouse=True, params=["portable", "hopper", "ampere"])
def backend(request, monkeypatch, device):
    """The reference always checks its indices. Without a GPU, the Gluon kernels run in the emulator."""
    if not has_triton():
        pytest.skip("needs Triton")
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "0")
    with ExitStack() as stack:
        if request.param != "portable" and interpreting():
            from support import emulator

            stack.enter_context(emulator.emulating())
        elif not (row := ROWS[request.param]).runs_on(target_of(device)):
            pytest.skip(f"needs {row.needs}")
        stack.enter_context(fusewright.backend(request.param))
        yield request.param


def assert_nan_in(rows, requests, result):
    """The other rows are judged against fp64, since wrong lengths may change how the batch is split."""
    expected = [part.view(found.shape) for part, found in zip(requests.expected(), result, strict=True)]
    mended = [found.double() for found in result]
    for found, right in zip(mended, expected, strict=True):
        assert found[rows].isnan().all()
        found[rows] = right[rows]
    requests.check(mended)


@pytest.mark.parametrize(("format", "heads"), KERNELS)
@pytest.mark.parametrize("num_splits", [None, 3])
def test_lengths_and_pages(batch, format, heads, num_splits):
    requests = batch([70, 128, 30, 9, 100, 0], format, heads=heads, latent=256, rope=32)
    cache, table = requests.paged(64)
    table[3, 0], table[4, 1] = -1, cache.shape[0]
    lengths = requests.indices([70, 129, -5, 9, 100, 0])
    result = mla.decode(requests.batched_q, cache, lengths, page_table=table, num_splits=num_splits, **OPTIONS)
    assert_nan_in([1, 2, 3, 4], requests, result)


@pytest.mark.parametrize(("format", "heads"), KERNELS)
def test_the_first_page_of_more_tiles_than_stages(batch, format, heads):
    requests = batch([400, 3, 0, 64, 70, 5], format, heads=heads, latent=256, rope=32)
    cache, table = requests.paged(64)
    table[0, 0] = table[3, 0] = cache.shape[0]
    assert_nan_in([0, 3], requests, requests.decode(cache, table, num_splits=1))


def test_indices_far_outside(batch):
    requests = batch([70, 9, 30, 64, 5])
    cache, table = requests.paged(64)
    table = table.long()
    table[1, 0], table[3, 0] = -(2**31), 2**32 + table[3, 0]
    lengths = torch.tensor([70, 9, 2**32 + 30, 64, 5], device=table.device)
    assert_nan_in([1, 2, 3], requests, mla.decode(requests.batched_q, cache, lengths, page_table=table, **OPTIONS))


@pytest.mark.parametrize("heads", [16, 64])
def test_the_last_of_many_small_pages(batch, device, heads):
    length = 5000 if device.type == "cuda" else 140
    requests = batch([length, 3], heads=heads, latent=256, rope=32)
    cache, table = requests.paged(1)
    table[0, -1] = cache.shape[0]
    assert_nan_in([0], requests, requests.decode(cache, table, num_splits=1))


def test_starts_and_a_length_past_a_cache_without_pages(batch):
    requests = batch([20, 9, 5, 7])
    cache, starts = requests.dense(), requests.indices([0, -1, 6, 0])
    lengths = requests.indices([20, 9, 5, cache.shape[1] + 1])
    assert_nan_in([1, 2, 3], requests, mla.decode(requests.batched_q, cache, lengths, starts=starts, **OPTIONS))


def test_pages_before_a_start_may_hold_anything(batch):
    requests = batch([40])
    cache, table = requests.paged(8)
    table = torch.cat([torch.full_like(table[:, :2], -1), table], 1)
    starts, lengths = requests.indices([16]), requests.indices([56])
    requests.check(mla.decode(requests.batched_q, cache, lengths, page_table=table, starts=starts, **OPTIONS))


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize(
    ("name", "place", "value", "rows"),
    [
        ("kv_indptr", 0, -1, [0]),
        ("kv_indptr", 3, 6, [2]),
        ("kv_indptr", 3, 2, [2]),
        ("kv_indices", 2, 7, [1]),
        ("last_page_lengths", 1, 9, [1]),
        ("qo_indptr", 0, 1, [0]),
        ("qo_indptr", 3, 4, [2]),
        ("qo_indptr", 1, 3, [0, 1, 2]),  # requests that overlap have no rows of their own
    ],
)
def test_ragged(batch, heads, name, place, value, rows):
    requests = batch([12, 5, 16], heads=heads, latent=256, rope=32)
    cache, table = requests.paged(8)
    indices = dict(
        qo_indptr=requests.indptr([1, 1, 1]),
        kv_indptr=requests.indptr([2, 1, 2]),
        kv_indices=table[table < cache.shape[0]],
        last_page_lengths=requests.indices([4, 5, 8]),
    )
    indices[name][place] = value
    assert_nan_in(rows, requests, mla.decode_ragged(requests.q, cache, **indices, **OPTIONS))


def test_the_nan_outlasts_a_merge(batch, backend):
    if backend != "portable":
        pytest.skip("merging has one kernel")
    requests = batch([9, 5])
    cache, lengths = requests.dense(), requests.indices([9, 99])
    parts = [mla.decode(requests.batched_q, cache, each, **OPTIONS) for each in (lengths * 0, lengths)]
    assert_nan_in([1], requests, mla.merge(*(torch.stack(each) for each in zip(*parts, strict=True))))
