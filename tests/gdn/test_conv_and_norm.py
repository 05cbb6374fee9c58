"""`gdn.conv` and `gdn.gated_norm`. The harness's cases compare each, and its gradients, with autograd in fp64."""

import itertools

import pytest
import torch
from torch.nn import functional

import fusewright
from fusewright import gdn
from fusewright.harness import checking
from fusewright.harness.families.gdn.checks import CHECKS
from fusewright.harness.families.gdn.layers import Conv, Norm
from fusewright.harness.families.gdn.problems import FP32
from fusewright.runtime.target import has_triton

needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")
CASES = {case.name: case for case in CHECKS if case.operator in ("gdn.conv", "gdn.gated_norm")}
TRAINED = dict(dtype=FP32, bias=True, states=True, training=True, channels=(5,))
CASES |= {
    "no-tokens": Conv(0, 2, **TRAINED).case(""),
    "eight-taps": Conv(0, lengths=(3, 57, 0, 58), taps=8, activation=None, **TRAINED, layout="spread").case(""),
    "one-row": Norm((7,), FP32, training=True, layout="spread").case(""),
    "no-rows": Norm((0, 3, 8), training=True).case(""),
}


@pytest.mark.parametrize("name", CASES)
def test_they_pass_the_checks(device, single_kernel_backend, name):
    assert checking.check(CASES[name], single_kernel_backend, device).verdict.problem is None


def test_each_document_is_pytorchs_convolution_alone(device, single_kernel_backend):
    ends = [0, 0, 1, 3, 66, 131]
    x, weight, bias, states = (torch.randn(*s, device=device) for s in ([1, 131, 6], [6, 4], [6], [5, 6, 3]))
    out, finals = gdn.conv(x, weight, bias, initial_state=states, cu_seqlens=torch.tensor(ends, device=device))
    for (start, end), state, final in zip(itertools.pairwise(ends), states, finals, strict=True):
        history = torch.cat([state, x[0, start:end].T], 1)
        assert torch.equal(final, history[:, -3:])
        if end > start:
            expected = functional.conv1d(history.double(), weight.double()[:, None], bias.double(), groups=6)
            torch.testing.assert_close(out[0, start:end], functional.silu(expected).T.float())


def test_nan_stays_in_its_document(device, single_kernel_backend):
    x, incoming = torch.randn(2, 1, 12, 4, device=device)
    x[:, 4:7] = incoming[:, 4:7] = x[:, 11] = incoming[:, 11] = torch.nan
    out, _ = gdn.conv(
        x.requires_grad_(), torch.randn(4, 4, device=device), cu_seqlens=torch.tensor([0, 4, 7, 11], device=device)
    )
    for found in out, *torch.autograd.grad(out, x, incoming):
        assert found.isnan().any(2)[0].tolist() == [4 <= token < 7 for token in range(12)]


@needs_triton
def test_a_boundary_past_the_tensor_gives_nan_in_its_document(device):
    x, weight = torch.randn(1, 9, 4, device=device), torch.randn(4, 4, device=device)
    with fusewright.backend("portable"):
        out, finals = gdn.conv(x, weight, cu_seqlens=torch.tensor([0, 4, 2**40], device=device))
    assert out[:, :4].isfinite().all() and out[:, 4:].isnan().all() and finals[1].isnan().all()


def test_a_gradient_may_come_through_the_final_state_alone(device, single_kernel_backend):
    x, state = (
        torch.randn(1, 2, 4, device=device).requires_grad_(),
        torch.randn(1, 4, 3, device=device).requires_grad_(),
    )
    gdn.conv(x, torch.randn(4, 4, device=device), initial_state=state)[1].sum().backward()
    assert x.grad.eq(1).all() and state.grad[0].tolist() == [[0, 0, 1]] * 4


def test_the_norm_is_qwens(device, single_kernel_backend):
    modeling = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    layer, (x, z) = modeling.Qwen3NextRMSNormGated(24, eps=0.1).to(device), torch.randn(2, 5, 24, device=device)
    torch.nn.init.normal_(layer.weight)
    torch.testing.assert_close(gdn.gated_norm(x, z, layer.weight, eps=0.1), layer(x, z))


@needs_triton
def test_slices_of_an_interleaved_projection_are_not_copied():
    from fusewright.runtime import dry_run
    from fusewright.runtime.target import SM_90

    joined, plans = torch.zeros(2, 5, 4, 96), []
    with dry_run.reading(plans.append, SM_90):
        gdn.conv(joined[..., :64], torch.zeros(256, 4))
        gdn.gated_norm(torch.zeros(2, 5, 4, 2, 16), joined[..., 64:].unflatten(3, (2, 16)), torch.zeros(16))
    assert [len(plan.steps) for plan in plans] == [1, 1]


X, WEIGHT = torch.zeros(1, 5, 4), torch.zeros(4, 4)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: gdn.conv(X.mT, WEIGHT), r"weight has shape \[4, 4\]; accepted: \[5, taps\]"),
        (lambda: gdn.conv(X, WEIGHT[:, :1]), "the number of taps is 1"),
        (lambda: gdn.conv(X, WEIGHT, activation="relu"), "activation is 'relu'"),
        (lambda: gdn.conv(X, WEIGHT, initial_state=torch.zeros(1, 4, 4)), r"accepted: \[1, 4, 3\]"),
        (lambda: gdn.conv(X, WEIGHT, cu_seqlens=torch.tensor([0, 6])), "cu_seqlens holds 6"),
        (lambda: gdn.conv(X, WEIGHT, cu_seqlens=torch.tensor([0, 3, 2])), "cu_seqlens decreases"),
        (lambda: gdn.conv(X.expand(2, 5, 4), WEIGHT, cu_seqlens=torch.tensor([0, 5])), "x has a batch of 2"),
        (lambda: gdn.gated_norm(X, X[0], WEIGHT[0]), "z has shape"),
        (lambda: gdn.gated_norm(X, X, WEIGHT[0], gate="tanh"), "gate is 'tanh'"),
        (lambda: gdn.gated_norm(X, X, WEIGHT[0], eps=-1), "eps is -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
