from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import attention
from fusewright.harness import accuracy, checking
from fusewright.harness.families.attention.decode_checks import CASES, Decode, exact
from fusewright.harness.inputs import Inputs
from fusewright.runtime import target as targets


@pytest.fixture(params=["portable", "ampere", "ampere-sm_86"])
def kernels(request, device):
    """Without a GPU, "ampere" runs in the emulator: as sm_90, with PDL and FP8 instructions, and as sm_86, without."""
    name, _, older = request.param.partition("-")
    if not targets.has_triton() or (device.type == "cuda" and (older or (torch.version.hip and name == "ampere"))):
        pytest.skip("cannot run here")
    if name == "ampere" and device.type == "cpu":
        target = targets.SM_86 if older else targets.SM_90
        with request.getfixturevalue("emulator").emulating(target=target, num_sms=11), fusewright.backend(name):
            yield name
    else:
        with fusewright.backend(name):
            yield name


def passes(case, device):
    """Returns the names of the kernels that ran."""
    with fusewright.trace() as calls:
        assert checking.attempt(case(Inputs(device)))[1].problem is None
    return calls[-1].kernel.split("+")


def paged(device, lengths, columns=160, queries=1):
    q = torch.randn(len(lengths), queries, 4, 16, device=device).bfloat16() * 3
    k_cache, v_cache = torch.randn(2, 50, 4, 2, 16, device=device).bfloat16()
    table = torch.randint(50, (len(lengths), columns), device=device)
    return dict(q=q, k_cache=k_cache, v_cache=v_cache, lengths=torch.tensor(lengths, device=device), page_table=table)


@pytest.mark.parametrize("name", [name for name in CASES if name != "fp32-spread"])
def test_check_cases(kernels, device, name):
    passes(CASES[name], device)


@pytest.mark.parametrize(
    "case",
    [
        Decode((1100, 0, 1, 129, 0, 128, 127, 700, 2), heads=2, kv_heads=1, dim=16, sinks=True),
        Decode((600, 3), queries=8, heads=12, kv_heads=1, dim=16, window=520, soft_cap=1e4),
        Decode((2000, 517), queries=2, heads=2, kv_heads=1, dim=16, page_size=5, window=600, ring=True, is_fp8=True),
        Decode((1300,), heads=3, kv_heads=3, dim=16, page_size=None, dtype=torch.float16, is_fp8=True),
        Decode((260,), queries=7, heads=8, kv_heads=1, dim=128, is_fp8=True),
    ],
    ids=["ragged", "two-row-blocks", "fp8-ring", "one-request", "large-q"],
)
def test_split_requests(kernels, device, case):
    assert "combine_splits" in passes(case, device)


@pytest.mark.parametrize(
    "case",
    [
        *(CASES[name] for name in ("paged", "dense", "short", "many-rows", "paged-ring")),
        replace(CASES["speculative"], lengths=(600, 600, 0, 3, 65)),
        replace(CASES["ring"], lengths=(700, 700, 30, 251), soft_cap=None, dtype=torch.float32),
    ],
)
def test_a_cpu_takes_sdpa(case):
    with fusewright.trace() as calls:
        passes(case, torch.device("cpu"))
    assert calls[-1].backend == "cpu"


@pytest.mark.parametrize("name", CASES)
def test_the_reference(device, name):
    with fusewright.backend("reference"):
        passes(CASES[name], device)


def test_other_layouts_take_the_portable_kernel(device):
    for layout in "shifted", "spread":
        with fusewright.backend("portable"):
            passes(replace(CASES["short"], layout=layout), device)


def test_a_wrong_window_fails_the_check(device, monkeypatch):
    real = attention.decode
    monkeypatch.setattr(attention, "decode", lambda *given, window, **named: real(*given, window=window - 1, **named))
    assert checking.attempt(CASES["paged-ring"](Inputs(device)))[1].problem


@pytest.mark.parametrize("columns", [20, 160], ids=["whole", "split"])
def test_a_bad_length_or_page_spoils_only_its_request(kernels, device, columns):
    call = paged(device, [4 * columns, 7, 7, 4 * columns - 9, 30, 7], columns)
    good = attention.decode(**call)
    call["lengths"][1], call["lengths"][2] = 4 * columns + 1, -1
    call["page_table"][3, columns - 4], call["page_table"][4, 0], call["page_table"][5, 2] = 2**32 + 1, -1, -7
    out, lse = attention.decode(**call, return_lse=True)
    assert out[1:5].isnan().all() and lse[1:5].isnan().all()
    assert torch.equal(out[[0, 5]], good[[0, 5]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_nan_in_the_cache_reaches_only_the_heads_that_see_it(kernels, device, dtype):
    q, cache = torch.randn(3, 1, 4, 16, device=device).bfloat16(), torch.randn(2, 3, 9, 2, 16, device=device)
    cache[0, 0, 4, 1, 6] = cache[1, 1, 8, 0, 3] = cache[:, 2, 8] = torch.nan
    out = attention.decode(q, *cache.to(dtype), torch.tensor([9, 9, 8], device=device))
    assert out.isnan().any(-1)[:, 0].int().tolist() == [[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]]


def test_every_fp8_value(kernels, device):
    stored = torch.arange(256, dtype=torch.uint8, device=device).view(4, 1, 1, 64).view(torch.float8_e4m3fn)
    q = torch.zeros(4, 1, 1, 64, dtype=torch.bfloat16, device=device)
    out = attention.decode(q, torch.zeros_like(q).to(stored.dtype), stored, torch.ones(4, device=device).int())
    torch.testing.assert_close(out, stored.bfloat16(), rtol=0, atol=0, equal_nan=True)


def check_nothing_to_see(device):
    sinks = torch.tensor([1.0, -torch.inf, -2.0, 0.0], device=device)
    call = paged(device, [0, 0], columns=0)
    for changes in {}, dict(k_cache=call["k_cache"][:0], v_cache=call["v_cache"][:0]):
        out, lse = attention.decode(**call | changes, sinks=sinks, return_lse=True)
        assert not out.any()
        torch.testing.assert_close(lse, sinks[:, None].expand(2, 4, 1))
    assert attention.decode(**paged(device, [5], queries=0)).shape == (1, 0, 4, 16)
    none = {name: each if "cache" in name else each[:0] for name, each in paged(device, [5]).items()}
    assert attention.decode(**none).shape == (0, 1, 4, 16)


def test_nothing_to_see(kernels, device):
    check_nothing_to_see(device)


def test_nothing_to_see_on_a_cpu():
    check_nothing_to_see(torch.device("cpu"))


def test_it_agrees_with_training_attention(device):
    q, (k, v) = (
        torch.randn(2, 3, 4, 32, device=device).bfloat16(),
        torch.randn(2, 2, 50, 2, 32, device=device).bfloat16(),
    )
    options = dict(sinks=torch.randn(4, device=device), soft_cap=2.0, return_lse=True)
    mask = attention.masks.band(50, (9, None), causal=True, seqlen_q=3, device=device)
    found = attention.decode(q, k, v, torch.tensor([50, 50], device=device), window=10, **options)
    torch.testing.assert_close(found, attention.attention(q, k, v, mask, **options), rtol=1e-2, atol=1e-2)


def test_a_ring_filled_by_append_holds_only_its_window(single_kernel_backend, device):
    q, k, v = torch.randn(3, 11, 2, 16, device=device).bfloat16()
    caches, slot = q.new_full((2, 1, 4, 2, 16), torch.nan), torch.zeros(1, dtype=torch.int32, device=device)
    for token in range(11):
        now = slice(token, token + 1)
        new_q = attention.append(q[now], k[now], v[now], *caches, slot, slot + token, ring=True)
        out = attention.decode(new_q[None], *caches, slot + token + 1, window=4, ring=True)
        expected = exact(q[now], k[: token + 1], v[: token + 1], 0.25, window=4)[0]
        assert accuracy.relative_error(out[0], expected).max() <= accuracy.PRODUCT


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda call: dict(q=call["q"][0]), r"q has shape \[1, 4, 16\]"),
        (lambda call: dict(q=call["q"][:, :, :3]), "k_cache has 2 heads"),
        (lambda call: dict(v_cache=call["v_cache"].half()), "v_cache has dtype"),
        (lambda call: dict(lengths=[5, 9]), "lengths is a list"),
        (lambda call: dict(lengths=call["lengths"] * 99), "lengths holds 891; accepted: 0 to 640"),
        (lambda call: dict(page_table=call["page_table"] * 0 + 50), "page_table holds 50; accepted: 0 to 49"),
        (lambda call: dict(page_table=None, k_cache=call["k_cache"][:1], v_cache=call["v_cache"][:1]), "has 1 pages"),
        (lambda call: dict(page_table=None, ring=True, window=5), "lengths holds 5; accepted: 0 to 4"),
        (lambda call: dict(ring=True), "window is None"),
        (lambda call: dict(window=0), "window is 0"),
        (lambda call: dict(soft_cap=0.0), "soft_cap is 0.0"),
        (lambda call: dict(sm_scale=torch.nan), "sm_scale is nan"),
        (lambda call: dict(sinks=torch.ones(2)), "sinks has shape"),
        (lambda call: dict(k_scale=torch.ones(1)), "k_scale is given"),
        (lambda call: dict(out=call["q"]), "out overlaps q"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    call = paged("cpu", [5, 9])
    with pytest.raises((ValueError, TypeError), match=message):
        attention.decode(**call | change(call))


@pytest.mark.gpu
@pytest.mark.parametrize("requests, columns", [(1, 8), (1, 300), (7, 8), (7, 300)])
def test_a_graph_follows_lengths_and_pages_that_change_after_the_guess(device, requests, columns):
    """The kernel ahead admits decode at once, and only then writes its indices."""
    if not targets.target_of(device).has_pdl:
        pytest.skip("needs PDL")
    from support.late_copy import late_copy

    call = paged(device, [1] * requests, columns)
    state, coming = torch.zeros(2, requests, 1 + columns, dtype=torch.int32, device=device)

    def attend(indices):
        return attention.decode(
            **call | dict(lengths=indices[:requests], page_table=indices[requests:].view(-1, columns))
        )

    state, coming, graph = state.flatten(), coming.flatten(), torch.cuda.CUDAGraph()
    late_copy(state, coming)
    attend(state)
    with torch.cuda.graph(graph):
        late_copy(state, coming)
        out = attend(state)
    for turn in range(6):
        if turn % 3 != 1:
            coming[:requests].random_(4 * columns + 1)
        if turn % 3 != 2:
            coming[requests:].random_(50)
        graph.replay()
        assert torch.equal(out, attend(coming))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["portable", "ampere"])
def test_pages_past_32_bit_offsets(device, name):
    if name == "ampere" and torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    cache = torch.empty(2**31 // 4096 + 40, 16, 2, 128, dtype=torch.bfloat16, device=device)
    q, k, v = (torch.randn(size, 2, 128, device=device).bfloat16() for size in (1, 300, 300))
    table, slots = torch.arange(len(cache) - 19, len(cache), device=device), torch.arange(300, device=device)
    caches = cache[:, :, :1], cache[:, :, 1:]
    with fusewright.backend(name):
        attention.append(k, k[:, :1], v[:, :1], *caches, slots + table[0] * 16)
        out = attention.decode(q[None], *caches, slots[-1:] + 1, page_table=table[None])
    assert accuracy.relative_error(out[0], exact(q, k[:, :1], v[:, :1], 128**-0.5)[0]).max() <= accuracy.PRODUCT
