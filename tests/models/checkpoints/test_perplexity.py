"""The script that measures perplexity, and the table in the docs."""

import json
import math
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def script(transformers):
    return runpy.run_path(str(ROOT / "benchmarks/perplexity.py"))


def test_at_16_bits_it_measures_the_stock_model(script, original, transformers, ids):
    folder = original("granitemoe")
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    row = script["measure"](str(folder), 16, ids)
    assert row["perplexity"] == pytest.approx(math.exp(stock(ids, labels=ids).loss.item()), rel=1e-4)
    assert row["bytes"] == 2 * stock.num_parameters() and row["bits_per_weight"] == 16


def test_the_docs_show_the_recorded_figures(script):
    rows = json.loads((ROOT / "benchmarks/results/perplexity.json").read_text())["widths"]
    assert [row["bits"] for row in rows] == list(script["WIDTHS"])
    assert "\n".join(map(script["table_row"], rows)) in (ROOT / "docs/checkpoints.md").read_text(encoding="utf-8")
