"""Against flash-linear-attention itself: its signatures and its naive recurrence, and on a GPU its kernels."""

import inspect

import pytest
import torch

from fusewright.compat import fla as ours
from fusewright.harness.accuracy import CHAIN
from fusewright.harness.families.gdn.problems import head_error, state_error, tensor_error

theirs = pytest.importorskip("fla.ops.gated_delta_rule")
pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
each_function = pytest.mark.parametrize("name", ours.__all__)
INSIDE = dict(use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, use_gate_in_kernel=True)


def draw(device, batch, tokens, sequences=None):
    """K and V differ, so that a transposed state cannot pass."""
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, tokens, 2, 32, device=device), dim=-1).bfloat16()
    v, (g, beta) = (
        torch.randn(batch, tokens, 4, 64, device=device).bfloat16(),
        torch.rand(2, batch, tokens, 4, device=device),
    )
    return dict(
        q=q, k=k, v=v, g=-0.2 * g, beta=beta, initial_state=torch.randn(sequences or batch, 4, 32, 64, device=device)
    )


def naive(q, k, v, g, beta, **options):
    """It has no grouped heads."""
    q, k = (each.repeat_interleave(2, 2) for each in (q, k))
    return theirs.naive_recurrent_gated_delta_rule(q, k, v, beta, g, output_final_state=True, **options)


def assert_near(found, expected):
    assert (found[0].dtype, found[1].dtype) == (torch.bfloat16, torch.float32) and found[1].is_contiguous()
    assert head_error(found[0], expected[0]).max() < CHAIN and state_error(found[1], expected[1]).max() < CHAIN


@each_function
def test_the_signatures_agree(name):
    def parameters(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert parameters(ours) == parameters(theirs)


@each_function
@pytest.mark.parametrize("tokens", [3, 70])
def test_states_in_either_order(device, name, tokens):
    given, function = draw(device, 2, tokens), getattr(ours, name)
    before, expected = given["initial_state"].clone(), naive(**given, scale=0.3)
    assert_near(function(**given, scale=0.3, output_final_state=True), expected)
    assert torch.equal(given["initial_state"], before) and function(**given)[1] is None
    given["initial_state"] = before.mT.bfloat16()
    assert_near(
        function(**given, scale=0.3, output_final_state=True, state_v_first=True), (expected[0], expected[1].mT)
    )


@each_function
def test_the_norm_and_the_gates_inside(device, name):
    given, (a_log, dt_bias) = draw(device, 2, 5), torch.randn(2, 4, device=device)
    del given["initial_state"]
    outside = dict(
        g=-a_log.exp() * torch.nn.functional.softplus(given["g"] + dt_bias), beta=2 * given["beta"].sigmoid()
    )
    options = dict(INSIDE, A_log=a_log, dt_bias=dt_bias, allow_neg_eigval=True, output_final_state=True)
    assert_near(
        getattr(ours, name)(**given | dict(q=4 * given["q"], k=8 * given["k"]), **options), naive(**given | outside)
    )


@each_function
def test_packed_sequences_and_their_gradients(device, name):
    given = {key: t.requires_grad_() for key, t in draw(device, 1, 8, sequences=2).items()}
    found = getattr(ours, name)(**given, cu_seqlens=torch.tensor([0, 3, 8], device=device), output_final_state=True)
    parts = [
        naive(**{key: t[n : n + 1] if key == "initial_state" else t[:, span] for key, t in given.items()})
        for n, span in enumerate([slice(3), slice(3, 8)])
    ]
    expected = torch.cat([out for out, _ in parts], 1), torch.cat([state for _, state in parts])
    assert_near(found, expected)
    incoming = [torch.randn_like(each) for each in found]
    gradients = [torch.autograd.grad(results, [*given.values()], incoming) for results in (found, expected)]
    assert max(map(tensor_error, *gradients)) < CHAIN


def test_g_and_beta_have_defaults(device):
    given = draw(device, 2, 4)
    expected = naive(**given | dict(g=torch.zeros_like(given.pop("g")), beta=torch.ones_like(given.pop("beta"))))
    assert_near(ours.fused_recurrent_gated_delta_rule(**given, output_final_state=True), expected)


@pytest.mark.gpu
@each_function
def test_its_kernels_agree(monkeypatch, name):
    monkeypatch.setenv("FLA_FLASH_QLA", "0")
    given = draw("cuda", 2, 150 if name.startswith("chunk") else 4)
    given |= dict(INSIDE, A_log=torch.randn(4).cuda() - 2, dt_bias=torch.randn(4).cuda(), output_final_state=True)
    assert_near(getattr(ours, name)(**given), getattr(theirs, name)(**given))


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("chunk_gated_delta_rule", dict(cp_context=object()), "context parallelism is not supported"),
        ("chunk_gated_delta_rule", dict(head_first=True), "head_first is True"),
        ("chunk_gated_delta_rule", dict(use_gate_in_kernel=True), "A_log is None"),
        ("chunk_gated_delta_rule", dict(state_v_first=True), r"initial_state has shape .* \[sequences, 4, 64, 32\]"),
        ("fused_recurrent_gated_delta_rule", dict(gk=torch.zeros(1)), "a decay for each channel is not supported"),
        ("fused_recurrent_gated_delta_rule", dict(allow_neg_eigval=True), "only with use_beta_sigmoid_in_kernel"),
        ("fused_recurrent_gated_delta_rule", dict(initial_state=torch.zeros(3, 4, 32, 64)), r"accepted: \[2, 4, 32"),
    ],
)
def test_what_it_refuses(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ours, name)(**draw("cpu", 2, 3) | options)
