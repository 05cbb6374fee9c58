"""The README lists the registry, and the loader knows models only through it."""

import re
import runpy
from pathlib import Path

from fusewright.models import architectures

ROOT = Path(__file__).parents[2]


def test_the_readme_lists_every_architecture():
    script, page = runpy.run_path(str(ROOT / "tools/model_table.py")), (ROOT / "README.md").read_text(encoding="utf-8")
    assert script["refreshed"](page) == page, "run `make readme`"
    assert all(f"`{name}`" in script["table"]() for name in architectures.registry())


def test_the_loader_names_no_model():
    names = re.compile(rf"[\"']({'|'.join(architectures.registry())})[\"']")
    files = list((ROOT / "src/fusewright/models/checkpoints").glob("*.py"))
    assert files and not [file.name for file in files if names.search(file.read_text(encoding="utf-8"))]
