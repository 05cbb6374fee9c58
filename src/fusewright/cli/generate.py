"""`fusewright generate`."""

import codecs
import contextlib
import sys
from collections.abc import Sized
from typing import Annotated, Any

import torch
import typer

from fusewright import distributed, mla, models
from fusewright.cli import common
from fusewright.distributed.ranks import Ranks, is_launched
from fusewright.models import sharding
from fusewright.models.checkpoints import configs, folders
from fusewright.models.checkpoints.shards import CONFIG, read_json
from fusewright.models.generation.api import check_length, end_tokens
from fusewright.models.generation.sampling import Sampling
from fusewright.models.latent.layers import FORMATS
from fusewright.runtime import checks

CACHE_HELP = "native, or for an MLA model fp8, fp8_block or mxfp4."
TEMPERATURE_HELP = "0 takes the likeliest token. Default: 0, or 1 with --top-k or --top-p."
BYTE_ORDER_MARKS = {  # UTF-32's come first, since one of them starts with one of UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be", codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8",
}  # fmt: skip


def _write(text: str) -> None:
    """A character that the output's encoding lacks becomes an escape, such as \\u65e5."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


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
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # how Python holds undecodable bytes
        raise ValueError("--prompt holds bytes that are not text in this locale's encoding")
    return prompt.removeprefix("\N{BYTE ORDER MARK}")


def _check_cache(config: Any, cache: str) -> None:
    if cache == "native":
        return
    if not (latent := getattr(config, "kv_lora_rank", None)):
        raise ValueError(f"--cache is {cache!r}; accepted for this model: 'native', since it has no MLA")
    try:
        mla.LatentCache.empty((0, latent + config.qk_rope_head_dim), cache, device="meta", latent_dim=latent)
    except ValueError as error:
        raise ValueError(f"--cache is {cache!r}, which this model's widths do not fit: {error}") from error


def _counted(tokens: Sized) -> str:
    return f"{len(tokens):,} token{'' if len(tokens) == 1 else 's'}"


def _peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"Peak GPU memory: {torch.cuda.max_memory_allocated(device) / 2**30:.2f} GiB."
    if sys.platform == "win32":
        return ""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB."


def generate(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")],
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The text; - reads it from standard input.")],
    bits: Annotated[int | None, typer.Option(help="Quantise dense weights as they are read, to 1 to 6 or 8.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 512,
    temperature: Annotated[float | None, typer.Option(help=TEMPERATURE_HELP)] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from the fewest tokens that hold this probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    cache: Annotated[str, typer.Option(help=CACHE_HELP)] = "native",
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    device: Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")] = None,
    revision: Annotated[str | None, typer.Option(help="The Hub's branch, tag or commit.")] = None,
) -> None:
    """Answer a prompt. The text goes to standard output as it comes, and the speed and memory to standard error.

    Under torchrun, the processes divide the model's experts, and the first one prints.
    """
    with common.user_errors(), distributed.process_group(device) if is_launched() else contextlib.nullcontext():
        ranks = Ranks.of(None) if is_launched() else None
        is_first = ranks is None or ranks.rank == 0
        sampling = Sampling(temperature, top_k, top_p, seed)
        checks.option("--cache", cache, FORMATS)
        with sharding.together(ranks, "fusewright generate"):
            try:
                from fusewright.models.generation import text
            except ModuleNotFoundError as error:
                raise ValueError(f'{error}: run `pip install -e ".[models]"` in the checkout of fusewright') from error
            folder = folders.find(model, revision, weights=False)
            config = configs.parse(read_json(folder / CONFIG), folder / CONFIG)
            _check_cache(config, cache)
            tokenizer = text.Tokenizer(folder, config)
            is_chat = chat and tokenizer.has_template
            encode = tokenizer.encode_chat if is_chat else tokenizer.encode
            ids = encode(_read_prompt(prompt, is_chat)) if is_first else []
        ids = ids if ranks is None else ranks.gather_objects(ids)[0]
        if not ids:
            raise ValueError("--prompt has no tokens; accepted: at least one")
        check_length(config, len(ids), max_new_tokens)
        loaded = models.load(model, bits=bits, device=device, revision=revision, mesh=ranks)
        stream, stops = text.Stream(tokenizer, () if is_chat else ids), end_tokens(loaded) | tokenizer.end_tokens

        def show(index: int, token: int) -> None:
            if is_first and token not in stops:
                _write(stream.add(token))

        try:
            result = models.generate(
                loaded, ids, max_new_tokens=max_new_tokens, stop_tokens=stops, cache=cache, on_token=show,
                session=False, **vars(sampling),
            )  # fmt: skip
        except FloatingPointError as error:
            raise ValueError(f"{model}: {error}") from error
    if not is_first:
        return
    _write(stream.rest() + "\n")
    speed = f", {1 / result.step_seconds:,.1f} tokens a second" if result.step_seconds else ""
    reading = f"Prompt: {_counted(ids)} in {result.prefill_seconds:.2f} s."
    typer.echo(f"\n{reading} Answer: {_counted(result.tokens[0])}{speed}. {_peak_memory(loaded.device)}", err=True)
