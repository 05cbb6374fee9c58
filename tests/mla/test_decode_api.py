import itertools
import math

import pytest
import torch

import fusewright
from fusewright import mla
from fusewright.device import split_kv_config
from fusewright.mla.decode import api, hopper, nvidia, portable
from fusewright.runtime import dry_run, target
from fusewright.runtime.plan import Tma

FORMATS = ["native", "fp8", "fp8_block", "mxfp4"]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def pool(*shape, latent=512):
    return mla.LatentCache(zeros(*shape), "native", latent_dim=latent)


def batched(**changes):
    valid = dict(q=zeros(2, 1, 4, 576), cache=pool(4, 8, 576), lengths=ints(9, 3), page_table=ints([0, 1], [2, 99]))
    return mla.decode(**valid | dict(sm_scale=1.0) | changes)


def ragged(**changes):
    valid = dict(q=zeros(2, 4, 576), cache=pool(4, 8, 576), qo_indptr=ints(0, 1, 2), kv_indptr=ints(0, 2, 3))
    pages = dict(kv_indices=ints(0, 1, 2, 99), last_page_lengths=ints(1, 3), sm_scale=1.0)
    return mla.decode_ragged(**valid | pages | changes)


BATCHED_INDICES = dict(lengths=ints(9, 3), page_table=ints([0, 1], [2, 3]), starts=ints(0, 0))
RAGGED_INDICES = dict(
    qo_indptr=ints(0, 1, 2), kv_indptr=ints(0, 2, 3), kv_indices=ints(0, 1, 2), last_page_lengths=ints(1, 3)
)
INDICES = [(batched, *item) for item in BATCHED_INDICES.items()] + [(ragged, *item) for item in RAGGED_INDICES.items()]


@pytest.mark.parametrize(("call", "name", "valid"), INDICES)
def test_bad_index_tensors(call, name, valid):
    assert call(**{name: valid}).shape[-2:] == (4, 512)
    for error, value in [
        (TypeError, valid.tolist()),
        (TypeError, valid.float()),
        (TypeError, valid.short()),
        (ValueError, valid[None]),
        (ValueError, valid.to("meta")),
    ]:
        with pytest.raises(error, match=f"^{name} "):
            call(**{name: value})


@pytest.mark.parametrize("call", [batched, ragged])
@pytest.mark.parametrize(
    ("error", "name", "values"),
    [
        (TypeError, "q", [None, zeros(2, 4, 576, dtype=torch.float32)]),
        (ValueError, "q", [zeros(2, 576), zeros(2, 4, 512), zeros(2, 1, 4, 512)]),
        (TypeError, "cache", [zeros(4, 8, 576)]),
        (ValueError, "cache", [pool(576), pool(4, 8, 1, 576), mla.LatentCache(zeros(4, 8, 576).to("meta"), "native")]),
        (TypeError, "sm_scale", [None, "1", True, torch.ones(())]),
        (ValueError, "sm_scale", [math.nan, math.inf]),
        (TypeError, "q_scale", ["1", zeros(1)]),
        (ValueError, "q_scale", [torch.ones(2), torch.ones(1, device="meta")]),
        (TypeError, "soft_cap", ["1", torch.ones(())]),
        (ValueError, "soft_cap", [-1.0, 1e-46, 3e38, math.inf, math.nan]),
        (TypeError, "num_splits", [2.0, True]),
        (ValueError, "num_splits", [0, -1, 257]),
    ],
)
def test_bad_arguments(call, error, name, values):
    for value in values:
        with pytest.raises(error, match=rf"\b{name} (is|has) .*accepted"):
            call(**{name: value})


def test_a_q_scale_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match="q_scale"):
        batched(q_scale=math.nan)


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        (batched, dict(lengths=ints(1)), "lengths has shape"),
        (batched, dict(starts=ints(1)), "starts has shape"),
        (batched, dict(page_table=ints([0, 1])), "page_table has shape"),
        (batched, dict(page_table=None, cache=pool(1, 8, 576)), "cache has shape"),
        (batched, dict(cache=pool(4, 0, 576)), "page size is 0"),
        (batched, dict(q=zeros(2, 1, 4, 1025), cache=pool(4, 8, 1025, latent=1025)), "latent_dim is 1025"),
        (batched, dict(q=zeros(2, 1, 4, 769), cache=pool(4, 8, 769)), "RoPE width is 257"),
        (batched, dict(cache=pool(4, 2**29 + 1, 576)), "tokens that a request can address"),
        (batched, dict(q=zeros(2, 1, 2**29 + 1, 576)), "query tokens times heads"),
        (ragged, dict(qo_indptr=ints()), "qo_indptr has shape"),
        (ragged, dict(kv_indptr=ints(0, 1)), "kv_indptr has shape"),
        (ragged, dict(last_page_lengths=ints(1)), "last_page_lengths has shape"),
        (ragged, dict(last_page_lengths=None), "with kv_indices and last_page_lengths"),
        (ragged, dict(kv_indices=None), "with kv_indices and last_page_lengths"),
        (ragged, dict(max_seqlen_q=-1), "max_seqlen_q is -1"),
    ],
)
def test_sizes_and_limits(call, changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (batched, "lengths", ints(17, 3)),
        (batched, "lengths", ints(9, -1)),
        (batched, "starts", ints(0, 4)),
        (batched, "starts", ints(-1, 0)),
        (batched, "page_table", ints([0, 4], [2, 3])),
        (batched, "page_table", ints([0, 1], [-1, 3])),
        (ragged, "qo_indptr", ints(1, 1, 2)),
        (ragged, "qo_indptr", ints(0, 2, 1)),
        (ragged, "qo_indptr", ints(0, 1, 3)),
        (ragged, "kv_indptr", ints(0, 3, 2)),
        (ragged, "kv_indptr", ints(0, 2, 5)),
        (ragged, "kv_indices", ints(0, 4, 2, 3)),
        (ragged, "last_page_lengths", ints(1, 9)),
    ],
)
@pytest.mark.parametrize(("backend", "variable"), [("reference", "0"), ("portable", "1")])
def test_indices_are_checked_by_the_reference_and_on_request(monkeypatch, backend, variable, call, name, value):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", variable)
    if backend == "portable" and target.target_of(torch.device("cpu")) is None:
        pytest.skip("needs Triton's interpreter")
    with fusewright.backend(backend):
        assert not call().any()  # its unused table entry is out of range
        with pytest.raises(ValueError, match=name):
            call(**{name: value})


@pytest.mark.parametrize(
    ("gpu", "changes", "message"),
    [
        (target.SM_80, {}, "needs an sm_90 GPU"),
        (target.SM_90, dict(cache=pool(4, 8, 576, latent=500)), r"500\+76 columns"),
        (target.SM_90, dict(cache=mla.LatentCache(torch.zeros(4, 8, 577).bfloat16()[..., 1:], "native")), "16 bytes"),
    ],
)
def test_forcing_hopper_where_it_cannot_serve(gpu, changes, message):
    refusal = pytest.raises(ValueError, match=f"cannot serve mla.decode: .*{message}")
    with dry_run.reading(lambda plan: None, gpu), fusewright.backend("hopper"), refusal:
        batched(**changes)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("latent", "rope"), nvidia.WIDTHS)
def test_descriptors_of_padded_rows_meet_tmas_alignment(format, latent, rope):
    pytest.importorskip("triton")
    dense, plans = mla.LatentCache.empty((4, 64, latent + rope), format, latent_dim=latent), []
    columns = dense.data.shape[-1]
    data = dense.data.new_empty(4, 64, columns + -columns % 32)[..., :columns]
    with dry_run.reading(plans.append, target.SM_90), fusewright.backend("hopper"):
        batched(q=zeros(2, 1, 4, latent + rope), cache=mla.LatentCache(data, format, dense.scale, latent))
    descriptors = [each for each in plans[0].launches[0].arguments.values() if isinstance(each, Tma)]
    assert descriptors or (format, latent) == ("fp8_block", 256)
    for each in descriptors:
        assert each.tensor.data_ptr() % 16 == 0 and each.box[1] * each.tensor.itemsize % 16 == 0


def test_forcing_portable_on_cpu_tensors(monkeypatch, forget_plans):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    forget_plans()
    with fusewright.backend("portable"), pytest.raises(ValueError, match="portable backend cannot serve mla.decode"):
        batched()


def problem(requests, entry):
    """A function of tensors alone, and those tensors."""
    if entry == "paged":
        cache, table = requests.paged(64)
        q, indices = requests.batched_q, (requests.indices(requests.lengths), table)
    else:
        cache, q = requests.rows, requests.q
        indices = requests.indptr(requests.counts), requests.indptr(requests.lengths)
    format, options = cache.format, dict(sm_scale=0.07, return_lse=True)

    def decode(q, data, scale, first, second):
        cache = mla.LatentCache(data, format, scale)
        if entry == "paged":
            return mla.decode(q, cache, first, page_table=second, **options)
        return mla.decode_ragged(q, cache, first, second, **options)

    return decode, (q, cache.data, cache.scale, *indices)


def same(left, right):
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(left, right, strict=True))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("entry", ["paged", "ragged"])
def test_compiles_whole_and_once_for_all_batch_sizes(batch, entry, format):
    torch.compiler.reset()
    compiled = torch.compile(problem(batch([1], format), entry)[0], fullgraph=True, backend="aot_eager")
    for turn, lengths in enumerate([[70, 9], [130, 1, 65], [200, 5, 0, 77, 300]]):
        decode, tensors = problem(batch(lengths, format), entry)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            assert same(compiled(*tensors), decode(*tensors))


@pytest.mark.parametrize("entry", ["paged", "ragged"])
def test_autocast_changes_nothing(backend, batch, device, entry):
    decode, tensors = problem(batch([40]), entry)
    expected = decode(*tensors)
    with torch.autocast(device.type, torch.float16):
        assert same(decode(*tensors), expected)


@pytest.mark.parametrize(("entry", "tracked"), [("paged", 0), ("ragged", 1)])
def test_a_compiled_backward_raises(batch, entry, tracked):
    torch.compiler.reset()
    decode, tensors = problem(batch([40]), entry)
    expected = decode(*tensors)
    tensors[tracked].requires_grad_()
    results = torch.compile(decode, fullgraph=True, backend="aot_eager")(*tensors)
    assert same(results, expected)
    with pytest.raises(RuntimeError, match="mla.decode has no backward"):
        results[0].sum().backward()


def choose(format, rows, backend, requests, length, ragged=False, batch_invariant=False):
    """The schedule for a dense cache, of which only the shape counts."""
    q, indices = zeros(requests, 1, rows, 576), zeros(requests + ragged, dtype=torch.int32)
    given = dict(q=q, data=zeros(requests, length, 576), lengths=indices, format=format, latent_dim=512, num_splits=0)
    given |= dict(q=q[:, 0], qo_indptr=indices) if ragged else dict(batch_invariant=batch_invariant)
    return backend.choose(api.Decode._make(map(given.get, api.Decode._fields)), target.SM_90).schedule


KINDS = list(itertools.product(FORMATS, [16, 32, 128, 256], [hopper, portable]))


@pytest.mark.parametrize("options", [{}, dict(ragged=True), dict(batch_invariant=True)], ids=str)
def test_the_workspace_is_bounded_whatever_the_length(options):
    for kind, requests in itertools.product(KINDS, [4, 32, 64, 256]):
        sizes = [choose(*kind, requests, length, **options).workspace_bytes for length in (1024, 8192, 2**17, 2**24)]
        assert max(sizes) <= 64 * 2**20, (kind, requests)
        assert sizes[-1] == sizes[-2], (kind, requests)


@pytest.mark.parametrize("length", [1024, 8192])
def test_batch_invariant_configs_ignore_the_batch(length):
    for kind in KINDS:
        configs = [choose(*kind, requests, length, batch_invariant=True) for requests in (1, 4, 32, 256, 70_000)]
        assert len({chosen._replace(partitions=0, workspace_bytes=0) for chosen in configs}) == 1, kind
        assert not any(chosen.stream_k for chosen in configs)


def test_a_batch_invariant_batch_in_several_rounds(backend, batch, monkeypatch, forget_plans):
    if backend == "reference":
        pytest.skip("has no workspace")
    requests = batch([3, 40, 530])
    cache, table = requests.paged(64)
    at_once = requests.decode(cache, table, batch_invariant=True)
    monkeypatch.setattr(split_kv_config, "WORKSPACE_BYTES", 75_000)
    forget_plans()
    with fusewright.trace() as calls:
        in_rounds = requests.decode(cache, table, batch_invariant=True)
    assert (calls[0].config.schedule.splits, calls[0].config.schedule.partitions) == (2, 4)
    requests.check(in_rounds)
    assert same(in_rounds, at_once)
