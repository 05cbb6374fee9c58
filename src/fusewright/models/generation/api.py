"""`generate`."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fusewright.distributed.agreement import checksum
from fusewright.distributed.ranks import Ranks
from fusewright.models import sharding, structure
from fusewright.models.generation import fingerprint, stream, support
from fusewright.models.generation.decoders import make_decoder
from fusewright.models.generation.fused import FusedDecoder
from fusewright.models.generation.loop import Loop
from fusewright.models.generation.prompts import Prompts, unpadded
from fusewright.models.generation.sampling import Sampling
from fusewright.models.generation.session import Kept, OwnSession, Session
from fusewright.models.latent import layers as latent
from fusewright.models.layers import Unsupported
from fusewright.models.patching import devices
from fusewright.runtime import backends, checks

TEXT_CONTEXT = 8  # of a prompt's tokens, those on which the text of the next may depend


@dataclass(frozen=True)
class Generation:
    """
    Attributes:
        tokens: for each prompt its new tokens, with the stop token if one came.
        prefill_seconds: until the first token, with the making of the cache.
        step_seconds: the mean of the steps after the first, which compiles and captures. None if there were none.
        graphed: whether the steps were replays of a CUDA graph.
        obstacle: why the steps ran the model's own forward, or None if they were fused.
        reused_tokens: of all the prompts, how many were in the cache of the last call and needed no prefill.
        texts: with a tokenizer, each answer's text up to its stop token or stop string.
    """

    tokens: list[list[int]]
    prefill_seconds: float
    step_seconds: float | None
    graphed: bool
    obstacle: str | None
    reused_tokens: int = 0
    texts: list[str] | None = None


def _causal_model(model: Any) -> Any:
    """PEFT's wrapper holds the model, with the adapters inside it."""
    if hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()
    is_causal = (
        isinstance(model, nn.Module) and hasattr(type(model), "generate") and hasattr(type(model), "can_generate")
    )
    if not is_causal or model.config.is_encoder_decoder:
        raise TypeError(f"model is a {type(model).__name__}; accepted: a causal language model of transformers")
    if support.is_encoder(model):
        raise ValueError(f"this {type(model).__name__} is not causal; accepted: one made with is_decoder=True")
    return model


def _token_set(name: str, given: int | Collection[int] | None) -> set[int]:
    tokens = () if given is None else given if isinstance(given, Collection) else (given,)
    for token in tokens:
        checks.integer(name, token, 0)
    return set(map(int, tokens))


def end_tokens(model: Any) -> set[int]:
    """Checkpoints name some in generation_config.json and others in config.json."""
    configs = model.generation_config, model.config, model.config.get_text_config()
    return set().union(*(_token_set("eos_token_id", getattr(each, "eos_token_id", None)) for each in configs))


def context_of(config: Any) -> int | None:
    if (most := getattr(config, "max_position_embeddings", None) or 0) <= 0:  # XLNet has −1, for no limit
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    return max(most, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", most)))


def check_length(config: Any, longest: int, new: int) -> None:
    if (most := context_of(config)) and longest + new > most:
        raise ValueError(
            f"a prompt of {longest} tokens and max_new_tokens of {new} make {longest + new};"
            f" accepted: up to {most}, the model's context"
        )


@contextlib.contextmanager
def _inference(modules: Sequence[nn.Module], device: torch.device) -> Iterator[None]:
    training = [module for module in modules if module.training]
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.autocast(device.type, enabled=False), on_device:
            yield
    finally:
        for module in training:
            module.training = True


@dataclass
class _Call:
    """What a call of `generate` needs for its decoder, and what comes of the prefill."""

    model: Any
    modules: Sequence[nn.Module]
    ranks: Ranks | None
    prompts: list[Tensor]
    tokens: int  # of the longest request, at its end
    cache: str
    graph: bool  # whether the caller and the device allow one
    is_brief: bool  # whether it has too few steps to pay for a capture that is not kept
    obstacle: str | None = None
    reused: int = 0
    kept: Kept | None = None

    def _decoder(self) -> tuple[Any, bool]:
        requests, lengths = len(self.prompts), (min(map(len, self.prompts)), self.tokens)
        with sharding.together(self.ranks, "models.generate") as facts:
            decoder, graph, self.obstacle = make_decoder(
                self.model, requests, self.tokens, self.cache, self.graph, lengths=lengths, modules=self.modules
            )
            # The two steps lay prompts out differently, so the ranks would sum the rows of different tokens.
            facts["the step"] = "fused" if self.obstacle is None else f"the model's own forward ({self.obstacle})"
        return decoder, graph

    def _loop(self, decoder: Any, graph: bool) -> Loop:
        steps = decoder.room.capacity if self.obstacle is None else self.tokens
        return Loop(decoder, len(self.prompts), steps, self.model.device, graph, self.ranks)

    def start(self) -> tuple[Loop, Tensor]:
        self.graph = self.graph and not self.is_brief
        loop = self._loop(*self._decoder())
        return loop, loop.decoder.prefill(self.prompts)

    def start_in(self, session: Session) -> tuple[Loop, Tensor]:
        """Goes on from `kept` if that is still good. Afterwards `kept` is what the session may hold next."""
        config, prompts = self.model.config.get_text_config(), self.prompts
        now = functools.cache(functools.partial(fingerprint.Structure, self.modules, self.model.config))
        try:
            rope_rows = support.rope_rows(config, min(map(len, prompts)), self.tokens)
        except Unsupported:
            self.kept = None
            return self.start()
        key = len(prompts), self.cache, self.graph, rope_rows, backends.forced(), torch.is_inference_mode_enabled()
        if self.kept is not None and self.kept.fits(key):
            cached = session._reusable(self.kept, prompts, self.tokens, context_of(config))
            if cached is not None and (logits := self.kept.resume(prompts, cached, now)) is not None:
                self.reused = sum(cached)
                return self.kept.loop, logits
        self.kept = None  # frees the old cache before the new one is made
        if self.ranks is not None or not now().is_transparent:
            return self.start()
        decoder, graph = self._decoder()
        if isinstance(decoder, FusedDecoder) and (size := session._capacity(decoder, self.tokens, context_of(config))):
            decoder.enlarge(size)
            self.kept = Kept(loop := self._loop(decoder, graph), self.modules, now(), key, session._margin)
            return loop, decoder.prefill_saving(prompts, [0] * len(prompts), session._margin)
        return self._loop(decoder, graph and not self.is_brief), decoder.prefill(prompts)


def _session(model: Any, given: Session | Literal[False] | None, graph: bool) -> Session | None:
    """A call that does not use the model's own session frees it. A trace must see the operators of every call."""
    if given is None and graph and not backends.state.traces:
        return OwnSession.of(model)
    OwnSession.drop(model)
    return given or None


def _streams(tokenizer: Any, stop_strings: Collection[str], prompts: Sequence[Tensor]) -> list[stream.Stream]:
    if tokenizer is None and stop_strings:
        raise ValueError("stop_strings is given without tokenizer; accepted: both")
    if tokenizer is not None and not hasattr(tokenizer, "batch_decode"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; accepted: a tokenizer of transformers")
    return [
        stream.Stream(tokenizer, row[-TEXT_CONTEXT:].tolist(), stop_strings) for row in prompts if tokenizer is not None
    ]


def generate(
    model: Any,
    prompts: Prompts | Mapping[str, Any],
    *,
    max_new_tokens: int = 256,
    attention_mask: Prompts | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stop_tokens: int | Collection[int] | None = None,
    stop_strings: str | Collection[str] | None = None,
    tokenizer: Any = None,
    stop_event: threading.Event | None = None,
    cache: str = "native",
    on_token: Callable[[int, int], object] | None = None,
    graph: bool = True,
    session: Session | Literal[False] | None = None,
) -> Generation:
    """Continues each prompt. On a GPU, each step is one replay of a CUDA graph over a static cache.

    Args:
        model: a causal language model of transformers, fastest if it is from `load`. Its weights are not changed.
        prompts: a tokenizer's output, or token ids: [S], [B, S], or B lists or tensors of any lengths.
        max_new_tokens: for each prompt. The cache for all of them is made first.
        attention_mask: of the shape of `prompts`, with 0 for padding, which may be on either side.
        temperature: 0 takes the likeliest token. By default 0, or 1 if `top_k`, `top_p` or `min_p` narrows the choice.
            The sampling settings of the model's config are not used.
        top_k, top_p: sample from the k likeliest tokens, and of those from the fewest that hold this probability.
        min_p: of those, keeps the tokens that are at least this share as likely as the likeliest.
        repetition_penalty: divides the positive logit of a token that the prompt or the answer has had, and
            multiplies a negative one. It comes first, and holds for greedy choice too.
        seed: makes sampling repeatable. With None, it draws from PyTorch's global generator.
        stop_tokens: end a request. By default each `eos_token_id` of its config and generation config; () for none.
        stop_strings: end a request with the token that completes one of them in its answer. They need `tokenizer`.
        tokenizer: the model's, from transformers. The result then has `texts`.
        stop_event: once it is set, the call returns what it has and keeps its cache. Ranks set it at the same token.
        cache: "native", or for an MLA model "fp8", "fp8_block" or "mxfp4".
        on_token: called with the prompt's index and the token, as each arrives.
        graph: False launches each step's kernels from Python.
        session: keeps the cache and the graphs for the next call. By default a model on a GPU keeps them itself, if the
            cache takes at most 1/32 of the GPU's memory. False keeps nothing, and frees what the model has kept.

    Raises:
        FloatingPointError: if a running request's logits hold NaN or +inf, or nothing but −inf.
    """
    began, model = time.perf_counter(), _causal_model(model)
    modules = structure.all_modules(model)
    with sharding.together(ranks := sharding.ranks_among(modules), "models.generate") as facts:
        config = model.config.get_text_config()
        sampling = Sampling(temperature, top_k, top_p, seed, min_p, repetition_penalty)
        checks.integer("max_new_tokens", max_new_tokens, 1)
        checks.option("cache", cache, latent.FORMATS)
        if on_token is not None and not callable(on_token):
            raise TypeError(f"on_token is a {type(on_token).__name__}; accepted: a function of an index and a token")
        if session is not None and session is not False:
            checks.instance("session", session, Session, "a models.Session, None or False")
        if stop_event is not None:
            checks.instance("stop_event", stop_event, threading.Event, "a threading.Event or None")
        rows = unpadded(prompts, attention_mask, config.vocab_size)
        streams = _streams(tokenizer, stop_strings := stream.stop_strings(stop_strings), rows)
        stops = end_tokens(model) if stop_tokens is None else _token_set("a stop token", stop_tokens)
        check_length(config, longest := max(map(len, rows)), max_new_tokens)
        if ranks is not None:
            facts.update(max_new_tokens=max_new_tokens, stop_tokens=tuple(sorted(stops)), cache=cache, graph=graph)
            facts["stop_strings"] = stop_strings
            facts["the prompts' lengths"] = tuple(map(len, rows))
            facts["the prompts' checksum"] = checksum(torch.cat([row.cpu().long() for row in rows]))
            graph = graph and ranks.can_capture

    results: list[list[int]] = [[] for _ in rows]
    running, times, device = list(range(len(rows))), [], model.device
    has_kernels = devices.has_kernels(device) and backends.forced() != "reference"  # which waits for the GPU
    graph = graph and has_kernels
    call = _Call(model, modules, ranks, rows, longest + max_new_tokens, cache, graph, is_brief=max_new_tokens <= 2)
    keeper = _session(model, session, graph and ranks is None)
    with _inference(modules, device), contextlib.ExitStack() as ending:
        if keeper is not None:
            call.kept, release = keeper._borrow()
        loop, logits = call.start() if keeper is None else call.start_in(keeper)
        ending.callback(loop.close)
        for chosen, peaks in loop.run(rows, logits, sampling, max_new_tokens):
            times.append(time.perf_counter())
            if call.kept is not None and len(times) == 1:
                call.kept.seal()
            if broken := [index for index in running if not math.isfinite(peaks[index])]:
                break
            for index in running:
                results[index].append(chosen[index])
                if on_token is not None:
                    on_token(index, chosen[index])
            running = [index for index in running if chosen[index] not in stops]
            if streams:
                for index in running:
                    streams[index].add(chosen[index])
                running = [index for index in running if not streams[index].is_stopped]
            if not running or (stop_event is not None and stop_event.is_set()):
                break
        if call.kept is not None and not broken:
            call.kept.note(rows, results)
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # queued steps still use the graph and the cache
        if call.kept is not None and not broken:
            ending.pop_all()
            release(call.kept)
    if broken:
        cause = "an activation overflowed fp16, which bf16 may avoid, or " if model.dtype == torch.float16 else ""
        raise FloatingPointError(
            f"the logits for new token {len(times)} of prompt {broken[0]} hold {peaks[broken[0]]}:"
            f" {cause}the weights are damaged"
        )
    step_seconds = (times[-1] - times[1]) / (len(times) - 2) if len(times) > 2 else None
    for each in streams:
        each.finish()
    texts = [each.text for each in streams] or None
    return Generation(results, times[0] - began, step_seconds, loop.graph, call.obstacle, call.reused, texts)
