"""Generation on a CPU with real models: fusewright at 4 bits and dense, stock transformers in bf16, and llama.cpp.

    python benchmarks/cpu_generation.py --json benchmarks/results/cpu.json
    python benchmarks/cpu_generation.py --model FOLDER --gguf FOLDER-Q4_0.gguf --threads 4

The contenders take turns at answering one prompt greedily, and each figure is a median. With one thread the clock is
the process's CPU time, which other work on the machine disturbs less; with more it is wall time. A model needs memory
for two dense copies and a packed one. llama.cpp's `llama-bench` must be on the path if GGUF files are given.
"""

import argparse
import datetime
import json
import platform
import re
import resource
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from fusewright import models
from fusewright.harness import environment

MODELS = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("opticks.txt")
STOCK = "transformers, bf16"


class Speed(NamedTuple):
    """In tokens a second."""

    prompt: float
    answer: float


def clock() -> float:
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def timed(generate: Callable[[Callable[..., None]], object], prompt_tokens: int, new: int) -> Speed:
    """`generate` calls its argument for each new token, and perhaps first for the prompt."""
    times, start = [], clock()
    generate(lambda *_: times.append(clock()))
    first, *_, last = times[-new:]
    return Speed(prompt_tokens / (first - start), (new - 1) / (last - first))


def ours(model: Any, ids: torch.Tensor, new: int) -> Speed:
    options = dict(max_new_tokens=new, stop_tokens=())
    return timed(lambda tick: models.generate(model, ids, on_token=tick, **options), len(ids), new)


def stock(model: Any, ids: torch.Tensor, new: int) -> Speed:
    options = dict(max_new_tokens=new, min_new_tokens=new, do_sample=False, attention_mask=torch.ones_like(ids)[None])
    streamer = partial(argparse.Namespace, end=lambda: None)
    return timed(lambda tick: model.generate(ids[None], streamer=streamer(put=tick), **options), len(ids), new)


def llama_cpp(file: Path, prompt_tokens: int, new: int) -> Speed:
    """It reports wall times. On one thread they are scaled by the share of its run for which it had a core."""
    threads = torch.get_num_threads()
    sizes = "-p", prompt_tokens, "-n", new, "-r", 1, "-t", threads, "-mmp", 0
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(["llama-bench", "-m", file, "-o", "json", *map(str, sizes)], capture_output=True, check=True)
    after, wall = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter() - start
    share = (sum(after[:2]) - sum(before[:2])) / wall if threads == 1 else 1
    return Speed(*(test["avg_ts"] / share for test in json.loads(done.stdout)))


def loaded(load: Callable[[], Any]) -> tuple[Any, float]:
    """The model, and the median time of three loads."""
    times = []
    for _ in range(3):
        model, start = None, clock()
        model = load()
        times.append(clock() - start)
    return model, statistics.median(times)


def measure(name: str, gguf: Path | None, prompt_tokens: int, new: int, turns: int) -> list[dict[str, Any]]:
    text = TEXT.read_text(encoding="utf-8")[: 20 * prompt_tokens]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :prompt_tokens]
    loads: dict[str, float] = {}
    contenders: dict[str, Callable[[], Speed]] = {}
    for label, load, run in (
        (STOCK, partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.bfloat16), stock),
        ("fusewright, bf16", partial(models.load, device="cpu"), ours),
        ("fusewright, 4 bits", partial(models.load, device="cpu", bits=4), ours),
    ):
        model, loads[label] = loaded(partial(load, name))
        run(model, ids[:8], 3)
        contenders[label] = partial(run, model, ids, new)
    if gguf:
        contenders["llama.cpp, Q4_0"] = partial(llama_cpp, gguf, len(ids), new)

    laps = [{label: run() for label, run in contenders.items()} for _ in range(turns)]

    def median(figure: Callable[[dict[str, Speed]], float]) -> float:
        return statistics.median(map(figure, laps))

    return [
        {
            "Model": Path(name).name,
            "Run by": label,
            "Answer, tokens/s": median(lambda lap, label=label: lap[label].answer),
            "Speed-up, answer": median(lambda lap, label=label: lap[label].answer / lap[STOCK].answer),
            "Prompt, tokens/s": median(lambda lap, label=label: lap[label].prompt),
            "Speed-up, prompt": median(lambda lap, label=label: lap[label].prompt / lap[STOCK].prompt),
            "Loading, s": None if label == STOCK else loads.get(label),  # transformers only maps the file
        }
        for label in contenders
    ]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", help="may be repeated; default: Granite 3.1 1B and SmolLM2-135M")
    parser.add_argument("--gguf", action="append", type=Path, help="each model's Q4_0 file, in the same order")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--note", default="", help="for the results' title, such as how llama.cpp was built")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--commit", help="for the results; default: the checkout's")
    arguments = parser.parse_args()
    names, threads = arguments.model or MODELS, arguments.threads
    if arguments.gguf and len(arguments.gguf) != len(names):
        parser.error(f"there are {len(arguments.gguf)} GGUF files for {len(names)} models")
    torch.set_num_threads(threads)

    rows = []
    for name, gguf in zip(names, arguments.gguf or [None] * len(names), strict=True):
        for row in measure(name, gguf, arguments.prompt_tokens, arguments.new_tokens, arguments.turns):
            rows.append(row)
            print(
                " | ".join(f"{key} {v:.2f}" if isinstance(v, float) else str(v) for key, v in row.items()), flush=True
            )
    if arguments.json:
        how = "one thread, by CPU time" if threads == 1 else f"{threads} threads, by wall time"
        title = (
            f"Real weights on {processor()}, with {how}: a prompt of {arguments.prompt_tokens} tokens and an answer of"
            f" {arguments.new_tokens}. Loading at 4 bits includes quantising. {arguments.note}"
        ).strip()
        record = dict(
            device=processor(), date=datetime.date.today().isoformat(), commit=arguments.commit or environment.commit(),
            versions=environment.versions(["transformers"]), tables=[dict(title=title, rows=rows)],
        )  # fmt: skip
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
