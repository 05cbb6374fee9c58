import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import fusewright
from fusewright.runtime import backends
from fusewright.runtime.target import has_triton, target_of

ON_GPU = torch.cuda.is_available()
# The operator whose backends the `backend` fixture goes through, by the start of a test file's path.
# Other tests get every backend for GPUs.
OPERATOR_OF = {
    "attention/test_decode": "attention.decode",
    "attention/": "attention.flash",
    "mla/": "mla.decode",
    "moe/": "moe.gemm",
    "trimul/": "trimul.update",
    "compat/test_gpumode_trimul": "trimul.update",
    "compat/": "mla.decode",
}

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
    if name == "cpu":
        if ON_GPU:
            pytest.skip("the tests' tensors are on the GPU")
    elif name != "reference":
        row = next(row for row in backends.TABLE if row.name == name)
        if not (has_triton() and row.runs_on(target_of(torch.device("cuda" if ON_GPU else "cpu")))):
            pytest.skip(f"needs {row.needs}")
    with fusewright.backend(name):
        yield name


@pytest.fixture
def device():
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(params=["reference", "portable", "hopper", "ampere", "cpu"])
def backend(request):
    """Each backend that the file's operator has; see `OPERATOR_OF`."""
    name, path = request.param, request.path.relative_to(Path(__file__).parent).as_posix()
    folder = next((folder for start, folder in OPERATOR_OF.items() if path.startswith(start)), None)
    has_it = importlib.util.find_spec(f"fusewright.{folder}.{name}") if folder else name != "cpu"
    if not has_it:
        pytest.skip(f"no {name} backend")
    yield from force(name)


@pytest.fixture(params=["reference", "portable"])
def single_kernel_backend(request):
    """For operators that have one kernel for every GPU."""
    yield from force(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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
