"""Every Ampere kernel. Without a GPU they run in the emulator."""

from dataclasses import replace

import pytest
import torch

from fusewright.harness.families.attention.checks import Attention

BASE = Attention(None, 130, 260, causal=True)
MASKED = replace(BASE, mask="random", queries=260, keys=140, heads=2, mask_heads=2, causal=False)
GARBAGE = Attention("random", 70, 140, garbage=True)
KERNELS = {
    "masked": ("d128", replace(MASKED, deterministic=False, with_sinks=True)),
    "capped": ("d128", replace(BASE, dim=64, value_dim=64, deterministic=False, soft_cap=3.0)),
    "two widths": ("d128", replace(BASE, keys=100, dim=40, value_dim=96, deterministic=False)),
    "two passes": ("d128+dq", replace(MASKED, soft_cap=3.0, dtype=torch.float16, dim=64, value_dim=48)),
    "garbage, fused": ("d128", replace(GARBAGE, dim=64, value_dim=40, deterministic=False)),
    "garbage, two passes": ("d128+dq", GARBAGE),
    "wide, fused": ("d256", replace(GARBAGE, heads=2, dim=192, deterministic=False)),
    "wide, two passes": ("d256+dq", replace(BASE, queries=70, keys=100, dim=256, value_dim=256, soft_cap=3.0)),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels(ampere, verify, name):
    kernels, case = KERNELS[name]
    assert verify(case)[1] == ["forward", kernels]


def test_the_emulator_notices_a_missing_wait(emulator):
    assert emulator.catches("no cp.async wait", Attention(None, 8, 70, training=False), backend="ampere")
