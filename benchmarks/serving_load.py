"""Many clients of a running `vllm serve`, with mixed lengths and cancellations. It fails if any request does.

    vllm serve granite-4bit --host 127.0.0.1
    python benchmarks/serving_load.py --text benchmarks/opticks.txt

vLLM's log warns of each kernel that is compiled meanwhile.
"""

import argparse
import collections
import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
CANCELLED_SHARE = 0.2


def chat(port, text, tokens, patience=None, **options):
    """The pieces of a streamed answer. After `patience` pieces it hangs up."""
    body = dict(messages=[dict(role="user", content=text)], max_tokens=tokens, stream=True, **options)
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    pieces = []
    with DIRECT.open(request, timeout=120) as response:
        for event in filter(None, (line.removeprefix(b"data:").strip() for line in response)):
            if event == b"[DONE]" or len(pieces) == patience:
                return pieces
            pieces.append(json.loads(event)["choices"][0]["delta"].get("content") or "")
    raise ConnectionError("the stream ended early")


def client(seed, port, words, most_words, until):
    draw, counts = random.Random(seed), collections.Counter()
    while time.time() < until:
        length, tokens = int(most_words ** draw.random()), draw.randint(8, 256)
        text = " ".join(draw.choices(words, k=length))  # a repeated prompt would come from vLLM's prefix cache
        patience = draw.randrange(tokens // 2) if draw.random() < CANCELLED_SHARE else None
        counts["pieces"] += len(chat(port, text, tokens, patience, ignore_eos=True, temperature=draw.choice([0, 0.8])))
        counts["finished" if patience is None else "cancelled"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="where the prompts' words come from")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--most-words", type=int, default=2000, help="of a prompt")
    arguments = parser.parse_args()
    shared = arguments.port, arguments.text.read_text().split(), arguments.most_words, time.time() + arguments.seconds
    with ThreadPoolExecutor(arguments.clients) as pool:
        counts = pool.map(lambda seed: client(seed, *shared), range(arguments.clients))
        print(json.dumps(sum(counts, collections.Counter())))


if __name__ == "__main__":
    main()
