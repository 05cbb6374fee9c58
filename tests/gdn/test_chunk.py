"""`gdn.chunk`'s forward. The harness's cases compare it with the reference in fp64."""

import itertools
from dataclasses import replace

import pytest
import torch

import fusewright
from fusewright import gdn
from fusewright.gdn.chunk import api, reference
from fusewright.harness import checking
from fusewright.harness.accuracy import CHAIN
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.problems import FP16, tensor_error
from fusewright.harness.inputs import Inputs

CASES = {
    "batch": Chunk(130, 2, heads=1, states=True),
    "one-token": Chunk(1, heads=1),
    "packed": Chunk(3, lengths=(0, 1, 2, 63, 65), heads=1, fused=True, states=True, layout="padded"),
    "three-value-heads": Chunk(64, key_heads=2, heads=6, key_dim=16, value_dim=16, layout="transposed"),
    "repeated-key": Chunk(192, heads=1, kind="repeated-key"),
    "strong-decay": Chunk(130, heads=1, kind="strong-decay"),
    "odd-dims": Chunk(70, heads=1, key_dim=21, value_dim=37, dtype=FP16, states=True, layout="shifted"),
    "wide-keys": Chunk(70, heads=1, key_dim=160, value_dim=24, fused=True),
}


def tensors_of(case, device):
    return case.problem(Inputs(device)).tensors


@pytest.mark.parametrize("kind", ["usual", "no-decay", "strong-decay", "repeated-key"])
def test_the_reference_is_the_recurrence(kind):
    case = Chunk(2, lengths=(70, 0, 64), key_heads=2, heads=4, key_dim=8, value_dim=6, kind=kind, states=True)
    tensors = {name: t.double() for name, t in tensors_of(case, torch.device("cpu")).items()}
    bounds = torch.tensor([0, 70, 70, 134])
    call = api.Chunk(*map(tensors.get, api.DIFFERENTIABLE), bounds, 0.5, False, 0.0)
    found = gdn.chunk(**tensors, cu_seqlens=bounds, scale=0.5)
    torch.testing.assert_close(found, reference.evaluate(call, reference.recurrence), rtol=1e-9, atol=1e-10)


def test_two_tokens_by_hand():
    """The second token halves the state, and moves its value for the same key halfway to 4."""
    q = k = torch.tensor([1.0, 0.0]).expand(1, 2, 1, 2)
    v, g, beta = torch.tensor([[2.0, 4.0], [0.0, -torch.tensor(2.0).log()], [1.0, 0.5]]).view(3, 1, 2, 1)
    out, state = gdn.chunk(q, k, v[..., None], g, beta, scale=3.0)
    torch.testing.assert_close(out.flatten(), torch.tensor([6.0, 7.5]))
    torch.testing.assert_close(state.flatten(), torch.tensor([2.5, 0.0]))


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_pass_the_checks(device, kernels, name):
    with fusewright.backend("reference"):
        trial = CASES[name](Inputs(device))
    with fusewright.trace() as calls:
        assert checking.attempt(trial)[1].problem is None
    assert calls[-1].backend == (kernels if CASES[name].key_dim == 128 else "portable")


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")
def test_nan_stays_in_its_own_sequence_and_padding_gives_zeros(device, kernels):
    bounds = [3, 40, 50, 130]
    tensors = tensors_of(Chunk(140, heads=1), device)
    alone = [gdn.chunk(**{n: t[:, a:b] for n, t in tensors.items()}) for a, b in itertools.pairwise(bounds)]
    for tensor in tensors.values():
        tensor[:, :3] = tensor[:, 40:50] = tensor[:, 130:] = torch.nan
    out, states = gdn.chunk(**tensors, cu_seqlens=torch.tensor(bounds, device=device))
    assert not out[:, :3].any() and not out[:, 130:].any() and states[1].isnan().all()
    for place in 0, 2:
        assert torch.equal(out[:, bounds[place] : bounds[place + 1]], alone[place][0])
        assert torch.equal(states[place], alone[place][1][0])


@pytest.mark.parametrize("q_size, v_size", [(2.0**-30, 2.0**30), (2.0**30, 2.0**-30)])
def test_bf16_keeps_its_range(device, kernels, q_size, v_size):
    tensors = tensors_of(Chunk(70, heads=1, kind="repeated-key"), device)
    out, state = gdn.chunk(**tensors)
    scaled_out, scaled_state = gdn.chunk(**tensors | dict(q=tensors["q"] * q_size, v=tensors["v"] * v_size))
    assert tensor_error(scaled_out, out) < 1e-4 and tensor_error(scaled_state / v_size, state) < 1e-4


def test_zero_keys_and_beta_up_to_two(device, kernels):
    tensors = tensors_of(Chunk(100, heads=1, fused=True), device)
    tensors["k"][:, 10:20] = tensors["q"][:, 15:25] = 0
    found = gdn.chunk(**tensors, l2norm=True, max_beta=2)
    with fusewright.backend("reference"):
        expected = gdn.chunk(**{name: t.double() for name, t in tensors.items()}, l2norm=True, max_beta=2)
    assert max(map(tensor_error, found, expected)) < CHAIN


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")
def test_a_boundary_past_the_tokens_gives_nan(device, kernels):
    out, states = gdn.chunk(
        **tensors_of(Chunk(20, heads=1), device), cu_seqlens=torch.tensor([0, 8, 99], device=device)
    )
    assert out[:, :8].isfinite().all() and states[0].isfinite().all()
    assert out[:, 8:].isnan().all() and states[1].isnan().all()


@pytest.mark.parametrize("batch, tokens, bounds", [(2, 0, None), (0, 5, None), (1, 0, [0, 0]), (1, 5, [2])])
def test_no_tokens_leave_the_state_as_it_was(device, kernels, batch, tokens, bounds):
    tensors = {name: t[:batch, :tokens] for name, t in tensors_of(Chunk(5, 2, heads=1), device).items()}
    initial = torch.randn(batch if bounds is None else len(bounds) - 1, 1, 128, 128, device=device)
    out, state = gdn.chunk(**tensors, initial_state=initial, cu_seqlens=bounds and torch.tensor(bounds, device=device))
    assert out.shape == tensors["v"].shape and not out.any() and torch.equal(state, initial)


SMALL = Chunk(4, key_heads=2, heads=4, key_dim=8, value_dim=6)


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(q=None), TypeError, "q is a NoneType"),
        (dict(g=None), TypeError, "g is a NoneType"),
        (dict(q=torch.zeros(4, 2, 8)), ValueError, r"q has shape \[4, 2, 8\]"),
        (dict(k=torch.zeros(1, 4, 2, 8)), TypeError, "k has dtype torch.float32; accepted: torch.bfloat16"),
        (dict(v=torch.zeros(1, 4, 3, 6).bfloat16()), ValueError, "v has 3 heads; accepted: a multiple of q's 2"),
        (dict(v=torch.zeros(1, 4, 4, 257).bfloat16()), ValueError, "v has head dim 257"),
        (dict(beta=torch.zeros(1, 4, 2)), ValueError, r"beta has shape \[1, 4, 2\]; accepted: \[1, 4, 4\]"),
        (dict(initial_state=torch.zeros(1, 4, 8, 6)), ValueError, r"initial_state .* accepted: \[1, 4, 6, 8\]"),
        (dict(initial_state=torch.zeros(1, 4, 6, 8).half()), TypeError, "initial_state has dtype torch.float16"),
        (dict(dt_bias=torch.zeros(4)), ValueError, "dt_bias is given without a_log"),
        (dict(cu_seqlens=[0, 4]), TypeError, "cu_seqlens is a list"),
        (dict(cu_seqlens=torch.tensor([0, 5])), ValueError, "cu_seqlens holds 5; accepted: 0 to 4"),
        (dict(cu_seqlens=torch.tensor([0, 3, 2])), ValueError, "cu_seqlens decreases"),
        (dict(max_beta=0), ValueError, "max_beta is 0"),
        (dict(scale=float("nan")), ValueError, "scale is nan"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gdn.chunk(**tensors_of(SMALL, torch.device("cpu")) | change)


def test_packing_needs_a_batch_of_one():
    with pytest.raises(ValueError, match="q has a batch of 2; accepted with cu_seqlens: 1"):
        gdn.chunk(**tensors_of(replace(SMALL, batch=2), torch.device("cpu")), cu_seqlens=torch.tensor([0, 4]))
