from importlib import metadata

import pytest


@pytest.fixture(scope="session", autouse=True)
def vllm_with_the_plugin():
    if not any(metadata.distributions(name="vllm")):
        pytest.skip("needs vLLM: `make test-vllm` installs as much of it as a CPU can run")
    assert "fusewright" in metadata.entry_points(group="vllm.general_plugins").names, "fusewright is not installed"
