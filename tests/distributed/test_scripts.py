import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_only_measured_cases_are_predicted(tmp_path):
    script = runpy.run_path(str(BENCHMARKS / "distributed_scaling.py"))
    measurements = [dict(name=name, ours=dict(microseconds=time)) for name, time in (("long", 840), ("short", 40))]
    (tmp_path / "mla.json").write_text(json.dumps(dict(measurements=measurements)))

    def cost(ranks):
        return script["Cost"](sent=3_000_000, collectives=2, share=1 / ranks, copied=10_000_000)

    cases = [("Decode", "mla", "long", "short", cost), ("Triangles", "trimul", "long", None, cost)]
    options = SimpleNamespace(results=tmp_path, link=100, latency=20, memory=1000)
    *_, decode, triangles = script["table"](options, cases).splitlines()
    assert decode.endswith("| 1.6 | 2.6 | 3.8 |")  # 840 µs over 40 + 800 / ranks + 30 + 40 + 10
    assert triangles.count("no prediction") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts of resident memory")
def test_a_ranks_memory_falls(run_python, tmp_path):
    arguments = "--case", "triangles", "--ranks", 1, 4, "--json", tmp_path / "memory.json"
    result = run_python(BENCHMARKS / "distributed_memory.py", *arguments, timeout=120)
    assert result.returncode == 0, result.stderr
    alone, quarter = json.loads((tmp_path / "memory.json").read_text())["memory"]
    assert quarter["held_bytes"] * 4 == alone["held_bytes"]
    assert quarter["held_bytes"] < quarter["peak_bytes"] < 0.3 * alone["peak_bytes"]
