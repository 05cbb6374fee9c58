"""`fusewright chat`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fusewright import models
from fusewright.cli import answering, common
from fusewright.distributed.ranks import is_launched
from fusewright.models.checkpoints import configs
from fusewright.models.checkpoints.shards import GENERATION
from fusewright.models.generation import stream
from fusewright.models.generation.api import context_of
from fusewright.models.generation.sampling import Sampling

RANDOM = ("temperature", "top_k", "top_p", "min_p")
ANSWER_SHARE = 4  # old turns give way once less than this part of the context is left for an answer
KEYS = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves. A line that ends in \\ goes on."


def _note(text: str) -> None:
    typer.secho(text, err=True, dim=True)


def _narrowing(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers and vLLM turn `top_k` off with 0 or −1."""
    return settings | (dict(top_k=None) if settings.get("top_k") in (0, -1) else {})


def _own_settings(file: Path) -> tuple[Sampling, tuple[str, ...]]:
    """The model's sampling and stop strings. It is greedy if it says so, or says nothing."""
    if (config := configs.generation(file)) is None:
        return Sampling(), ()
    names = ("repetition_penalty", *(() if config.do_sample is False else RANDOM))
    stated = answering.given(**{name: getattr(config, name) for name in names})
    with configs.blaming(file):
        sampling = Sampling(**_narrowing((dict(temperature=1.0) if config.do_sample else {}) | stated))
        return sampling, stream.stop_strings(config.stop_strings)


def _described(sampling: Sampling) -> str:
    temperature, usual = sampling.effective_temperature, Sampling()
    names = (*(RANDOM[1:] if temperature else ()), "repetition_penalty")
    others = [f"{name} {value:g}" for name in names if (value := getattr(sampling, name)) != getattr(usual, name)]
    return ", ".join([f"temperature {temperature:g}" if temperature else "greedy", *others])


def _edit_lines() -> None:
    """Gives `input` editing and recall. With GNU's library, a paste of several lines is one message."""
    with contextlib.suppress(ImportError):  # Windows has no such module, and its console does this itself
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
            readline.parse_and_bind("tab: self-insert")


def _read_message(is_terminal: bool) -> str:
    lines = [input(">>> " if is_terminal else "")]
    with contextlib.suppress(EOFError):
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1].removesuffix("\\")
            lines.append(input("... " if is_terminal else ""))
    return "\n".join(line.removesuffix("\r") for line in lines)


@contextlib.contextmanager
def _stopped_by_interrupt(event: threading.Event) -> Iterator[None]:
    """The first Ctrl-C ends the answer at its next token, which keeps the cache. A second one does not wait."""

    def stop(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class _Conversation:
    def __init__(
        self, answerer: answering.Answerer, system: str | None, sampling: Sampling, stops: tuple[str, ...], most: int
    ) -> None:
        self._answerer, self._sampling, self._stops, self._most = answerer, sampling, stops, most
        self._system = [] if system is None else [dict(role="system", content=system)]
        self._context, self._session = context_of(answerer.config), models.Session()
        self.turns: list[dict[str, str]] = []
        self._fitted(".")  # the template may refuse a system prompt, or that may fill the context

    def _fitted(self, message: str) -> tuple[list[dict[str, str]], list[int], int]:
        """The latest turns that leave room for an answer, the prompt that they make, and that room."""
        for first in range(0, len(self.turns) + 1, 2):
            ids = self._answerer.tokenizer.encode_chat(message, self._system + self.turns[first:])
            room = min(self._most, self._context - len(ids)) if self._context else self._most
            if not self._context or room >= min(self._most, max(self._context // ANSWER_SHARE, 1)):
                break
        if room < 1:
            raise ValueError(f"the prompt has {len(ids):,} tokens; accepted: fewer than the context, {self._context:,}")
        return self.turns[first:], ids, room

    def reply(self, message: str, is_terminal: bool) -> None:
        """The conversation changes only if the model answers."""
        answering.require_text("the message", message)
        (turns, ids, room), stopping = self._fitted(message), threading.Event()
        if dropped := (len(self.turns) - len(turns)) // 2:
            _note(f"The context is full, so the model no longer sees the oldest {dropped} of your messages.")
        with _stopped_by_interrupt(stopping) if is_terminal else contextlib.nullcontext():
            text, result = self._answerer.answer(
                ids, room, self._sampling, self._stops, session=self._session, stopping=stopping
            )
        self.turns = [*turns, dict(role="user", content=message), dict(role="assistant", content=text)]
        is_cut = len(result.tokens[0]) == room and result.tokens[0][-1] not in self._answerer.end_tokens
        limit = "--max-new-tokens" if room == self._most else "the model's context"
        _note(answering.summary(ids, result) + (f" It was cut at {limit}." if is_cut else "") + "\n")

    def go_on(self, is_terminal: bool) -> bool:
        """Takes one message, and says whether to take another."""
        try:
            message = _read_message(is_terminal)
        except EOFError:
            answering.write("\n" * is_terminal)
            return False
        if (command := message.strip()) == "/clear":
            self.turns = []
            _note("The conversation starts anew.")
        elif command == "/help":
            _note(KEYS)
        elif command not in ("", "/exit"):
            self.reply(message, is_terminal)
        return command != "/exit"


def _converse(conversation: _Conversation) -> None:
    """In a terminal, neither Ctrl-C nor a message that is refused ends the conversation."""
    while True:
        try:
            if not conversation.go_on(is_terminal=True):
                return
        except KeyboardInterrupt:
            _note("\nThat message is dropped. /exit or Ctrl-D leaves.")
        except ValueError as error:
            typer.echo(f"Error: {error}", err=True)
        except torch.OutOfMemoryError:
            typer.echo("Error: the GPU is out of memory. Try /clear, or start with a smaller -n.", err=True)


def chat(
    model: answering.Model,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    bits: answering.Bits = None,
    adapter: answering.Adapter = None,
    max_new_tokens: answering.MaxNewTokens = 4096,
    temperature: answering.Temperature = None,
    top_k: answering.TopK = None,
    top_p: answering.TopP = None,
    min_p: answering.MinP = None,
    repetition_penalty: answering.Penalty = None,
    stop: answering.Stop = None,
    seed: answering.Seed = None,
    cache: answering.Cache = "native",
    device: answering.Device = None,
    revision: answering.Revision = None,
) -> None:
    """Talk with a model. It keeps the conversation, and its KV cache, from one message to the next.

    Sampling is as in the model's generation_config.json, but for the options that you give.
    """
    with common.user_errors():
        if is_launched():
            raise ValueError("chat runs in one process; under torchrun, use `fusewright generate`")
        answering.require_text("--system", system or "")
        answerer = answering.Answerer(model, revision, cache)
        if not answerer.tokenizer.has_template:
            raise ValueError(f"{model} has no chat template; `fusewright generate` continues a text with it")
        own, own_stops = _own_settings(answerer.folder / GENERATION)
        options = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
        sampling = replace(own, **_narrowing(answering.given(**options, repetition_penalty=repetition_penalty)))
        conversation = _Conversation(answerer, system, sampling, stream.stop_strings(stop) + own_stops, max_new_tokens)
        answerer.load(bits, adapter, device)
        _note(f"{model} on {answerer.model.device}: {_described(sampling)}.")
        if sys.stdin.isatty():
            _note(KEYS + "\n")
            _edit_lines()
            _converse(conversation)
        else:
            while conversation.go_on(is_terminal=False):
                pass
