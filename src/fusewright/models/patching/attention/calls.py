"""What the model that is running was called with. transformers does not tell its mask function."""

import inspect
import threading
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fusewright.models.patching import edits

WATCHED = "_fusewright_watched"
ARGUMENTS = (
    "input_ids",
    "position_ids",
    "cu_seq_lens_q",
    "seen_until",
    "encoder_hidden_states",
    "output_attentions",
)


class Call(NamedTuple):
    config: Any
    arguments: dict[str, Any]  # those of `ARGUMENTS` that are not None
    training: bool
    overlays: bool  # whether the model may let blocks of tokens, such as an image's, see ahead


class _Running(threading.local):
    def __init__(self) -> None:  # a default on the class would fail torch.compile's guards once it is assigned
        self.calls: tuple[Call, ...] = ()


_running = _Running()


def current() -> Call:
    return _running.calls[-1] if _running.calls else Call(None, {}, training=False, overlays=True)


def _enter(names: tuple[str, ...], overlays: bool, model: nn.Module, positional: Any, named: Any) -> None:
    given, outer = {**dict(zip(names, positional, strict=False)), **named}, current()
    inherited = outer.arguments if outer.config is model.config else {}  # a head need not pass everything on
    arguments = {**inherited, **{name: given[name] for name in ARGUMENTS if given.get(name) is not None}}
    _running.calls = (*_running.calls, Call(model.config, arguments, model.training, overlays))


def _leave(model: nn.Module, positional: Any, output: Any) -> None:
    _running.calls = _running.calls[:-1]


def watched(model: nn.Module) -> bool:
    return WATCHED in vars(model)


def watch(model: nn.Module, overlays: bool) -> None:
    names = tuple(inspect.signature(model.forward).parameters)
    edits.assign(model, WATCHED, True)
    edits.record(model, model.register_forward_pre_hook(partial(_enter, names, overlays), with_kwargs=True))
    edits.record(model, model.register_forward_hook(_leave, always_call=True))
