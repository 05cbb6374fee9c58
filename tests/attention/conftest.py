import pytest

import fusewright
from fusewright.harness import checking
from fusewright.harness.cases import backends_on
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import has_triton, interpreting, target_of

GLUON = "hopper", "ampere"


@pytest.fixture(scope="session")
def emulator():
    if not (has_triton() and interpreting()):
        pytest.skip("needs Triton's interpreter")
    from support import emulator

    return emulator


def force(request, device):
    """Without a GPU, the Gluon kernels run in the emulator."""
    name, target = request.param, target_of(device)
    if name != "reference" and target is None:
        pytest.skip("needs Triton")
    if name in GLUON and interpreting():
        with request.getfixturevalue("emulator").emulating(), fusewright.backend(name):
            yield name
        return
    if name in GLUON and name not in backends_on(target):
        pytest.skip(f"{name} does not run on {target}")
    with fusewright.backend(name):
        yield name


@pytest.fixture(params=["reference", "portable", *GLUON])
def backend(request, device):
    yield from force(request, device)


@pytest.fixture(params=["portable", *GLUON])
def kernel_backend(request, device):
    yield from force(request, device)


@pytest.fixture(params=["hopper"])
def hopper(request, device):
    yield from force(request, device)


@pytest.fixture(params=["ampere"])
def ampere(request, device):
    yield from force(request, device)


def main_kernels(call):
    return "+".join(each.kernel for each in call.config.tilings) if call.backend in GLUON else call.kernel


@pytest.fixture
def verify(device):
    """Runs a check case of the harness, and returns its results and the main kernels of each pass."""

    def run(case):
        trial = case(Inputs(device))
        with fusewright.trace() as calls:
            results, verdict = checking.attempt(trial)
        assert verdict.problem is None
        return results, [main_kernels(call) for call in calls if call.operator == "attention.attention"]

    return run
