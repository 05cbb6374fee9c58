"""`fusewright generate`."""

import codecs
import contextlib
import sys
from typing import Annotated

import torch
import typer

from fusewright import distributed
from fusewright.cli import answering, common
from fusewright.distributed.ranks import Ranks, is_launched
from fusewright.models import sharding
from fusewright.models.generation import stream
from fusewright.models.generation.api import check_length
from fusewright.models.generation.sampling import Sampling

BYTE_ORDER_MARKS = {  # UTF-32's come first, since one of them starts with one of UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be", codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8",
}  # fmt: skip


def _read_input() -> str:
    """In the encoding that a byte order mark names, or else in UTF-8 or the locale's. Lines end in \\n."""
    data = sys.stdin.buffer.read()
    marked = [encoding for mark, encoding in BYTE_ORDER_MARKS.items() if data.startswith(mark)]
    encodings = marked[:1] or list(dict.fromkeys(["utf-8", codecs.lookup(sys.stdin.encoding).name]))
    for encoding in encodings:
        with contextlib.suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):  # UTF-16 without its mark would pass for UTF-8
                return text.replace("\r\n", "\n")
    raise ValueError(f"standard input holds bytes that are not text in {' or '.join(encodings)}; save it as UTF-8")


def _read_prompt(prompt: str, is_chat: bool) -> str:
    """The newline that ends a file is no part of a chat's turn. In text to continue it may be meant."""
    if prompt == "-":
        prompt = _read_input().removesuffix("\n" if is_chat else "")
    answering.require_text("--prompt", prompt)
    return prompt.removeprefix("\N{BYTE ORDER MARK}")


def _peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Peak GPU memory: {torch.cuda.max_memory_allocated(device) / 2**30:.2f} GiB."
    if sys.platform == "win32":
        return ""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB."


def generate(
    model: answering.Model,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text; - reads it from standard input.")],
    bits: answering.Bits = None,
    adapter: answering.Adapter = None,
    max_new_tokens: answering.MaxNewTokens = 512,
    temperature: answering.Temperature = None,
    top_k: answering.TopK = None,
    top_p: answering.TopP = None,
    min_p: answering.MinP = None,
    repetition_penalty: answering.Penalty = None,
    stop: answering.Stop = None,
    seed: answering.Seed = None,
    cache: answering.Cache = "native",
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    device: answering.Device = None,
    revision: answering.Revision = None,
) -> None:
    """Answer a prompt. The text goes to standard output as it comes, and the speed and memory to standard error.

    The temperature is 0 by default, or 1 with --top-k, --top-p or --min-p.

    Under torchrun, the processes divide the model's experts, and the first one prints.
    """
    with common.user_errors(), distributed.process_group(device) if is_launched() else contextlib.nullcontext():
        ranks = Ranks.of(None) if is_launched() else None
        is_first = ranks is None or ranks.rank == 0
        options = answering.given(top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty)
        sampling, stops = Sampling(temperature, top_k, seed=seed, **options), stream.stop_strings(stop)
        with sharding.together(ranks, "fusewright generate") as facts:
            answerer, facts["--stop"] = answering.Answerer(model, revision, cache), stops
            is_chat = chat and answerer.tokenizer.has_template
            encode = answerer.tokenizer.encode_chat if is_chat else answerer.tokenizer.encode
            ids = encode(_read_prompt(prompt, is_chat)) if is_first else []
        ids = ids if ranks is None else ranks.gather_objects(ids)[0]
        if not ids:
            raise ValueError("--prompt has no tokens; accepted: at least one")
        check_length(answerer.config, len(ids), max_new_tokens)
        answerer.load(bits, adapter, device, ranks)
        show = answering.write if is_first else lambda text: None
        _, result = answerer.answer(ids, max_new_tokens, sampling, stops, is_chat=is_chat, show=show)
    if is_first:
        typer.echo(f"\n{answering.summary(ids, result)} {_peak_memory(answerer.model.device)}", err=True)
