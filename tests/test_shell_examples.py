"""Takes each command in the sh blocks of the README and the docs as far as a small machine can.

| Command | What happens |
|---|---|
| `fusewright generate`, `chat`, `quantize` | It runs on a tiny model in place of the named one |
| `fusewright check`, `bench` | Its patterns must match as on a GPU. It runs on one small case's reference |
| `fusewright compile` | Its patterns must match; `test_compile.py` builds the kernels |
| Other `fusewright` commands | It runs |
| `torchrun` | Its module runs as one process; `test_torchrun.py` starts two |
| A script | It must exist, and name each option. Most scripts have a test that runs them at small sizes |
| `vllm` | Where vLLM is installed, `in_vllm/test_start.py` parses its arguments |
| `make`, `pytest`, `pip`, `source` | The targets, paths, extras and environment must exist |
"""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from fusewright.cli import app, common
from fusewright.harness import environment

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^ *```sh\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
BLOCKS = {
    f"{page.relative_to(ROOT).as_posix()}-{number}": block
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    for number, block in enumerate(BLOCK.findall(page.read_text(encoding="utf-8")))
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("model")
    config = transformers.LlamaConfig(
        vocab_size=2, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, eos_token_id=1
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0, "end": 1}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="word").save_pretrained(folder)
    return str(folder)


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments, "word\n", catch_exceptions=False)
    assert result.exit_code == 0, result.output


def run_fusewright(request, command, *arguments):
    if "--as" in arguments:  # it needs a GPU, and lasts for the process; tests/cli runs it
        place = arguments.index("--as")
        assert command in ("check", "bench") and arguments[place + 1] in ("sm_80", "sm_86", "sm_89")
        arguments = arguments[:place] + arguments[place + 2 :]
    if "--calibration-text" in arguments:
        Path(arguments[arguments.index("--calibration-text") + 1]).write_text("word " * 200)
    if command in ("generate", "chat", "quantize"):
        briefly = ["--max-new-tokens", "2"] * (command != "quantize")
        invoke(command, request.getfixturevalue("tiny_model"), *arguments[1:], "--device", "cpu", *briefly)
    elif command == "check":
        invoke(command, *arguments, "--list")
        if "hopper" not in arguments:
            with one_case():
                invoke(command, *arguments, "--backend", "reference")
    elif command == "bench":
        with mock.patch.object(environment, "default_device", return_value=torch.device("cuda")):
            invoke(command, *arguments, "--list")
        with mock.patch.object(environment, "default_device", return_value=torch.device("cpu")), one_case():
            invoke(command, *arguments)
    else:
        invoke(command, *arguments, *["--list"] * (command == "compile"))


def one_case():
    """The cheapest, whichever the command names."""
    choose = common.chosen
    return mock.patch.object(common, "chosen", lambda family, patterns, cases_of: choose("rope", None, cases_of)[:1])


def run_torchrun(request, *arguments):
    from torch.distributed.run import parse_args

    options = parse_args(arguments)
    assert options.module and options.training_script == "fusewright"
    run_fusewright(request, *options.training_script_args)


def find_script(request, script, *arguments):
    source = (ROOT / script).read_text(encoding="utf-8")
    for option in (word for word in arguments if word.startswith("-")):
        assert f'"{option}"' in source or f"{option[2:].removeprefix('no-').replace('-', '_')}: " in source


def find_targets(request, *targets):
    assert set(targets) <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def find_tests(request, *paths):
    assert all((ROOT / path).exists() for path in paths)


def find_extras(request, verb, flag, requirement):
    (extra,) = re.fullmatch(r"\.\[(\w+)\]", requirement).groups()
    assert (verb, flag) == ("install", "-e")  # a plain install would replace the checkout's editable one
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


def find_serving(request, command, *arguments):
    """`tests/in_vllm` parses these with vLLM itself."""
    assert command in ("serve", "bench", "chat")


def find_environment(request, script):
    assert f"VENV ?= {script.removesuffix('/bin/activate')}\n" in (ROOT / "Makefile").read_text()


PROGRAMS = dict(
    fusewright=run_fusewright, torchrun=run_torchrun, python=find_script, make=find_targets, pytest=find_tests,
    vllm=find_serving, pip=find_extras, source=find_environment,
)  # fmt: skip


@pytest.fixture
def follow(request, tmp_path, monkeypatch):
    def follow_block(block):
        for line in block.replace("\\\n", " ").splitlines():
            if words := shlex.split(line, comments=True):
                shutil.copytree(ROOT / "benchmarks/results", "benchmarks/results", dirs_exist_ok=True)
                assert words[0] in PROGRAMS, f"no test knows how to run {line!r}"
                PROGRAMS[words[0]](request, *words[1:])

    monkeypatch.chdir(tmp_path)
    return follow_block


@pytest.mark.parametrize("name", BLOCKS)
def test_block_runs(follow, name):
    follow(BLOCKS[name])
