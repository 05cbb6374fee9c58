"""`fusewright chat`, on a pipe and in a real terminal. The model's words are "w0", "w1" and so on."""

import json
import os
import re
import select
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from fusewright import models
from fusewright.cli import app

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

SYSTEM, USER, ASSISTANT = 90, 91, 92
TEMPLATE = (
    "{% for turn in messages %}{{ {'system': 'w90', 'user': 'w91', 'assistant': 'w92'}[turn.role] }}"
    " {{ turn.content }} {% endfor %}w92"
)


@pytest.fixture
def checkpoint(tiny, tmp_path):
    def write(context=512, template=TEMPLATE, **generation):
        model = tiny("llama", bits=None, dtype=torch.float32, num_hidden_layers=1, max_position_embeddings=context)
        model.save_pretrained(tmp_path)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)  # with no EOS
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return tmp_path

    return write


@pytest.fixture
def talk(tmp_path, monkeypatch):
    """Gives the command some lines. The result has `calls`: the prompt, options and result of each `generate`."""
    generate = models.generate

    def invoke(lines, *options):
        calls = []

        def watched(model, ids, **named):
            calls.append((ids, named, generate(model, ids, **named)))
            return calls[-1][2]

        monkeypatch.setattr(models, "generate", watched)
        arguments = ["chat", str(tmp_path), "-n", "4", "--device", "cpu", *options]
        result = CliRunner().invoke(app, arguments, lines, catch_exceptions=False)
        monkeypatch.setattr(models, "generate", generate)
        result.calls = calls
        return result

    return invoke


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def test_each_turn_has_the_history_and_prefills_only_what_is_new(checkpoint, talk):
    model = models.load(checkpoint(), device="cpu")
    result = talk("w5 w6\n\nw7\\\nw8\n/clear\nw9\n/exit\nw3\n", "--system", "w4")
    (first, _, one), (second, _, two), (third, _, three) = result.calls
    assert first == [SYSTEM, 4, USER, 5, 6, ASSISTANT] and third == [SYSTEM, 4, USER, 9, ASSISTANT]
    assert second == [*first, *one.tokens[0], USER, 7, 8, ASSISTANT] and two.reused_tokens == len(first) + 3
    assert two.tokens == models.generate(model, second, max_new_tokens=4).tokens
    assert result.exit_code == 0 and result.stdout.splitlines() == [words(each.tokens[0]) for each in (one, two, three)]
    assert result.stderr.count("It was cut at --max-new-tokens") == 3


OWN = dict(do_sample=True, temperature=0.6, top_k=20, top_p=0.9, min_p=0.05, repetition_penalty=1.1)


@pytest.mark.parametrize(
    ("stated", "options", "expected", "shown"),
    [
        ({}, [], (None, None, 1, 0, 1), "greedy"),
        (
            OWN,
            [],
            (0.6, 20, 0.9, 0.05, 1.1),
            "temperature 0.6, top_k 20, top_p 0.9, min_p 0.05, repetition_penalty 1.1",
        ),
        (OWN, ["--top-k", "0", "--min-p", "0", "--repetition-penalty", "1"], (0.6, None, 0.9, 0, 1), "top_p 0.9"),
        (OWN, ["--temperature", "0"], (0, 20, 0.9, 0.05, 1.1), "greedy, repetition_penalty 1.1"),
        (OWN | dict(do_sample=False), [], (None, None, 1, 0, 1.1), "greedy, repetition_penalty 1.1"),
        (dict(do_sample=True, top_k=0), [], (1, None, 1, 0, 1), "temperature 1"),
        ({}, ["--min-p", "0.1"], (None, None, 1, 0.1, 1), "temperature 1, min_p 0.1"),
    ],
)
def test_sampling_is_the_models_own_unless_told_otherwise(checkpoint, talk, stated, options, expected, shown):
    checkpoint(**stated)
    result = talk("w5\n", *options)
    ((_, named, _),) = result.calls
    assert tuple(named[name] for name in list(OWN)[1:]) == expected and f"{shown}.\n" in result.stderr


def test_a_stop_string_is_neither_shown_nor_remembered(checkpoint, talk):
    checkpoint()
    ((first, _, whole),) = talk("w5\n").calls
    (tokens,) = whole.tokens
    result = talk("w5\nw6\n", "--stop", " " + words(tokens[1:3]))
    assert result.calls[0][2].tokens == [tokens[:3]] and result.stdout.splitlines()[0] == words(tokens[:1])
    assert result.calls[1][0] == [*first, tokens[0], USER, 6, ASSISTANT]


def test_the_oldest_turns_give_way_when_the_context_is_full(checkpoint, talk):
    checkpoint(context=20)
    result = talk("w5\nw6\nw7\n" + "w8 " * 15 + "\n" + "w9 " * 16, "--system", "w4")
    assert [ids[:4] for ids, _, _ in result.calls] == [[SYSTEM, 4, USER, word] for word in (5, 5, 6, 8)]
    assert "the oldest 1 of" in result.stderr and "cut at the model's context" in result.stderr
    assert result.exit_code == 2 and "has 20 tokens; accepted: fewer than the context, 20" in result.stderr


def generated(folder, *options):
    arguments = ["generate", str(folder), "-p", "w5", "-n", "12", "--device", "cpu", *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_generate_command_has_the_same_options_and_stays_greedy(checkpoint):
    model, prompt = models.load(folder := checkpoint(**OWN), device="cpu"), [USER, 5, ASSISTANT]
    (greedy,) = models.generate(model, prompt, max_new_tokens=12).tokens
    (sampled,) = models.generate(model, prompt, max_new_tokens=12, min_p=0.3, repetition_penalty=3, seed=1).tokens
    assert generated(folder).stdout == words(greedy) + "\n" != words(sampled) + "\n"
    options = "--min-p", "0.3", "--repetition-penalty", "3", "--seed", "1", "--stop", "none", "--stop"
    result = generated(folder, *options, " " + words(sampled[6:9]))
    assert result.stdout == words(sampled[:6]) + "\n" and "Answer: 9 tokens" in result.stderr


def test_both_commands_take_an_adapter(checkpoint, talk):
    peft, folder = pytest.importorskip("peft"), checkpoint()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(models.load(folder, bits=4, device="cpu"), config)
    adapted.save_pretrained(folder / "adapter")
    (tokens,) = models.generate(adapted, [USER, 5, ASSISTANT], max_new_tokens=12).tokens
    options = "--bits", "4", "--adapter", str(folder / "adapter")
    assert generated(folder, *options).stdout == words(tokens) + "\n" != generated(folder, *options[:2]).stdout
    (_, _, one), (_, _, two) = talk("w5\nw6\n", *options).calls
    assert one.tokens == [tokens[:4]] and two.reused_tokens == 6
    assert generated(folder, "--adapter", str(folder)).exit_code == 2


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        (dict(template=None), [], "has no chat template"),
        (dict(template="{{ raise_exception('no system role') }}"), ["--system", "w4"], "no system role"),
        (dict(do_sample=True, top_p=7), [], "generation_config.json: top_p is 7"),
        ({}, ["--min-p", "2"], "min_p is 2.0"),
        ({}, ["--stop", ""], "a stop string is empty"),
    ],
)
def test_what_is_wrong_shows_before_the_weights_are_read(checkpoint, talk, written, options, message):
    (checkpoint(**written) / "model.safetensors").unlink()
    result = talk("w5\n", *options)
    assert result.exit_code == 2 and message in result.stderr


class Terminal:
    """The command on a pseudo-terminal that controls it, so that Ctrl-C is a key and the system sends the signal."""

    def __init__(self, *arguments):
        self._ours, theirs = os.openpty()
        start = (
            "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
            " signal.signal(signal.SIGINT, signal.default_int_handler); from fusewright.cli import app; app()"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *arguments], stdin=theirs, stdout=theirs, stderr=theirs,
            start_new_session=True, env=os.environ | dict(TERM="xterm", INPUTRC=os.devnull),
        )  # fmt: skip
        os.close(theirs)
        self._unread = ""

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def interrupt_typing(self):
        """Python's readline misses a signal that comes while it echoes a key, so this may have to press again."""
        for _ in range(10):
            self.type("\x03")
            if select.select([self._ours], [], [], 3)[0]:
                return

    def wait_for(self, pattern):
        """The first match in what came since the last one."""
        while not (found := re.search(pattern, self._unread)):
            assert select.select([self._ours], [], [], 90)[0], self._unread
            self._unread += os.read(self._ours, 4096).decode()
        self._unread = self._unread[found.end() :]
        return found

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_in_a_terminal(checkpoint, request):
    readline, most = pytest.importorskip("readline"), 100_000
    terminal = Terminal("chat", str(checkpoint(context=8 * most)), "-n", str(most), "--device", "cpu")
    request.addfinalizer(terminal.close)

    def interrupted(keys):
        """The tokens of the prompt, of them those that were cached, and those of the answer."""
        terminal.wait_for(">>> ")
        terminal.type(keys)
        terminal.wait_for(r"\n[^\n]*(w\d+ ){8}")  # long before the answer could end
        terminal.type("\x03")
        counts = terminal.wait_for(r"Prompt: (\S+) tokens(?: \((\S+) cached\))? in .* Answer: (\S+) tokens").groups("0")
        return [int(count.replace(",", "")) for count in counts]

    prompt, cached, answer = interrupted("w5 w6 w7\x17\r")  # Ctrl-W takes a word back
    assert (prompt, cached) == (4, 0) and 8 <= answer < most
    terminal.wait_for(">>> ")
    terminal.type("w3 w3")
    terminal.wait_for("w3 w3")
    terminal.interrupt_typing()
    terminal.wait_for("That message is dropped")
    two_lines = "w8\\\rw9\r" if "libedit" in readline.__doc__ else "\x1b[200~w8\rw9\x1b[201~\r"  # typed, or pasted
    assert interrupted(two_lines)[:2] == [prompt + answer + 4, prompt + answer - 1]
    terminal.wait_for(">>> ")
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0
