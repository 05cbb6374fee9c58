import contextlib
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusewright import models


@pytest.fixture(scope="session")
def run_python():
    """On a timeout it ends the process and its children, which are in a session of their own."""

    def run(*arguments, timeout, stdin="", **variables):
        command = [sys.executable, *map(str, arguments)]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        with subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **pipes) as process:
            for ending in signal.SIGTERM, signal.SIGKILL, None:  # torchrun passes the first on to its workers
                try:
                    out, errors = process.communicate(stdin, timeout)
                    break
                except subprocess.TimeoutExpired:
                    if ending is None:
                        raise
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, ending)
                    stdin, timeout = None, 40
        return subprocess.CompletedProcess(command, process.returncode, out, errors)

    return run


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A model of five experts, as transformers saves it in "original" and as MLX does in "packed"."""
    try:
        import tokenizers
        import transformers
    except ImportError:
        return None
    folder = tmp_path_factory.mktemp("checkpoints")
    # Every token takes every expert, so that rounding cannot change a choice.
    config = transformers.Qwen3MoeConfig(
        vocab_size=96, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32, num_experts=5, num_experts_per_tok=5, initializer_range=0.15,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).half().save_pretrained(folder / "original")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "original")
    models.quantize(folder / "original", folder / "packed", device="cpu")
    return folder


@pytest.fixture(scope="session")
def verdict(run_python, checkpoints, tmp_path_factory, request):
    """Asserts that a check passed on every rank. A world is started once, for all its checks that were selected."""
    needs_models = {"loading", "generating", "documentation"}

    @functools.cache
    def start(world):
        selected = [item.callspec.params for item in request.session.items if "verdict" in item.fixturenames]
        names = [each["check"] for each in selected if each["world"] == world]
        names = [name for name in names if checkpoints or name not in needs_models]
        folder, on_gpu = tmp_path_factory.mktemp("world"), world[0] == "cuda"
        variables = dict(CHECKS=" ".join(names), CHECKPOINTS=str(checkpoints))
        variables |= {} if on_gpu else dict(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
        return folder, run_python(Path(__file__).with_name("ranks_main.py"), folder, *world, timeout=480, **variables)

    def check(world, name):
        if name in needs_models and not checkpoints:
            pytest.skip("needs transformers")
        folder, process = start(world)
        files = [folder / f"{name}-{rank}.txt" for rank in range(world[2])]
        outcomes = [file.read_text() if file.exists() else f"did not finish\n{process.stderr}" for file in files]
        if outcomes != ["passed"] * world[2]:
            pytest.fail("\n".join(f"Rank {rank}: {outcome}" for rank, outcome in enumerate(outcomes)), pytrace=False)

    return check
