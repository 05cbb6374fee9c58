"""The step's kernels compile for GPUs that are not here."""

import os
import subprocess
import sys

import pytest
import torch

from fusewright.mla.absorb.api import absorb
from fusewright.norm.add_rms.api import add_rms
from fusewright.runtime.target import GFX942, SM_90, has_triton


def compile_all():
    from fusewright.runtime.offline import compiling_for

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    for target in SM_90, GFX942:
        with compiling_for(target) as built:
            add_rms(empty(1, 7168), empty(1, 7168), empty(1, 7168), empty(7168), 1e-6)
            add_rms(None, empty(1, 5376), None, None, 1e-6, offset=1.0, update_weight=empty(5376), scale=empty(1))
            for tokens in 1, 16:
                absorb(empty(tokens, 16, 512), empty(16, 128, 512), empty(tokens, 16, 128))
        assert len(built) == 4
        for each in built:
            assert each.shared_bytes <= target.shared_bytes and not each.spilled_bytes, (target, each)


@pytest.mark.skipif(not has_triton(), reason="needs Triton")
def test_kernels_compile_within_the_targets_limits():
    run = subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


if __name__ == "__main__":
    compile_all()
