"""What `generate` and `chat` share: their options, opening a model, and streaming an answer."""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import typer

from fusewright import mla, models
from fusewright.distributed.ranks import Ranks
from fusewright.models.adapters.loading import load_adapter
from fusewright.models.checkpoints import configs, folders
from fusewright.models.checkpoints.shards import CONFIG, read_json
from fusewright.models.generation.api import Generation, end_tokens
from fusewright.models.generation.sampling import Sampling
from fusewright.models.latent.layers import FORMATS
from fusewright.runtime import checks

Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")]
Bits = Annotated[int | None, typer.Option(help="Quantise dense weights as they are read, to 1 to 6 or 8.")]
Adapter = Annotated[str | None, typer.Option(help="A LoRA in PEFT's format: a folder, or a name on the Hub.")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="The most tokens of an answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the fewest tokens that hold this probability.")]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest one's probability.")]
Penalty = Annotated[float | None, typer.Option(help="Above 1, makes tokens that the text has had less likely.")]
Stop = Annotated[list[str] | None, typer.Option(help="End an answer before this text. May be repeated.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Cache = Annotated[str, typer.Option(help="native, or for an MLA model fp8, fp8_block or mxfp4.")]
Device = Annotated[str | None, typer.Option(help="Default: a GPU if there is one.")]
Revision = Annotated[str | None, typer.Option(help="The Hub's branch, tag or commit.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def require_text(name: str, text: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):  # how Python holds undecodable bytes
        raise ValueError(f"{name} holds bytes that are not text in this locale's encoding")


def write(text: str) -> None:
    """A character that the output's encoding lacks becomes an escape, such as \\u65e5."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def counted(count: int) -> str:
    return f"{count:,} token{'' if count == 1 else 's'}"


def summary(prompt: Sequence[int], result: Generation) -> str:
    cached = f" ({result.reused_tokens:,} cached)" if result.reused_tokens else ""
    speed = f", {1 / result.step_seconds:,.1f} tokens a second" if result.step_seconds else ""
    reading = f"Prompt: {counted(len(prompt))}{cached} in {result.prefill_seconds:.2f} s."
    return f"{reading} Answer: {counted(len(result.tokens[0]))}{speed}."


def _check_cache(config: Any, cache: str) -> None:
    if cache == "native":
        return
    if not (latent := getattr(config, "kv_lora_rank", None)):
        raise ValueError(f"--cache is {cache!r}; accepted for this model: 'native', since it has no MLA")
    try:
        mla.LatentCache.empty((0, latent + config.qk_rope_head_dim), cache, device="meta", latent_dim=latent)
    except ValueError as error:
        raise ValueError(f"--cache is {cache!r}, which this model's widths do not fit: {error}") from error


class Answerer:
    """Making one reads only the checkpoint's small files, so that a bad option shows before `load` fetches weights."""

    def __init__(self, name: str, revision: str | None, cache: str) -> None:
        checks.option("--cache", cache, FORMATS)
        try:
            from fusewright.models.generation import text
        except ModuleNotFoundError as error:
            raise ValueError(f'{error}: run `pip install -e ".[models]"` in the checkout of fusewright') from error
        self.name, self._revision, self._cache = name, revision, cache
        self.folder = folders.find(name, revision, weights=False)
        self.config = configs.parse(read_json(self.folder / CONFIG), self.folder / CONFIG)
        _check_cache(self.config, cache)
        self.tokenizer = text.Tokenizer(self.folder, self.config)

    def load(self, bits: int | None, adapter: str | None, device: str | None, ranks: Ranks | None = None) -> None:
        self.model = models.load(self.name, bits=bits, device=device, revision=self._revision, mesh=ranks)
        if adapter is not None:
            try:
                self.model = load_adapter(self.model, adapter)
            except ModuleNotFoundError as error:
                raise ValueError(error) from error
        self.end_tokens = end_tokens(self.model) | self.tokenizer.end_tokens

    def answer(
        self, ids: list[int], count: int, sampling: Sampling, stops: Collection[str], *, is_chat: bool = True,
        session: Any = False, stopping: threading.Event | None = None, show: Callable[[str], object] = write,
    ) -> tuple[str, Generation]:  # fmt: skip
        """Shows the text as it comes, and returns all of it. Setting `stopping` ends it."""
        stream, event = self.tokenizer.stream(() if is_chat else ids, stops), stopping or threading.Event()

        def take(index: int, token: int) -> None:
            if token not in self.end_tokens:
                show(stream.add(token))
            if stream.is_stopped:
                event.set()

        try:
            result = models.generate(
                self.model, ids, max_new_tokens=count, stop_tokens=self.end_tokens, stop_event=event,
                cache=self._cache, on_token=take, session=session, **vars(sampling),
            )  # fmt: skip
        except FloatingPointError as error:
            raise ValueError(f"{self.name}: {error}") from error
        show(stream.finish() + "\n")
        return stream.text, result
