"""Blocks, and the stack of them between the embedding and the head."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.models.layers.batch import Batch, Mixer, Room, Rows
from fusewright.models.layers.ffn import FeedForward
from fusewright.models.layers.norm import Norm, Residual


@dataclass
class PerLayerInputs:
    """One more input for each block: (norm(projection(embeddings) × projection_scale) + embedding(tokens)) × scale."""

    embedding: nn.Module
    projection: nn.Module
    projection_scale: float
    norm: Norm
    scale: float

    def __call__(self, tokens: Tensor, embeddings: Tensor, blocks: int) -> Sequence[Tensor]:
        projected = (self.projection(embeddings) * self.projection_scale).view(len(tokens) * blocks, -1)
        inputs = (self.norm(projected) + self.embedding(tokens).view(projected.shape)) * self.scale
        return inputs.view(len(tokens), blocks, -1).unbind(1)


@dataclass
class PerLayerGate:
    """How a block takes that input: it adds norm(projection(activation(gate(hidden)) × input))."""

    gate: nn.Module
    activation: Callable[[Tensor], Tensor]
    projection: nn.Module
    norm: Norm

    def __call__(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return self.projection(self.activation(self.gate(hidden)) * inputs)


@dataclass
class Block:
    """A pre-norm block: h += mixer(norm(h)), and then h += ffn(ffn_norm(h)).

    Attributes:
        module: transformers' decoder layer.
        mixer_out_norm, ffn_out_norm: norms of what is added.
        residual_scale: multiplies what is added.
        output_scale: [1], multiplies the block's result.
    """

    module: nn.Module
    _: KW_ONLY
    norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    ffn: FeedForward
    mixer_out_norm: Norm | None = None
    ffn_out_norm: Norm | None = None
    residual_scale: float = 1.0
    output_scale: Tensor | None = None
    per_layer: PerLayerGate | None = None

    def bypassed(self) -> list[nn.Module]:
        norms = self.norm, self.ffn_norm, self.mixer_out_norm, self.ffn_out_norm, self.per_layer and self.per_layer.norm
        return [self.module, *self.mixer.bypassed(), *self.ffn.bypassed(), *(norm.module for norm in norms if norm)]

    def allocate(self, room: Room) -> None:
        self.mixer.allocate(room, self.norm)
        self.ffn.allocate(room)

    def __call__(self, hidden: Residual, batch: Batch, inputs: Any) -> None:
        mix: Any = self.mixer.step if isinstance(batch, Rows) else self.mixer.prefill
        hidden.add(mix(hidden.normed(self.norm), batch), norm=self.mixer_out_norm, multiplier=self.residual_scale)
        update, extra = self.ffn(hidden, self.ffn_norm, batch)
        scale = None if self.per_layer else self.output_scale
        hidden.add(update, extra, norm=self.ffn_out_norm, multiplier=self.residual_scale, scale=scale)
        if self.per_layer:
            hidden.add(self.per_layer(hidden.settled(), inputs), norm=self.per_layer.norm, scale=self.output_scale)


@dataclass
class Decoder:
    """A whole model. Making one only describes it; its layers get their state in the first call of `states`.

    Attributes:
        model, trunk: transformers' modules, whose `lm_head` and `embed_tokens` are called.
        embedding_scale: multiplies what `embed_tokens` returns.
        logit_scale: multiplies the logits.
        logit_cap: the logits become logit_cap × tanh(logits / logit_cap).
    """

    model: InitVar[Any]
    trunk: Any
    blocks: Sequence[Block]
    _: KW_ONLY
    norm: Norm
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    per_layer: PerLayerInputs | None = None

    def __post_init__(self, model: Any) -> None:
        self.head = model.lm_head  # a model may keep its decoder, and must still be freed at its last reference

    @property
    def can_capture(self) -> bool:
        return all(block.ffn.can_capture for block in self.blocks)

    def bypassed(self) -> list[nn.Module]:
        """The modules whose forwards are computed without calling them."""
        norms = [self.norm, *([self.per_layer.norm] if self.per_layer else [])]
        within = [each for block in self.blocks for each in block.bypassed()]
        return [self.trunk, *(norm.module for norm in norms), *within]

    def states(self, batch: Batch, room: Room | None = None) -> Tensor:
        """Adds the batch to the layers' state, and returns the head's input [T, hidden].

        The first call has a `room`. Each block is allocated just before it runs, while the GPU works on the one ahead.
        """
        embeddings, count = self.trunk.embed_tokens(batch.tokens), len(self.blocks)
        inputs = self.per_layer(batch.tokens, embeddings, count) if self.per_layer else [None] * count
        hidden = Residual(embeddings, self.embedding_scale)
        for block, each in zip(self.blocks, inputs, strict=True):
            if room is not None:
                with torch.inference_mode(False), torch.no_grad():  # so that any mode may write to the state
                    block.allocate(room)
            block(hidden, batch, each)
        return hidden.normed(self.norm)

    def logits(self, states: Tensor) -> Tensor:
        logits = self.head(states)
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        return logits if self.logit_cap is None else (logits / self.logit_cap).tanh() * self.logit_cap
