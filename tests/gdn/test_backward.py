"""`gdn.chunk`'s backward. These call its operator alone, which spares the interpreter the forward."""

import itertools
from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import gdn
from fusewright.gdn.chunk import api, reference
from fusewright.harness import accuracy, checking
from fusewright.harness.accuracy import CHAIN
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.problems import FP16, boundaries, head_error
from fusewright.harness.inputs import Inputs

TUNED = {
    "three-tiles": Chunk(270, heads=1, states=True),
    "batch": Chunk(65, 2, heads=1, dtype=FP16, layout="transposed"),
    "packed": Chunk(3, lengths=(0, 1, 130), fused=True, states=True, layout="padded"),
    "repeated-key": Chunk(130, heads=1, kind="repeated-key"),
    "strong-decay": Chunk(130, heads=1, kind="strong-decay"),
}
UNTUNED = {
    "three-value-heads": Chunk(40, key_heads=2, heads=6, key_dim=16, value_dim=16, fused=True),
    "odd-dims": Chunk(70, heads=1, key_dim=21, value_dim=37, dtype=FP16, states=True, layout="shifted"),
    "96x192": Chunk(20, heads=1, key_dim=96, value_dim=192, states=True),
}
needs_portable = pytest.mark.parametrize("kernels", ["portable"], indirect=True)


def call_of(case, device):
    """The backward's call, and the problem that it was made from."""
    inputs = Inputs(device)
    problem = replace(case, training=True).problem(inputs)
    given = [*map(problem.tensors.get, api.DIFFERENTIABLE), boundaries(inputs, case.lengths)]
    incoming = problem.incoming["out"], problem.incoming.get("state")
    return api.ChunkBackward(*given, *incoming, case.key_dim**-0.5, case.fused, float(case.fused)), problem


def gradients_of(call):
    with checking.poisoned_allocations():
        return dict(zip(api.differentiable(call), api.BACKWARD(call), strict=True))


def exact_gradients_of(call):
    wide = call._replace(d_out=call.d_out.double(), **{n: t.double() for n, t in api.differentiable(call).items()})
    return dict(zip(api.differentiable(call), reference.backward(wide), strict=True))


def assert_accurate(call):
    found, expected = gradients_of(call), exact_gradients_of(call)
    errors = {name: head_error(found[name], expected[name]).max().item() for name in api.DIFFERENTIABLE[:5]}
    assert all(error < CHAIN for error in errors.values()), errors
    return found


def assert_passes(case, device, backend):
    call, problem = call_of(case, device)
    with fusewright.trace() as calls:
        found = {f"d_{name}": gradient for name, gradient in gradients_of(call).items()}
    expected = replace(case, training=True).expect(problem, call.cu_seqlens)
    assert accuracy.compare(found, {name: expected[name] for name in found}).problem is None
    assert calls[-1].backend == backend


def test_the_reference_gives_the_gradients_of_the_recurrence():
    case = Chunk(2, lengths=(70, 0, 5), key_heads=2, heads=4, key_dim=8, value_dim=6, fused=True, states=True)
    call, problem = call_of(case, torch.device("cpu"))

    def by_token(**tensors):
        return dict(
            zip(("out", "state"), reference.evaluate(call._replace(**tensors), reference.recurrence), strict=True)
        )

    def public(**tensors):
        results = gdn.chunk(**tensors, cu_seqlens=call.cu_seqlens, l2norm=True, max_beta=1)
        return dict(zip(("out", "state"), results, strict=True))

    torch.testing.assert_close(problem.in_fp64().run(public), problem.in_fp64().run(by_token), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", TUNED)
def test_gradients(device, kernels, name):
    assert_passes(TUNED[name], device, kernels)


@needs_portable
@pytest.mark.parametrize("name", UNTUNED)
def test_gradients_at_other_dims(device, kernels, name):
    assert_passes(UNTUNED[name], device, kernels)


def test_any_beta_and_a_negative_scale(device, kernels):
    """A token with a beta of 0 writes nothing, so its v has no gradient. Its beta has one."""
    call, _ = call_of(Chunk(100, heads=1), device)
    call.beta[:, 0::5], call.beta[:, 1::5], call.beta[:, 2::10], call.beta[:, 7::10] = 0, 1e-30, 2, -0.25
    assert not assert_accurate(call._replace(scale=-0.3))["v"][:, 0::5].any()


def test_the_gradient_of_g_is_accurate_where_every_token_decays_strongly(device, kernels):
    """It is then a thousandth of the terms that cancel in it."""
    call, _ = call_of(Chunk(100, heads=1), device)
    call.g.fill_(-6)
    assert_accurate(call)


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")
def test_nan_stays_in_its_own_sequence_and_padding_gets_zeros(device, kernels):
    bounds, names = [3, 40, 50, 120], (*api.DIFFERENTIABLE[:5], "d_out")
    call, _ = call_of(Chunk(125, heads=1), device)
    spans = [slice(*span) for span in itertools.pairwise(bounds)][::2]
    alone = [gradients_of(call._replace(**{name: getattr(call, name)[:, span] for name in names})) for span in spans]
    for tensor in (getattr(call, name) for name in names):
        tensor[:, :3] = tensor[:, 40:50] = tensor[:, 120:] = torch.nan
    for name, gradient in gradients_of(call._replace(cu_seqlens=torch.tensor(bounds, device=device))).items():
        assert not gradient[:, :3].any() and not gradient[:, 120:].any() and gradient[:, 40:50].isnan().all()
        for span, expected in zip(spans, alone, strict=True):
            torch.testing.assert_close(gradient[:, span], expected[name])


@pytest.mark.parametrize("batch, tokens, bounds", [(2, 0, None), (0, 5, None), (1, 0, [0, 0]), (1, 5, [2])])
def test_with_no_tokens_the_gradient_of_the_state_passes_through(device, kernels, batch, tokens, bounds):
    call, _ = call_of(Chunk(5, 2, heads=1, fused=True), device)
    call = call._replace(**{name: getattr(call, name)[:batch, :tokens] for name in (*api.DIFFERENTIABLE[:5], "d_out")})
    initial, d_state = torch.randn(2, batch if bounds is None else len(bounds) - 1, 1, 128, 128, device=device)
    cu_seqlens = bounds and torch.tensor(bounds, device=device)
    found = gradients_of(call._replace(initial_state=initial, d_state=d_state, cu_seqlens=cu_seqlens))
    assert torch.equal(found.pop("initial_state"), d_state) and not any(t.any() for t in found.values())


@pytest.mark.gpu
def test_long_sequences_of_nearly_equal_keys(device, kernels):
    call, _ = call_of(Chunk(8192, kind="repeated-key"), device)
    noise = call_of(Chunk(8192), device)[0].k
    assert_accurate(call._replace(k=reference.l2norm(call.k.float() + 0.1 * noise.float()).to(noise.dtype)))


@pytest.mark.gpu
def test_many_tiles_repeat_bit_for_bit(device, kernels):
    call, _ = call_of(Chunk(3, lengths=(9000, 0, 70, 900) * 4, fused=True, states=True), device)
    first = assert_accurate(call._replace(d_state=None))
    for _ in range(5):
        assert all(map(torch.equal, first.values(), gradients_of(call._replace(d_state=None)).values()))
