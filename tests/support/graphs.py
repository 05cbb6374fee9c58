"""Replaying a step as a CUDA graph would, on any device."""

from unittest import mock

from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.models.generation import replay
from fusewright.runtime import checks


def recorded(step):
    """A graph's stand-in on the CPU: it repeats the second call's operators, and refuses any that read a value."""
    calls = []

    def capture():
        with mock.patch.object(checks, "indices_wanted", return_value=False):  # as during a GPU's capture
            return make_fx(step)()

    def advance():
        calls.append(step() if not calls else capture() if len(calls) == 1 else calls[1]())
        assert len(calls) != 2 or "lift_fresh" not in calls[1].code  # a tensor from the host

    return advance


def replayed(step, device):
    return replay.Replayed(step, device) if device.type == "cuda" else recorded(step)
