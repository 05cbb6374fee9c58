"""The README's headline figures, and the tables of docs/speed.md, follow benchmarks/results."""

import json
import re
import runpy
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    headline = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/headline.py")))


@pytest.fixture
def root(tmp_path):
    """A copy of the results and of what is made from them."""
    shutil.copytree(ROOT / headline.RESULTS, tmp_path / headline.RESULTS)
    (tmp_path / "docs").mkdir()
    for file in *headline.PAGES, headline.PLOT:
        shutil.copy(ROOT / file, tmp_path / file)
    return tmp_path


@contextmanager
def editing(root, file):
    path = root / headline.RESULTS / f"{file}.json"
    document = json.loads(path.read_text()) if path.exists() else {}
    yield document
    path.write_text(json.dumps(document))


def add_peer(root, name, factor):
    """To the first case of RoPE, with `factor` times our time."""
    with editing(root, "rope") as document:
        case = document["measurements"][0]
        case["peers"][name] = dict(microseconds=factor * case["ours"]["microseconds"])
    return case["name"]


def section(root, name, page="docs/speed.md"):
    return headline.PAGES[page][name](root / headline.RESULTS)


def test_they_are_up_to_date():
    assert headline.stale(ROOT) == [], "run `make readme`"


@pytest.mark.parametrize("row", headline.HEADLINES, ids=lambda row: row.label)
def test_every_headline_has_its_cases(row):
    document = headline.read(ROOT / headline.RESULTS, row.file)
    assert any(re.search(row.cases, case["name"]) for case in document.get("measurements") or document["cases"])


@pytest.mark.parametrize("family", headline.FAMILIES)
def test_every_case_is_on_the_page(root, family):
    with editing(root, family) as document:
        for case in document["measurements"]:
            case["ours"]["problem"] = "wrong"
    assert (section(root, family) + section(root, "host time")).count("**failed**") == len(document["measurements"])


def test_a_new_loss_makes_them_stale_and_is_then_shown(root):
    pytest.importorskip("matplotlib")
    case = add_peer(root, "strided copy", 0.5)
    assert headline.stale(root) == ["docs/speed.md", headline.PLOT]
    headline.write(root)
    assert headline.stale(root) == []
    assert f"| **0.50×** | `{case}` |" in (root / "docs/speed.md").read_text(encoding="utf-8")


def test_no_peer_can_be_left_out(root):
    add_peer(root, "a rival", 0.5)
    with pytest.raises(ValueError, match="against a rival is in 0 of ROWS"):
        headline.write(root)


def test_a_run_without_peers_shows_our_times_and_its_own_commit(root):
    with editing(root, "mla") as document:
        document["commit"] = "abc1234"
        for case in document["measurements"]:
            case["peers"], case["ours"]["microseconds"] = {}, 4321
    assert "4,321" in section(root, "mla") and "| abc1234 |" in section(root, "sources")
    assert "FlashInfer" not in section(root, "mla") + section(root, "headlines", "README.md")
    assert "MLA decode" not in section(root, "summary")


def test_another_gpus_instructions_are_shown_apart_with_their_losses(root):
    for path in (root / headline.RESULTS).glob("*_sm8?.json"):
        path.unlink()
    case = add_peer(root, "a rival", 0.5)
    (root / headline.RESULTS / "rope.json").rename(root / headline.RESULTS / "moe_sm86.json")
    text = section(root, "other gpus")
    assert f"| Expert layers as sm_86 | a rival | 1 | **0.50×** | **0.50×** | **0.50×** | `{case}` |" in text
    assert "### Expert layers as sm_86" in text and "as sm_80" not in text


def test_a_file_may_hold_its_own_tables(root):
    rows = [{"Model": "Tiny", "Tokens": 4096, "ms": 12.345, "Speed-up": 0.9}, {"Model": "Other", "ms": None}]
    with editing(root, "cpu") as document:
        document["tables"] = [{"title": "A step.", "rows": rows}]
    assert section(root, "cpu").splitlines() == [
        "A step.",
        "",
        "| Model | Tokens | ms | Speed-up |",
        "|---|---:|---:|---:|",
        "| Tiny | 4,096 | 12.3 | **0.90×** |",
        "| Other | – | – | – |",
    ]


def test_host_time_is_a_multiple_of_sdpas(root):
    with editing(root, "host_time") as document:
        document.update(device="A GPU", versions={}, commit=None, microseconds={"SDPA": 20, "Quick": 10, "Slow": 50})
    assert "| Slow | 50.0 | 2.50 |" in section(root, "host time")
    assert "0.5 to 2.5 times" in section(root, "headlines", "README.md")
