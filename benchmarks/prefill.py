"""The time to `models.generate`'s first token, and the perplexity of real models on its prefill and step.

    python benchmarks/prefill.py --json benchmarks/results/prefill.json
    python benchmarks/prefill.py --row none --real FOLDER_OR_NAME --json benchmarks/results/prefill.json

Times are medians of calls after the first, each with a new prompt and with its checks, on random weights at 4 bits.
With `session=False` a call also makes its cache and replays no graph. Scratch memory is the peak of a call, less the
weights and the KV cache. A JSON file that exists keeps its other rows.
"""

import functools
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import random_models
import steps
import torch
import transformers
import typer
from torch import Tensor
from torch.nn import functional

from fusewright import models
from fusewright.harness import environment
from fusewright.models.generation import replay
from fusewright.models.generation.decoders import make_decoder


class Row(NamedTuple):
    title: str
    sizes: dict[str, Any]
    lengths: tuple[int, ...]


ROWS = {
    "qwen3-30b": Row("Qwen3-30B-A3B", random_models.QWEN3_30B, (32, 1024, 8192, 32_768)),
    "qwen3-next": Row("Qwen3-Next-80B-A3B", random_models.QWEN3_NEXT, (32, 8192, 32_768)),
    "qwen3.5-35b": Row("Qwen3.5-35B-A3B", random_models.QWEN35_35B, (32, 8192)),
    "qwen3.5-27b": Row("Qwen3.5-27B", random_models.QWEN35_27B, (32, 8192)),
    "llama-8b": Row("Llama-3.1-8B", random_models.LLAMA_8B, (32, 8192)),
    "gpt-oss-20b": Row("gpt-oss-20b", random_models.GPT_OSS_20B, (32, 8192)),
    "gemma3-27b": Row("Gemma 3 27B", random_models.GEMMA3_27B, (32, 8192)),
    "glm-4.7-flash": Row("GLM-4.7-Flash", random_models.GLM_FLASH, (32, 8192)),
    "v2-lite": Row("DeepSeek-V2-Lite", random_models.V2_LITE, (32, 8192)),
}
HISTORY, TURN = 8192, 32
WINDOWS, WINDOW, STEPPED = 4, 512, 128
TEXT = Path(__file__).with_name("opticks.txt")
TITLES = {
    "prompts": "The first token of `models.generate`, for one prompt. Weights are random, at 4 bits.",
    "sessions": f"The first token of a turn of {TURN} tokens after {HISTORY:,} others, on the same weights.",
    "perplexity": (
        f"Perplexity of real models on the last {STEPPED} tokens of {WINDOWS} windows of {WINDOW}. On the GPU they are"
        " decoded in a CUDA graph after our prefill, in bf16; on the CPU they take the model's own forward, in fp32."
    ),
}


def median_milliseconds(call: Callable[[], models.Generation], repeats: int) -> float:
    return 1e3 * statistics.median(call().prefill_seconds for _ in range(repeats))


def first_token(model: Any, title: str, length: int) -> dict[str, Any]:
    ids, device = torch.empty(length, dtype=torch.int64), model.device

    def call(session: Literal[False] | None = None) -> models.Generation:
        return models.generate(model, ids.random_(1, model.config.vocab_size), max_new_tokens=1, session=session)

    row, repeats = {"Model": title, "Tokens": length}, 9 if length < 2048 else 3
    for column, session in ("First token, ms", None), ("With session=False, ms", False):
        assert (obstacle := call(session).obstacle) is None, obstacle
        row[column] = median_milliseconds(functools.partial(call, session), repeats)
    if device.type == "cuda":
        with torch.no_grad():
            decoder = make_decoder(model, 1, length + 1, "native", False)[0]
            torch.cuda.reset_peak_memory_stats()
            decoder.prefill([ids])
        row["Scratch, MiB"] = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 2**20
    return row


def next_turn(model: Any, title: str, history: int) -> dict[str, Any]:
    vocabulary, session = model.config.vocab_size, models.Session()
    text = torch.randint(1, vocabulary, (history,)).tolist()

    def turn(session: models.Session | None) -> models.Generation:
        text.extend(torch.randint(1, vocabulary, (TURN,)).tolist())
        result = models.generate(model, torch.tensor(text), max_new_tokens=3, stop_tokens=(), session=session)
        text.extend(result.tokens[0])
        return result

    turn(session)
    assert turn(session).reused_tokens >= history
    kept = median_milliseconds(lambda: turn(session), 5)
    session.clear()
    del text[history - TURN :]

    def anew() -> models.Generation:
        return models.generate(model, torch.tensor(text), max_new_tokens=1, session=False)

    anew()
    return {"Model": title, "With a session, ms": kept, "Without, ms": median_milliseconds(anew, 3)}


def windows_of(name: str) -> Tensor:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT.read_text(encoding="utf-8")).input_ids
    return torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)


def _perplexity(logits: Tensor, windows: Tensor) -> float:
    targets = windows[:, -STEPPED:].flatten().to(logits.device)
    return math.exp(functional.cross_entropy(logits.flatten(0, 1).float(), targets).item())


@torch.no_grad()
def forward_perplexity(name: str, windows: Tensor) -> float:
    model = models.load(name, device="cpu", dtype=torch.float32)
    return _perplexity(model(windows[:, :-1], use_cache=False, logits_to_keep=STEPPED).logits, windows)


@torch.no_grad()
def stepped_perplexity(name: str, windows: Tensor, device: torch.device) -> float:
    model = models.load(name, device=device, dtype=torch.bfloat16)
    decoder, graph, obstacle = make_decoder(model, WINDOWS, WINDOW, "native", device.type == "cuda")
    assert obstacle is None, obstacle
    logits, tokens = [decoder.prefill(list(windows[:, :-STEPPED]))], windows[:, 0].to(device, copy=True).contiguous()

    def step() -> Tensor:
        return decoder.step(tokens)

    advance = replay.Replayed(step, device) if graph else step
    for column in windows[:, -STEPPED:-1].T:
        tokens.copy_(column)
        logits.append(advance().clone())
    return _perplexity(torch.stack(logits, 1), windows)


def perplexity(name: str, device: torch.device) -> dict[str, Any]:
    windows = windows_of(name)
    found = {"GPU": stepped_perplexity(name, windows, device), "CPU": forward_perplexity(name, windows)}
    return {"Model": Path(name).name, **found}


def record(file: Path | None, device: torch.device, table: str, row: dict[str, Any]) -> None:
    print(row, flush=True)
    earlier = json.loads(file.read_text())["tables"] if file and file.exists() else []
    tables = {each["title"]: each["rows"] for each in earlier}
    rows = {(each["Model"], each.get("Tokens")): each for each in (*tables.get(TITLES[table], ()), row)}
    tables[TITLES[table]] = list(rows.values())
    steps.save(
        file, device, dict(tables=[dict(title=each, rows=tables[each]) for each in TITLES.values() if each in tables])
    )


def main(
    row: Annotated[list[str] | None, typer.Option(help=f"May be repeated. Of {', '.join(ROWS)}, or none.")] = None,
    real: Annotated[list[str] | None, typer.Option(help="A checkpoint whose perplexity to measure.")] = None,
    small: Annotated[bool, typer.Option(help="Tiny models, to try the script.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", dir_okay=False)] = None,
) -> None:
    if unknown := set(row or ()) - {*ROWS, "none"}:
        raise typer.BadParameter(f"{', '.join(unknown)}; accepted: {', '.join(ROWS)}, none", param_hint="--row")
    if (device := environment.default_device()).type == "cpu" and not small:
        raise typer.BadParameter("there is no GPU; accepted: --small")
    for title, sizes, lengths in (ROWS[name] for name in row or ROWS if name != "none"):
        torch.manual_seed(0)
        model = random_models.packed(sizes | random_models.SMALL if small else sizes, device)
        for length in (TURN,) if small else lengths:
            record(json_file, device, "prompts", first_token(model, title, length))
        record(json_file, device, "sessions", next_turn(model, title, 2 * TURN if small else HISTORY))
        del model
    for name in real or ():
        record(json_file, device, "perplexity", perplexity(name, device))


if __name__ == "__main__":
    typer.run(main)
