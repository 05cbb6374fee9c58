import pytest
import torch

import fusewright
from fusewright import attention, rope
from fusewright.harness import checking
from fusewright.harness.families.attention.append_checks import CASES, Append
from fusewright.harness.inputs import Inputs


def arguments(device):
    q, k, v = torch.randn(4, 8, 16, device=device).bfloat16().split([4, 2, 2], 1)
    k_cache, v_cache = torch.zeros(2, 3, 4, 2, 16, dtype=torch.bfloat16, device=device)
    slots, positions = torch.tensor([[5, 2, 11, 0], [3, 0, 9, 1]], device=device)
    table = rope.table(10, 8, device=device)
    return dict(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots, positions=positions, cos_sin=table)


@pytest.mark.parametrize("case", [*CASES.values(), Append(dim=6, width=2, dtype=torch.float32)], ids=[*CASES, "tiny"])
def test_check_cases(single_kernel_backend, device, case):
    assert checking.attempt(case(Inputs(device)))[1].problem is None


@pytest.mark.parametrize("style", ["halves", "interleaved"])
def test_it_rotates_as_rope_does_and_needs_no_cache(single_kernel_backend, device, style):
    call = arguments(device) | dict(k_cache=None, v_cache=None, slots=None)
    q, k, v = attention.append(**call, style=style, return_kv=True)
    for new, old in (q, call["q"]), (k, call["k"]):
        assert torch.equal(new, rope.rotate(old, call["positions"], call["cos_sin"], style=style))
    assert v is call["v"]


def test_a_bad_slot_or_position_spoils_only_its_token(device):
    pytest.importorskip("triton")
    call = arguments(device)
    with fusewright.backend("portable"):
        good = attention.append(**call | dict(slots=torch.full_like(call["slots"], -1)))
        assert not call["k_cache"].any() and not call["v_cache"].any()
        call["slots"][0], call["slots"][1], call["positions"][2] = 12, -2, 10
        q = attention.append(**call)
    assert q[:3].isnan().all() and torch.equal(q[3], good[3])
    keys = call["k_cache"].flatten(0, 1)
    assert keys[11, :, :8].isnan().all() and keys[0].all() and not keys[1:11].any()


def test_no_tokens(single_kernel_backend, device):
    call = {
        name: each if "cache" in name or name == "cos_sin" else each[:0] for name, each in arguments(device).items()
    }
    assert attention.append(**call).shape == (0, 4, 16)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda call: dict(v=None), "v is None; accepted with k"),
        (lambda call: dict(positions=None), "positions is None; accepted with cos_sin"),
        (lambda call: dict(slots=call["slots"] + 1), "slots holds 12; accepted: -1 to 11"),
        (lambda call: dict(positions=call["positions"] + 1), "positions holds 10; accepted: 0 to 9"),
        (lambda call: dict(cos_sin=torch.ones(10, 18)), "an even width from 2 to 16"),
        (lambda call: dict(k=call["k"][:, :1], v=call["v"][:, :1]), "k_cache has shape"),
        (lambda call: dict(q_weight=torch.ones(64)), "q_weight has shape"),
        (lambda call: dict(style="neox"), "style is 'neox'"),
        (lambda call: dict(v_cache=call["k_cache"]), "k_cache overlaps v_cache"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    call = arguments("cpu")
    with pytest.raises(ValueError, match=message):
        attention.append(**call | change(call))
