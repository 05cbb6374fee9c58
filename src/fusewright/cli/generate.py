"""`fusewright generate`."""

import contextlib
import sys
from collections.abc import Sized
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fusewright import distributed, mla, models
from fusewright.cli import common
from fusewright.distributed.ranks import Ranks
from fusewright.distributed.starting import is_launched
from fusewright.models import sharding
from fusewright.models.checkpoints import configs, folders
from fusewright.models.checkpoints.shards import read_json
from fusewright.models.checkpoints.staging import CONFIG
from fusewright.models.generation.api import check_length
from fusewright.models.generation.sampling import Sampling
from fusewright.models.latent.layers import FORMATS
from fusewright.runtime import checks

CACHE_HELP = "native, or for an MLA model fp8, fp8_block or mxfp4."


class _Printer:
    """Prints text as its tokens come. A token's text depends on the one before it, and may end inside a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._printed: list[int] = []  # the last piece only
        self._waiting: list[int] = []

    def _new_text(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (self._printed, self._printed + self._waiting)
        )
        return after[len(before) :]

    def __call__(self, index: int, token: int) -> None:
        self._waiting.append(token)
        if (text := self._new_text()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            print(text, end="", flush=True)
            self._printed, self._waiting = self._waiting, []

    def finish(self) -> None:
        print(self._new_text(), flush=True)


def _config(folder: Path) -> Any:
    return configs.parse(read_json(folder / CONFIG), folder / CONFIG)


def _tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not folders.tokenizer_files(folder):
        raise FileNotFoundError(f"{folder} holds no tokenizer, such as tokenizer.json")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # how Python holds undecodable bytes
        raise ValueError("--prompt holds bytes that are not text in this locale's encoding")
    if not (chat and tokenizer.chat_template):
        return tokenizer.encode(prompt)
    turns = [dict(role="user", content=prompt)]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]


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
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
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
                folder = folders.find(model, revision, weights=False)
                tokenizer, config = _tokenizer(folder), _config(folder)
            except ModuleNotFoundError as error:
                raise ValueError(f'{error}: run `pip install "fusewright[models]"`') from error
            _check_cache(config, cache)
            ids = _encode(tokenizer, sys.stdin.read() if prompt == "-" and is_first else prompt, chat)
        ids = ids if ranks is None else ranks.gather_objects(ids)[0]
        if not ids:
            raise ValueError("--prompt has no tokens; accepted: at least one")
        check_length(config, len(ids), max_new_tokens)
        loaded = models.load(model, bits=bits, device=device, revision=revision, mesh=ranks)
        printer = _Printer(tokenizer)
        ends = loaded.generation_config.eos_token_id
        stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        result = models.generate(
            loaded, ids, max_new_tokens=max_new_tokens, stop_tokens=stops, cache=cache,
            on_token=printer if is_first else None, **vars(sampling),
        )  # fmt: skip
    if not is_first:
        return
    printer.finish()
    speed = f", {1 / result.step_seconds:,.1f} tokens a second" if result.step_seconds else ""
    reading = f"Prompt: {_counted(ids)} in {result.prefill_seconds:.2f} s."
    typer.echo(f"\n{reading} Answer: {_counted(result.tokens[0])}{speed}. {_peak_memory(loaded.device)}", err=True)
