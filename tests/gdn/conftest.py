import pytest
import torch

import fusewright
from fusewright.runtime.target import has_triton


@pytest.fixture(params=["portable", "hopper"])
def kernels(request, device):
    """Forces a backend with kernels. On a CPU, Hopper's run in the emulator."""
    if not has_triton():
        pytest.skip("needs Triton")
    if request.param == "hopper" and device.type == "cpu":
        from support import emulator

        with emulator.emulating(), fusewright.backend("hopper"):
            yield "hopper"
    else:
        if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs an sm_90 GPU")
        with fusewright.backend(request.param):
            yield request.param
