"""A Hopper kernel that cannot be built. Without an sm_90 GPU, the choice of backend is told that there is one."""

import itertools
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch

import fusewright
from fusewright.harness import checking
from fusewright.harness.cases import Trial
from fusewright.harness.families.attention.checks import Attention
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.harness.families.moe.trials import Layer
from fusewright.harness.families.trimul.checks import Update
from fusewright.harness.inputs import Inputs
from fusewright.runtime import backends, operator, target

program = pytest.importorskip("fusewright.runtime.program")

CASES = {
    "mla.decode": Decode("bf16", "paged", latent_dim=256, rope_dim=32, lengths=(70, 3)),
    "moe.experts": Layer(tokens=1, experts=2),
    "attention.attention": Attention(None, 70, 70, dim=64, value_dim=64),
    "trimul.triangle_multiplication": Update(64, 64, length=3, training=False),
}


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch, device):
    """Each test starts with no plan and no failure, and leaves none behind."""
    monkeypatch.delenv("FUSEWRIGHT_BACKEND", raising=False)
    monkeypatch.setattr(backends, "_withdrawn", {})
    for each in operator.OPERATORS.values():
        monkeypatch.setattr(each, "_entries", {})
        monkeypatch.setattr(each, "_recent", {})
    if device.type == "cpu":
        target_for = backends.target_for
        monkeypatch.setattr(
            backends, "target_for", lambda name, device, _: target_for(name, device, target.INTERPRETER)
        )
        monkeypatch.setattr(backends, "TABLE", [row._replace(runs_on=lambda gpu: True) for row in backends.TABLE])
    elif target.target_of(device).arch != 90:
        pytest.skip("needs an sm_90 GPU, or none")


class Built(Exception):
    """A plan with a Gluon kernel has got past its build."""


def fail_gluon(monkeypatch, errors):
    """Building a plan that has a Gluon kernel fails for each of these causes in turn, and then ends the call."""
    from triton.experimental.gluon._runtime import GluonJITFunction

    def build(plan):
        if not any(isinstance(launch.kernel, GluonJITFunction) for launch in plan.launches):
            return program.Program(plan)
        for error in errors:
            raise backends.BuildError("a kernel cannot be built") from error
        raise Built

    errors = iter(errors)
    monkeypatch.setattr(operator, "_program_class", lambda: build)


@pytest.fixture
def break_gluon(monkeypatch):
    error = RuntimeError("at line 3")
    error.__cause__ = AttributeError("gluon has no warp_specialize")
    fail_gluon(monkeypatch, itertools.repeat(error))


def served(trial):
    """The backend of each call, once the results have been found right."""
    with fusewright.trace() as calls:
        assert checking.attempt(trial)[1].problem is None
    return [call.backend for call in calls if call.backend != "reference"]


@pytest.mark.parametrize("name", CASES)
def test_a_failed_compile_warns_once_for_each_backend_and_takes_the_portable_kernel(break_gluon, device, name):
    with pytest.warns(RuntimeWarning, match=f"{name} cannot be built.*AttributeError: gluon has no") as caught:
        assert set(served(CASES[name](Inputs(device)))) == {"portable"}
    tuned = 1 if name.startswith("trimul") else 2  # backends in Gluon
    assert sum("cannot be built" in str(each.message) for each in caught) == len(backends._withdrawn) == tuned
    assert len({package for package, _, _ in backends._withdrawn}) == 1  # the other operators keep theirs


def killed_assembler():
    error = RuntimeError("ptxas failed")
    error.__context__ = subprocess.CalledProcessError(-signal.SIGKILL, "ptxas")
    return error


def test_a_failure_that_does_not_repeat_keeps_the_tuned_kernels(monkeypatch, device):
    fail_gluon(monkeypatch, [RuntimeError("by chance")])
    with pytest.raises(Built):
        CASES["moe.experts"](Inputs(device)).call()
    assert not backends._withdrawn


@pytest.mark.parametrize(
    "error",
    [OSError("No space left on device"), MemoryError(), RuntimeError("[CUDA]: out of memory"), killed_assembler()],
    ids=repr,
)
def test_a_failure_of_the_machine_is_raised_and_the_next_call_tries_again(monkeypatch, device, error):
    trial = CASES["moe.experts"](Inputs(device))
    fail_gluon(monkeypatch, [error] * 2)
    with pytest.raises(type(error)) as caught:
        trial.call()
    assert caught.value is error
    with pytest.raises(Built):
        trial.call()


def test_a_forced_backend_raises_also_after_a_fallback(break_gluon, device):
    trial = CASES["moe.experts"](Inputs(device))
    with pytest.warns(RuntimeWarning, match="cannot be built"):
        trial.call()
    with fusewright.backend("hopper"), pytest.raises(RuntimeError, match="at line 3"):
        trial.call()


def test_a_module_that_fails_to_import_counts_too(monkeypatch, device, tmp_path):
    (tmp_path / "hopper.py").write_text("import triton\n\ntriton.renamed_since\n")
    if device.type == "cpu":  # which cannot run the next backend's Gluon either
        (tmp_path / "ampere.py").write_text("import triton\n\ntriton.renamed_since\n")
        monkeypatch.delitem(sys.modules, "fusewright.mla.decode.ampere", raising=False)
    package = sys.modules["fusewright.mla.decode"]
    monkeypatch.setattr(package, "__path__", [str(tmp_path), *package.__path__])
    monkeypatch.delitem(sys.modules, "fusewright.mla.decode.hopper", raising=False)
    backends.load.cache_clear()
    with pytest.warns(RuntimeWarning, match="AttributeError: .*renamed_since"):
        assert served(CASES["mla.decode"](Inputs(device))) == ["ampere" if device.type == "cuda" else "portable"]


def test_a_backward_that_fails_half_way_has_overwritten_nothing(break_gluon, device):
    """At these widths a portable kernel turns the saved product into its gradient before any Hopper kernel runs."""
    problem = Update(32, 32, length=9).problem(Inputs(device))

    def forward_alone(*arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            out = problem.fused(*arguments)
        backends._withdrawn.clear()
        return out

    with pytest.warns(RuntimeWarning, match="cannot be built"):
        assert served(Trial(lambda: problem.run(forward_alone), problem.expect)) == ["portable", "portable"]


SIDE_BY_SIDE = """
import threading, warnings, torch, triton, fusewright
from triton.backends.nvidia.compiler import CUDABackend
from fusewright.harness.families.mla.decode_checks import Decode
from fusewright.harness.inputs import Inputs
from fusewright.runtime import offline, target

def fail(*arguments):
    print("compiled on the calling thread:", threading.current_thread().name == "caller")
    raise AttributeError("gluon has no warp_specialize")

def call():
    if {late}:
        threading.main_thread().join()
    with warnings.catch_warnings(record=True) as caught, offline.compiling_for(target.SM_90) as compiled:
        warnings.simplefilter("always", RuntimeWarning)
        trial.call()
    print([kernel.name for kernel in compiled], *(each.message for each in caught))

trial = Decode("bf16", "paged", latent_dim=256, rope_dim=32, lengths=(3, 900))(Inputs(torch.device("cpu")))
CUDABackend.gluon_to_ttgir = fail
caller = threading.Thread(target=call, name="caller")
caller.start()
{late} or caller.join()
"""


@pytest.mark.parametrize("late", [False, True], ids=["in a pool", "after the main thread has ended"])
def test_a_failure_inside_the_compiler_keeps_its_cause(late, tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SIDE_BY_SIDE.format(late=late)]
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert f"compiled on the calling thread: {late}" in run.stdout, run.stdout + run.stderr
    assert "['mla_decode_portable'" in run.stdout and "AttributeError: gluon has no warp_specialize" in run.stdout


def test_bad_input_is_no_reason_to_fall_back(monkeypatch, device):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    q = torch.zeros(1, 8, 1, 64, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises(TypeError, match="on the hopper backend, q has dtype"):
            fusewright.attention.attention(q, q, q)
        weight = fusewright.moe.PackedWeight.quantize(torch.randn(2, 16, 64, device=device).bfloat16())
        with pytest.raises(ValueError, match="expert_ids holds 7"):
            fusewright.moe.indexed_linear(q[0, :1, 0].bfloat16(), weight, torch.tensor([7], device=device))
    assert not backends._withdrawn
