"""Every way in which the Hopper forward spreads a call over the SMs. Without a GPU it runs in the emulator."""

import pytest
import torch

from fusewright.gdn.chunk import api, hopper
from fusewright.gdn.chunk.hopper import Config
from fusewright.harness import checking
from fusewright.harness.families.gdn.chunks import Chunk
from fusewright.harness.families.gdn.problems import FP16
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import SM_90, has_triton, interpreting

# With no decay, an error in any segment's map reaches the end. Seven chunks go round every ring of barriers.
LONG = Chunk(430, heads=1, kind="no-decay", states=True)
PACKED = Chunk(5, lengths=(200, 0, 3), heads=1, kind="no-decay", states=True)
CASES = {
    "whole-heads": (Config(2), LONG),
    "half-heads": (Config(1), LONG),
    "whole-heads/fused-fp16": (Config(2), Chunk(130, heads=1, fused=True, dtype=FP16)),
    "two-segments": (Config(1, 2), Chunk(150, heads=1, kind="repeated-key")),
    "three-segments": (Config(1, 3), LONG),
    "segments/packed": (Config(2, 3, 2), PACKED),
}


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("kernels", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_each_config_passes_the_checks(device, kernels, monkeypatch, request, name):
    config, case = CASES[name]
    monkeypatch.setattr(hopper, "choose", lambda call, target: config)
    api.FORWARD.forget_plans()
    request.addfinalizer(api.FORWARD.forget_plans)
    assert checking.attempt(case(Inputs(device)))[1].problem is None


@pytest.mark.skipif(not (has_triton() and interpreting()), reason="needs Triton's interpreter")
def test_a_missing_fence_is_caught():
    from support import emulator

    assert emulator.catches("no fence", Chunk(70, heads=1))


def chosen(batch, tokens, heads):
    tensor = torch.empty(batch, tokens, heads, 128, device="meta")
    return hopper.choose(api.Chunk(*[tensor] * 5, None, None, None, None, 1.0, False, 0.0), SM_90)


def test_only_long_sequences_with_few_heads_are_split():
    assert chosen(8, 2048, 32) == Config(2)
    assert chosen(1, 8192, 64) == chosen(1, 128, 8) == Config(1)
    assert all(chosen(1, 32768, heads).segments > 2 for heads in (2, 8, 16))
