"""Downloads by the Hub's real client, from a server on loopback whose repositories are folders."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from fusewright import models

REFUSED = {
    "bitsandbytes": (dict(quantization_config=dict(quant_method="bitsandbytes")), "quant_method is 'bitsandbytes'"),
    "act-order": (dict(quantization_config=dict(quant_method="gptq", bits=4, desc_act=True)), "desc_act is true"),
    "fp8": (dict(quantization_config=dict(quant_method="fp8")), "is in FP8; give bits"),
    "nvfp4": (dict(quantization=dict(bits=4, group_size=16, mode="nvfp4")), "is 'nvfp4'"),
    "activation": (dict(hidden_act="SiLU"), "hidden_act is 'SiLU'"),
}
LOAD_EACH = """
import json, sys, time
from fusewright import models

time.sleep = lambda seconds: None  # between the client's retries
outcomes = {}
for name in sys.argv[1:]:
    try:
        outcomes[name] = sorted(models.load(f"owner/{name}", device="cpu").tokenizer_files)
    except (OSError, ValueError) as error:
        outcomes[name] = str(error)
print(json.dumps(outcomes))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, action, _, *name = unquote(urlsplit(self.path).path).split("/owner/")[1].split("/")
        folder = self.server.root / repository
        if action == "tree":
            entries = [
                dict(type="file", path=file.name, size=file.stat().st_size, oid="0") for file in folder.iterdir()
            ]
            body = json.dumps(entries).encode()
        else:
            body = folder.joinpath(*name).read_bytes()
            self.server.asked.add((repository, *name))
        self.send_response(200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", f'"{zlib.crc32(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and (repository, *name) != ("broken", "model.safetensors"):
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def downloads(original, tmp_path_factory):
    """What loading each repository gave, and the weights' files that it asked for."""
    root, source = tmp_path_factory.mktemp("hub"), original("llama")
    for name in (*REFUSED, "broken"):
        shutil.copytree(source, root / name)
    for name, (settings, _) in REFUSED.items():
        (root / name / "config.json").write_text(
            json.dumps(json.loads((source / "config.json").read_text()) | settings)
        )
    odd = models.quantize(source, root / "odd")
    (odd / "model.safetensors").rename(odd / "part.safetensors")
    index = odd / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model.safetensors", "part.safetensors"))
    for name in ("model.safetensors", "tiktoken.model"):
        (odd / name).write_text(name)
    names = [*REFUSED, "broken", "odd"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = root, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | dict(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(root / "home"), NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1",
        )  # fmt: skip
        run = subprocess.run([sys.executable, "-c", LOAD_EACH, *names], env=variables, capture_output=True, text=True)
        server.shutdown()
    assert run.returncode == 0, run.stderr
    weights = {name: {file for at, file in server.asked if at == name and file.endswith("tensors")} for name in names}
    return {name: (outcome, weights[name]) for name, outcome in json.loads(run.stdout).items()}


@pytest.mark.parametrize("name", REFUSED)
def test_a_config_is_refused_before_any_weights_are_fetched(name, downloads):
    message, weights = downloads[name]
    assert "config.json" in message and REFUSED[name][1] in message and not weights


def test_a_download_that_breaks_off_names_the_file(downloads):
    message, _ = downloads["broken"]
    assert message.startswith("model.safetensors of owner/broken could not be downloaded") and "\n" not in message


def test_the_index_says_which_weights_to_fetch(downloads):
    assert downloads["odd"] == (["tiktoken.model", "tokenizer.json", "tokenizer_config.json"], {"part.safetensors"})
