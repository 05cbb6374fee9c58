import os
import sys

import pytest
import torch

import fusewright
from fusewright.runtime.target import has_triton

ON_GPU = torch.cuda.is_available()
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported
for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # process groups stay on loopback
    os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


def force(name):
    if name == "hopper" and not ON_HOPPER:
        pytest.skip("needs an sm_90 GPU")
    if name == "portable" and not has_triton():
        pytest.skip("needs Triton")
    with fusewright.backend(name):
        yield name


@pytest.fixture
def device():
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(params=["reference", "portable", "hopper"])
def backend(request):
    yield from force(request.param)


@pytest.fixture(params=["reference", "portable"])
def single_kernel_backend(request):
    """For operators that have one kernel for every GPU."""
    yield from force(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
