"""An answer's text as its tokens come, up to a stop string."""

from collections.abc import Collection, Sequence
from typing import Any


def stop_strings(given: str | Collection[str] | None) -> tuple[str, ...]:
    strings = () if given is None else (given,) if isinstance(given, str) else given
    if not isinstance(strings, Collection) or not all(isinstance(each, str) for each in strings):
        raise TypeError(f"stop_strings is {given!r}; accepted: a string, or a list of them")
    if "" in strings:
        raise ValueError("a stop string is empty; accepted: one character or more")
    return tuple(sorted(strings))


class Stream:
    """A token's text depends on the one before it, and may end inside a character or inside a stop string.

    Args:
        tokenizer: one of transformers. Its special tokens give no text, but each may be a stop string.
        before: the tokens that these continue. Without any, a tokenizer may drop the first space.

    Attributes:
        text: all that `add` and `finish` have returned.
        is_stopped: whether a stop string came. The text ends before it.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), stops: Collection[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._given = list(before)  # later, the last piece only
        self._waiting: list[int] = []
        self._held = ""  # whole characters that may be the start of a stop string
        self.text, self.is_stopped = "", False

    def _decode(self, tokens: list[int], special: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _new(self) -> str:
        return self._decode(self._given + self._waiting)[len(self._decode(self._given)) :]

    def _release(self, text: str, end: int) -> str:
        self.text, self._held = self.text + text[:end], text[end:]
        return text[:end]

    def add(self, token: int) -> str:
        """The text that this token makes certain, which may be none."""
        if self.is_stopped:
            return ""
        self._waiting.append(token)
        text = self._held + (new := self._new())
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found or (self._stops and not new and self._decode([token], special=True) in self._stops):
            self.is_stopped = True
            return self._release(text, min(found, default=len(text)))
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._given, self._waiting = self._waiting, []
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        return self._release(text, next(starts, len(text)))

    def finish(self) -> str:
        """After the last token: the text that `add` has held back."""
        text = "" if self.is_stopped else self._held + self._new()
        self._waiting = []
        return self._release(text, len(text))
