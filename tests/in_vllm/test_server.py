"""`vllm serve FOLDER`, with no flag for the plugin, answers a streamed chat request on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import serving_load
import torch
from in_vllm import engines

from fusewright import models

TEMPLATE = "{% for message in messages %}w3 {{ message.content }} {% endfor %}w4"


@contextlib.contextmanager
def serving(checkpoint, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = engines.ENGINE | dict(dtype="float16", host="127.0.0.1", port=port)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value).strip(chr(34))}")
        for name, value in options.items()
    ]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint, *flags]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command, env=engines.environment(folder), stdout=log, stderr=log, start_new_session=True
        )
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.time() + 400
        while server.poll() is None and time.time() < deadline:
            with contextlib.suppress(OSError), serving_load.DIRECT.open(f"{address}/health", timeout=5):
                break
            time.sleep(0.5)
        else:
            pytest.fail((folder / "log").read_text()[-5000:])
        yield port
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A checkpoint, and the port that serves it."""
    folder = tmp_path_factory.mktemp("server")
    checkpoint = engines.write_quantised(folder, "granitemoe")
    (checkpoint / "chat_template.jinja").write_text(TEMPLATE)
    with serving(checkpoint, folder) as port:
        yield checkpoint, port


def test_a_streamed_chat(server):
    checkpoint, port = server
    pieces = list(filter(None, serving_load.chat(port, "w10 w11", 5, temperature=0)))
    model = models.load(checkpoint, dtype=torch.float32, device="cpu", progress=False)
    expected = model.generate(torch.tensor([[3, 10, 11, 4]]), max_new_tokens=5, do_sample=False)[0, 4:].tolist()
    assert len(pieces) > 1 and "".join(pieces).split() == [f"w{token}" for token in expected]


def test_a_client_that_hangs_up_disturbs_no_other(server):
    _, port = server
    alone = serving_load.chat(port, "w20", 4, temperature=0)
    assert len(serving_load.chat(port, "w30 w31", 100, patience=2, ignore_eos=True)) == 2
    assert "".join(serving_load.chat(port, "w20", 4, temperature=0)) == "".join(alone)
