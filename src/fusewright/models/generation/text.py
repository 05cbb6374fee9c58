"""From a prompt's text to tokens and back, by a checkpoint's tokenizer. Importing this needs transformers."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fusewright.models.checkpoints.shards import one_line, read_json
from fusewright.models.checkpoints.tokenizer import PIPELINE, files
from fusewright.models.generation.stream import Stream

SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
Turn = dict[str, str]  # a role and its content


def _check_file(file: Path) -> None:
    """Raises if the file cannot be read by itself."""
    if file.suffix == ".json":
        read_json(file)
    try:
        if file.name == PIPELINE:
            tokenizers.Tokenizer.from_file(str(file))
        elif file.suffix in (".jinja", ".txt"):
            file.read_text(encoding="utf-8")
    except Exception as error:  # tokenizers has no narrower class
        raise ValueError(f"{file} is damaged: {one_line(error)}") from error


def _open(folder: Path, config: Any) -> Any:
    """A class such as LlamaTokenizer would put its own pipeline on a byte-level vocabulary, and lose every space."""
    pipeline = read_json(folder / PIPELINE) if (folder / PIPELINE).exists() else {}
    if '"ByteLevel"' in json.dumps(pipeline.get("decoder")):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


class Tokenizer:
    def __init__(self, folder: Path, config: Any) -> None:
        if not (names := files(folder)):
            raise FileNotFoundError(f"{folder} holds no tokenizer, such as {PIPELINE}")
        try:
            self._inner = _open(folder, config)
        except Exception as error:  # transformers passes on whatever its parsers raise, and names no file
            for name in names:
                _check_file(folder / name)
            listed = ", ".join(map(str, names))
            raise ValueError(f"{folder}: no tokenizer can be made from {listed}: {one_line(error)}") from error
        if len(self._inner) <= len(self._inner.all_special_ids):
            raise FileNotFoundError(f"{folder} holds no vocabulary for its tokenizer, such as {PIPELINE}")
        settings = read_json(folder / SETTINGS) if (folder / SETTINGS).exists() else {}
        self._wants_bos = bool(settings.get("add_bos_token"))  # transformers ignores it beside a tokenizer.json
        self._template_file = folder / (TEMPLATE if (folder / TEMPLATE).exists() else SETTINGS)
        self.has_template = bool(self._inner.chat_template)
        self.end_tokens: set[int] = {self._inner.eos_token_id} - {None}

    def encode(self, text: str) -> list[int]:
        """Text to continue. It gets a BOS if the tokenizer asks for one and the text has none."""
        bos, plain = self._inner.bos_token_id, self._inner.encode(text, add_special_tokens=False)
        if plain[:1] == [bos]:
            return plain
        ids = self._inner.encode(text)
        return [bos, *ids] if self._wants_bos and bos is not None and ids[:1] != [bos] else ids

    def encode_chat(self, text: str, earlier: Sequence[Turn] = ()) -> list[int]:
        """A user's turn, and the start of the answer. Of a BOS in both the template and the text, the first stays."""
        bos = self._inner.bos_token
        if bos and text.startswith(bos) and self._apply_template(".", earlier)[:1] == [self._inner.bos_token_id]:
            text = text.removeprefix(bos)
        return self._apply_template(text, earlier)

    def _apply_template(self, text: str, earlier: Sequence[Turn]) -> list[int]:
        turns = [*earlier, dict(role="user", content=text)]
        try:
            return self._inner.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"{self._template_file}: the chat template fails: {one_line(error)}") from error

    def stream(self, before: Sequence[int], stops: Collection[str]) -> Stream:
        return Stream(self._inner, before, stops)
