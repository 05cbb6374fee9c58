"""Launching through the CUDA driver. `test_compile.py` compares every kernel's parameters with its PTX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusewright import attention

triton = pytest.importorskip("triton")


def test_parameters_reach_the_driver_and_a_warm_up_loads_every_kernel():
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, Path(__file__).with_name("driver_main.py")]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
def test_a_launch_hook_of_tritons_hears_of_a_warm_call(device):
    q, k, v = torch.randn(3, 1, 200, 2, 64, device=device).bfloat16()
    *_, expected = [attention.attention(q, k, v) for _ in range(3)]
    heard, hooks = [], triton.knobs.runtime.launch_enter_hook
    hooks.add(heard.append)
    try:
        assert torch.equal(attention.attention(q, k, v), expected)
    finally:
        hooks.remove(heard.append)
    attention.attention(q, k, v)
    assert len(heard) == 2  # the forward, and its second pass
