"""What the plugin does to vLLM before any model loads."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from in_vllm import engines

WRONG = ["serve", "model", "--no-such-flag"]


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    pages = "".join((engines.HERE.parents[1] / page).read_text() for page in ("README.md", "docs/serving.md"))
    lines = re.findall(r"^vllm (serve .*)", pages.replace("\\\n", " "), re.MULTILINE)
    assert lines
    commands = [shlex.split(line, comments=True) for line in lines] + [WRONG]
    command = [
        sys.executable,
        engines.HERE / "start_main.py",
        engines.write_quantised(folder, "qwen3"),
        json.dumps(commands),
    ]
    done = subprocess.run(command, env=engines.environment(folder), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_other_models_pay_for_few_imports(facts):
    ours = {name.removeprefix("fusewright.vllm.") for name in facts["modules"] if name.startswith("fusewright.vllm.")}
    assert ours == {"caches", "config", "versions"} and "fusewright.models" not in facts["modules"]
    assert not [name for name in facts["modules"] if name.startswith(("transformers", "vllm.model_executor.model"))]


def test_another_release_gets_one_clear_message(facts):
    assert "in vLLM 0.99.1; accepted: vLLM 0.26 or 0.36" in facts["message"]


def test_a_release_in_which_the_plugin_cannot_start_still_runs_and_says_so(facts):
    assert facts["warnings"].count(facts["message"]) == 1


def test_vllm_takes_the_commands_in_the_docs(facts):
    assert facts["refused"] == [WRONG]
