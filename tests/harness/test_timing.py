import gc

import pytest
import torch

from fusewright.harness import timing


def test_contenders_alternate_and_are_read_only_at_the_end():
    events = []

    class Recorder:
        def __init__(self, name):
            self.name, self.laps = name, 0

        def lap(self):
            assert not gc.isenabled()
            events.append(self.name)
            self.laps += 1
            return lambda lap=self.laps: events.append(".") or lap

    times = timing.in_turns({"a": Recorder("a"), "b": Recorder("b")}, turns=3)
    assert "".join(events) == "abbaabba......"
    assert times == {"a": [2, 3, 4], "b": [2, 3, 4]}
    assert gc.isenabled()


def test_a_lap_runs_every_copy_equally_often(device):
    counts = torch.zeros(3, device=device)
    stopwatch = timing.stopwatch([lambda count=count: count.add_(1) for count in counts], "graph", device)
    counts.zero_()
    assert stopwatch.lap()() > 0
    assert counts.tolist() == [3 if device.type == "cuda" else 1] * 3


@pytest.mark.gpu
def test_peak_memory_counts_temporaries_and_not_inputs(device):
    x = torch.ones(2**20, dtype=torch.uint8, device=device)
    assert timing.peak_bytes(lambda: (x + 1) + 1, device) == 2 * 2**20
